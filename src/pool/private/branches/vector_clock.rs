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

/// A set of nodes, as the length of a prefix of each chain that it has any of. They are in order of chain.
#[derive(Clone, Default)]
struct Prefixes(SmallVec<[(u32, u32); 2]>);

impl Prefixes {
    fn add(&mut self, other: &Self) {
        for (chain, theirs) in other.iter() {
            let ours = self.count_mut(chain);
            *ours = theirs.max(*ours);
        }
    }

    fn includes(&self, other: &Self) -> bool {
        other.iter().all(|(chain, theirs)| theirs <= self.count(chain))
    }

    fn iter(&self) -> impl Iterator<Item = (usize, u32)> {
        self.0.iter().map(|&(chain, count)| (chain as usize, count))
    }

    fn position(&self, chain: usize) -> Result<usize, usize> {
        self.0.binary_search_by_key(&chain, |&(chain, _)| chain as usize)
    }

    fn count(&self, chain: usize) -> u32 {
        self.position(chain).map_or(0, |index| self.0[index].1)
    }

    fn count_mut(&mut self, chain: usize) -> &mut u32 {
        let index = self.position(chain).unwrap_or_else(|index| {
            self.0.insert(index, (chain as u32, 0));
            index
        });
        &mut self.0[index].1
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
        self.nodes.iter().map(|(_, count)| count as usize).sum()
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
            *clock.nodes.count_mut(chain) = self.chains[chain];
            self.placed.insert(node, Placed { chain, clock });
        }
        Ok(self.after(&found.frontier))
    }

    /// The chain that a node extends if it starts at `clock`.
    fn chain_for(&mut self, clock: &Clock) -> usize {
        let is_crowded = self.chains.len() >= MAX_CHAINS_FOR_OVERLAPS;
        let whole_in = |set: &Prefixes| {
            set.iter().find(|&(chain, count)| count == self.chains[chain]).map(|(chain, _)| chain)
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
                *point.finished.count_mut(*chain) = position;
            }
        }
        point
    }
}
