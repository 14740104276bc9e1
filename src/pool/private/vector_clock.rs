//! Which nodes of a graph under capture come before which, as vector clocks.
//!
//! The nodes are divided into chains, in each of which every node depends on the one before. A node's
//! ancestors then take up a prefix of each chain, so the lengths of those prefixes describe them. A new
//! node extends any chain that it can, which keeps the number of chains near the graph's width.

use ahash::AHashMap;
use smallvec::SmallVec;

use crate::device::{DeviceResult, Node, Nodes, Stream};

/// A set of nodes that includes all their ancestors, as a count for each chain.
#[derive(Clone, Default)]
pub(crate) struct Clock(SmallVec<[u32; 4]>);

impl Clock {
    pub(crate) fn add(&mut self, other: &Clock) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        for (ours, &theirs) in self.0.iter_mut().zip(&other.0) {
            *ours = theirs.max(*ours);
        }
    }

    pub(crate) fn includes(&self, other: &Clock) -> bool {
        other.0.iter().enumerate().all(|(chain, &theirs)| theirs <= self.count(chain))
    }

    /// How many nodes are in the set.
    pub(crate) fn len(&self) -> usize {
        self.0.iter().map(|&count| count as usize).sum()
    }

    fn count(&self, chain: usize) -> u32 {
        self.0.get(chain).copied().unwrap_or(0)
    }
}

/// The clocks of the nodes that have been seen in one capture.
#[derive(Default)]
pub(super) struct NodeClocks {
    /// For each node, that node and its ancestors.
    clocks: AHashMap<Node, Clock>,
    /// The length of each chain.
    chains: Vec<u32>,
}

impl NodeClocks {
    /// All the nodes that the next one on `stream` would come after. Over a whole capture, this reads
    /// each node from the driver once.
    pub(super) fn behind(&mut self, stream: &Stream) -> DeviceResult<Clock> {
        let found = stream.dependencies(&|node| self.clocks.contains_key(&node))?;
        for (node, dependencies) in found.new_nodes {
            let mut clock = self.union(&dependencies);
            let ends_behind_node = |&chain: &usize| clock.count(chain) == self.chains[chain];
            let chain = (0..self.chains.len()).find(ends_behind_node).unwrap_or_else(|| {
                self.chains.push(0);
                self.chains.len() - 1
            });
            self.chains[chain] += 1;
            clock.0.resize(clock.0.len().max(chain + 1), 0);
            clock.0[chain] = self.chains[chain];
            self.clocks.insert(node, clock);
        }
        Ok(self.union(&found.frontier))
    }

    fn union(&self, nodes: &Nodes) -> Clock {
        let mut union = Clock::default();
        for node in nodes {
            union.add(&self.clocks[node]);
        }
        union
    }
}
