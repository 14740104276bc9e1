//! Which nodes of a graph under capture come before which, as vector clocks.
//!
//! The nodes are divided into chains, in each of which every node depends on the one before. A node's
//! ancestors then take up a prefix of each chain, so the lengths of those prefixes describe them. A new
//! node extends any chain that it can, which keeps the number of chains near the graph's width.
//!
//! Some edges let a node begin while the one that it depends on is still running. So a clock has two sets:
//! the nodes that come before a point, and those of them that are sure to have finished there.

use ahash::AHashMap;
use smallvec::SmallVec;

use crate::device::{Dependency, DeviceResult, Node, Nodes, Stream};

/// An edge that does not wait for its node begins a new chain, until there are this many. After that it
/// extends one, whose later nodes may then never be known to have finished. That costs reuse, and no safety.
const MAX_CHAINS_FOR_OVERLAPS: usize = 64;

/// A set of nodes, as the length of a prefix of each chain.
#[derive(Clone, Default)]
struct Prefixes(SmallVec<[u32; 4]>);

impl Prefixes {
    fn add(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        for (ours, &theirs) in self.0.iter_mut().zip(&other.0) {
            *ours = theirs.max(*ours);
        }
    }

    fn includes(&self, other: &Self) -> bool {
        other.0.iter().enumerate().all(|(chain, &theirs)| theirs <= self.count(chain))
    }

    fn count(&self, chain: usize) -> u32 {
        self.0.get(chain).copied().unwrap_or(0)
    }

    fn set(&mut self, chain: usize, count: u32) {
        self.0.resize(self.0.len().max(chain + 1), 0);
        self.0[chain] = count;
    }
}

/// The nodes behind one point of a graph.
#[derive(Clone, Default)]
pub(crate) struct Clock {
    /// These include all their ancestors.
    nodes: Prefixes,
    /// A subset of `nodes`.
    finished: Prefixes,
}

impl Clock {
    pub(crate) fn add(&mut self, other: &Clock) {
        self.nodes.add(&other.nodes);
        self.finished.add(&other.finished);
    }

    /// Whether all the nodes of `other` come before this point, though some may still be running.
    pub(crate) fn includes(&self, other: &Clock) -> bool {
        self.nodes.includes(&other.nodes)
    }

    /// Whether all the nodes of `other` have finished at this point.
    pub(super) fn has_finished(&self, other: &Clock) -> bool {
        self.finished.includes(&other.nodes)
    }

    /// How many nodes come before this point.
    pub(crate) fn len(&self) -> usize {
        self.nodes.0.iter().map(|&count| count as usize).sum()
    }
}

/// One node's place among the chains.
struct Placed {
    chain: usize,
    /// The point just after the node has started.
    clock: Clock,
}

/// The clocks of the nodes that have been seen in one capture.
#[derive(Default)]
pub(super) struct NodeClocks {
    placed: AHashMap<Node, Placed>,
    /// The length of each chain.
    chains: Vec<u32>,
}

impl NodeClocks {
    /// All the nodes that the next one on `stream` would come after. Over a whole capture, this reads
    /// each node from the driver once.
    pub(super) fn behind(&mut self, stream: &Stream) -> DeviceResult<Clock> {
        let found = stream.dependencies(&|node| self.placed.contains_key(&node))?;
        for (node, dependencies) in found.new_nodes {
            let mut clock = self.after(&dependencies);
            let chain = self.chain_for(&clock);
            self.chains[chain] += 1;
            clock.nodes.set(chain, self.chains[chain]);
            self.placed.insert(node, Placed { chain, clock });
        }
        Ok(self.after(&found.frontier))
    }

    /// The chain that a node extends if it starts at `clock`.
    fn chain_for(&mut self, clock: &Clock) -> usize {
        let is_crowded = self.chains.len() >= MAX_CHAINS_FOR_OVERLAPS;
        let whole_in = |set: &Prefixes| {
            (0..self.chains.len()).find(|&chain| set.count(chain) == self.chains[chain])
        };
        let found =
            whole_in(&clock.finished).or_else(|| whole_in(&clock.nodes).filter(|_| is_crowded));
        found.unwrap_or_else(|| {
            self.chains.push(0);
            self.chains.len() - 1
        })
    }

    /// The point at which work with these `dependencies` may start.
    fn after(&self, dependencies: &Nodes) -> Clock {
        let mut point = Clock::default();
        for Dependency { node, .. } in dependencies {
            point.add(&self.placed[node].clock);
        }
        for edge in dependencies.iter().filter(|edge| edge.waits_for_end()) {
            let Placed { chain, clock } = &self.placed[&edge.node];
            let position = clock.nodes.count(*chain);
            if point.finished.count(*chain) + 1 == position {
                point.finished.set(*chain, position);
            }
        }
        point
    }
}
