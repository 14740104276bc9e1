//! The addresses of an arena that have no memory behind them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::heap::NodeId;

#[derive(Default)]
pub(super) struct Gaps {
    /// The node and the length of each.
    by_start: BTreeMap<u64, (NodeId, u64)>,
    /// The length and the start of each.
    by_len: BTreeSet<(u64, u64)>,
}

impl Gaps {
    /// In order of address.
    pub(super) fn iter(&self) -> impl ExactSizeIterator<Item = NodeId> {
        self.by_start.values().map(|&(node, _)| node)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_start.is_empty()
    }

    pub(super) fn starting_at(&self, start: u64) -> Option<NodeId> {
        self.by_start.get(&start).map(|&(node, _)| node)
    }

    pub(super) fn last_from(&self, address: u64) -> Option<NodeId> {
        self.by_start.range(..=address).next_back().map(|(_, &(node, _))| node)
    }

    /// Up to `count` each of the longest gaps, and of those just above and just below `len` bytes.
    pub(super) fn likely_for(&self, len: u64, count: usize) -> impl Iterator<Item = NodeId> {
        let longest = self.by_len.iter().rev().take(count);
        let longer = self.by_len.range((len, 0)..).take(count);
        let shorter = self.by_len.range(..(len, 0)).rev().take(count);
        shorter.chain(longer).chain(longest).filter_map(|&(_, start)| self.starting_at(start))
    }

    /// This replaces any gap with the same start.
    pub(super) fn insert(&mut self, node: NodeId, span: Range<u64>) {
        self.remove(span.start);
        self.by_start.insert(span.start, (node, span.end - span.start));
        self.by_len.insert((span.end - span.start, span.start));
    }

    pub(super) fn remove(&mut self, start: u64) -> Option<NodeId> {
        let (node, len) = self.by_start.remove(&start)?;
        self.by_len.remove(&(len, start));
        Some(node)
    }
}
