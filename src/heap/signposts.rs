//! Finding the span at an address, in a heap that keeps no index by address.
//!
//! An index would cost every allocation. Instead a search walks from a *signpost*: a node that was near the
//! address when it was noted. It may have moved or gone since, which costs time and nothing else.

use std::collections::BTreeMap;

use super::{Heap, NodeId};

/// There is at most one signpost in each stretch of this many bytes.
const SPACING: u64 = 64 << 10;

/// By address, divided by [`SPACING`].
#[derive(Default)]
pub(super) struct Signposts(BTreeMap<u64, NodeId>);

impl Heap {
    /// Speeds up later searches near the span `id`.
    pub(crate) fn add_signpost(&mut self, id: NodeId) {
        self.signposts.0.insert(self.nodes[id].start / SPACING, id);
    }

    pub(crate) fn forget_signposts(&mut self) {
        self.signposts = Signposts::default();
    }

    /// The span that contains `address`, whether it is used or free.
    pub(crate) fn span_at(&mut self, address: u64) -> Option<NodeId> {
        let stretch = address / SPACING;
        let below = self.signposts.0.range(..=stretch).next_back();
        let above = self.signposts.0.range(stretch + 1..).next();
        let mut starts: Vec<_> = below.into_iter().chain(above).map(|(_, &id)| id).collect();
        starts.retain(|&id| self.nodes[id].len > 0);
        starts.sort_by_key(|&id| self.nodes[id].start.abs_diff(address));

        let search_all = || {
            (0..self.nodes.all.len())
                .map(NodeId::from_index)
                .find(|&id| self.span(id).contains(&address))
        };
        let found = starts.into_iter().find_map(|id| self.walk(id, address)).or_else(search_all)?;
        self.signposts.0.insert(stretch, found);
        Some(found)
    }

    /// `None` if `address` is not in the region of `id`.
    fn walk(&self, mut id: NodeId, address: u64) -> Option<NodeId> {
        while id != NodeId::NONE {
            let node = &self.nodes[id];
            id = match address.checked_sub(node.start) {
                None => node.below,
                Some(offset) if offset >= node.len => node.above,
                Some(_) => return Some(id),
            };
        }
        None
    }
}
