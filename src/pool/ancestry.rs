//! Which nodes of a graph under capture come before which, as vector clocks.
//!
//! The nodes are dealt into chains, in each of which every node depends on the one before. A set of
//! ancestors then has a prefix of each chain, so their lengths describe it. A node extends any chain
//! that it can, which keeps the number of chains near the graph's width.

use ahash::AHashMap;
use smallvec::SmallVec;

use crate::device::{DeviceResult, Node, Nodes, Stream};

/// A set of nodes that includes its own ancestors: how many of each chain.
#[derive(Clone, Default)]
pub(super) struct Clock(SmallVec<[u32; 4]>);

impl Clock {
    pub(super) fn add(&mut self, other: &Clock) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(ours, &theirs)| *ours = theirs.max(*ours));
    }

    pub(super) fn includes(&self, other: &Clock) -> bool {
        other.0.iter().enumerate().all(|(chain, &theirs)| theirs <= self.count(chain))
    }

    /// How many nodes.
    pub(super) fn len(&self) -> usize {
        self.0.iter().map(|&count| count as usize).sum()
    }

    fn count(&self, chain: usize) -> u32 {
        self.0.get(chain).copied().unwrap_or(0)
    }
}

#[derive(Default)]
pub(super) struct Ancestry {
    /// Each node with its ancestors.
    clocks: AHashMap<Node, Clock>,
    /// The length of each chain.
    chains: Vec<u32>,
}

impl Ancestry {
    /// All that the next node on `stream` would come after. Each node is visited once in a capture.
    pub(super) fn behind(&mut self, stream: &Stream) -> DeviceResult<Clock> {
        let history = stream.history(&|node| self.clocks.contains_key(&node))?;
        for (node, dependencies) in history.new_nodes {
            let mut clock = self.union(&dependencies);
            let whole = |&chain: &usize| clock.count(chain) == self.chains[chain];
            let chain = (0..self.chains.len()).find(whole).unwrap_or_else(|| {
                self.chains.push(0);
                self.chains.len() - 1
            });
            self.chains[chain] += 1;
            clock.0.resize(clock.0.len().max(chain + 1), 0);
            clock.0[chain] = self.chains[chain];
            self.clocks.insert(node, clock);
        }
        Ok(self.union(&history.frontier))
    }

    fn union(&self, nodes: &Nodes) -> Clock {
        let mut union = Clock::default();
        nodes.iter().for_each(|node| union.add(&self.clocks[node]));
        union
    }
}
