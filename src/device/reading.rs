//! One pass over a graph's nodes, from which both its contents and its blueprint are made.

use ahash::AHashMap;

use super::blueprint::{Edge, EdgeData, Signature, Step};
use super::{Blueprint, Check};

/// An end of an edge.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Vertex {
    /// The user's node with this index.
    Step(u32),
    /// A point that edges only pass through: a guard check, or the start or the end of a child graph.
    Hidden(u32),
}

/// What a backend has read of a graph so far.
#[derive(Default)]
pub(super) struct Reading {
    /// It has no edges until the reading is [finished](Self::finish).
    pub blueprint: Blueprint,
    /// Our own nodes, each with the index of the user's next.
    pub checks: Vec<(usize, Check)>,
    /// Only a blueprint needs the edges, so a reading for the audit alone leaves them out.
    wants_edges: bool,
    /// The index of each kernel's signature, by its handle.
    kernels: AHashMap<u64, usize>,
    hidden: u32,
    /// Each is the vertex that waits, the one that it waits for, and how.
    edges: Vec<(Vertex, Vertex, EdgeData)>,
}

impl Reading {
    pub(super) fn with_edges() -> Self {
        Self { wants_edges: true, ..Self::default() }
    }

    pub(super) fn wants_edges(&self) -> bool {
        self.wants_edges
    }

    /// The index of the signature of the kernel `handle`. `describe` is called once for each kernel.
    pub(super) fn kernel(&mut self, handle: u64, describe: impl FnOnce() -> Signature) -> usize {
        *self.kernels.entry(handle).or_insert_with(|| {
            self.blueprint.signatures.push(describe());
            self.blueprint.signatures.len() - 1
        })
    }

    pub(super) fn add_step(&mut self, step: Step) -> Vertex {
        self.blueprint.steps.push(step);
        Vertex::Step(self.blueprint.steps.len() as u32 - 1)
    }

    pub(super) fn add_check(&mut self, check: Check) -> Vertex {
        self.checks.push((self.blueprint.steps.len(), check));
        self.add_hidden()
    }

    pub(super) fn add_hidden(&mut self) -> Vertex {
        self.hidden += 1;
        Vertex::Hidden(self.hidden - 1)
    }

    pub(super) fn add_edge(&mut self, from: Vertex, to: Vertex, data: EdgeData) {
        if self.wants_edges {
            self.edges.push((to, from, data));
        }
    }

    /// Gives the blueprint an edge for each path between two steps that passes only hidden vertices.
    pub(super) fn finish(self) -> Blueprint {
        let Self { mut blueprint, mut edges, hidden, .. } = self;
        edges.sort_unstable();
        // The step from which each hidden vertex was last reached, and by what kind of path.
        let mut reached = vec![None; hidden as usize];
        let mut left = Vec::new();
        for &(to, from, data) in &edges {
            let Vertex::Step(to) = to else { break };
            left.push((from, data));
            while let Some((from, data)) = left.pop() {
                match from {
                    Vertex::Step(from) => blueprint.edges.push(Edge { to, from, data }),
                    Vertex::Hidden(index) if reached[index as usize] != Some((to, data)) => {
                        reached[index as usize] = Some((to, data));
                        let first = edges.partition_point(|edge| edge.0 < from);
                        let earlier = edges[first..].iter().take_while(|edge| edge.0 == from);
                        left.extend(earlier.map(|edge| (edge.1, data.max(edge.2))));
                    }
                    Vertex::Hidden(_) => {}
                }
            }
        }
        blueprint.edges.sort_unstable();
        blueprint.edges.dedup();
        blueprint.shrink_to_fit();
        blueprint
    }
}
