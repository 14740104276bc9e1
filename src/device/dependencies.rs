//! The part of a capture's graph that lies behind a stream.

use ahash::AHashSet;
use smallvec::SmallVec;

use super::DeviceResult;
use super::blueprint::EdgeData;

/// A node of a graph under capture.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Node(pub(super) u64);

/// A node that later work comes after, and how.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Dependency {
    pub node: Node,
    pub(super) data: EdgeData,
}

impl Dependency {
    /// An ordinary dependency, which waits for `node` to finish.
    pub(super) fn on(node: Node) -> Self {
        Self { node, data: EdgeData::default() }
    }

    /// Launch-completion and programmatic edges let the later work begin while the node still runs.
    pub(crate) fn waits_for_end(&self) -> bool {
        self.data == EdgeData::default()
    }
}

pub(crate) type Nodes = SmallVec<[Dependency; 2]>;

/// Whether the caller has been told about a node before.
pub(crate) type Known<'a> = &'a dyn Fn(Node) -> bool;

/// The nodes of a capture that come before the next work on one of its streams.
pub(crate) struct Dependencies {
    /// The nodes that the stream's next node would depend on.
    pub frontier: Nodes,
    /// The frontier and its ancestors, less those known before, each with its dependencies.
    /// A node comes after all that it depends on.
    pub new_nodes: Vec<(Node, Nodes)>,
}

impl Dependencies {
    pub(super) fn walk(
        frontier: Nodes,
        known: Known<'_>,
        dependencies_of: impl Fn(Node) -> DeviceResult<Nodes>,
    ) -> DeviceResult<Self> {
        let mut new_nodes = Vec::new();
        let mut seen = AHashSet::new();
        // Depth first with no recursion: a graph can be one chain of a million nodes.
        let mut stack: Vec<_> = frontier.iter().map(|edge| (edge.node, None)).collect();
        while let Some((node, dependencies)) = stack.pop() {
            if let Some(dependencies) = dependencies {
                new_nodes.push((node, dependencies));
            } else if !known(node) && seen.insert(node) {
                let dependencies = dependencies_of(node)?;
                stack.push((node, Some(dependencies.clone())));
                stack.extend(dependencies.into_iter().map(|edge| (edge.node, None)));
            }
        }
        Ok(Self { frontier, new_nodes })
    }
}
