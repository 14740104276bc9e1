//! Parting nodes from their spans, and joining them again, many at a time.
//!
//! A *placeholder* is a used node of no bytes, in no region. It keeps its index, so whatever a side
//! table knows about it stays put while its bytes are free.

use std::cmp::Reverse;
use std::ops::Range;

use super::{Heap, Node, NodeId};

impl Heap {
    /// A new placeholder. [`remove_region`](Self::remove_region) ends it.
    #[inline]
    pub(crate) fn placeholder(&mut self) -> NodeId {
        self.add_region(0..0)
    }

    /// Visits the used spans, each region's in order of address.
    #[inline]
    pub(crate) fn for_each_used(&self, mut visit: impl FnMut(NodeId)) {
        for (index, first) in self.nodes.all.iter().enumerate() {
            let mut id = if first.below == NodeId::NONE && first.len > 0 {
                NodeId::from_index(index)
            } else {
                continue;
            };
            while id != NodeId::NONE {
                if !self.nodes[id].free {
                    visit(id);
                }
                id = self.nodes[id].above;
            }
        }
    }

    /// Frees the spans of `ids`, which become placeholders. Neighbours that come in ascending order are
    /// freed as one.
    pub(crate) fn detach(&mut self, ids: impl Iterator<Item = NodeId>) {
        let mut ids = ids.peekable();
        while let Some(first) = ids.next() {
            let mut run = self.empty_out(first);
            while let Some(next) = ids.next_if_eq(&run.above) {
                let next = self.empty_out(next);
                (run.len, run.above) = (run.len + next.len, next.above);
            }
            let id = self.nodes.insert(run);
            self.link(id);
            self.free(id);
        }
    }

    /// Gives placeholders the `spans`, which ascend, up to the first that is not free. Returns how many
    /// that was.
    pub(crate) fn attach(&mut self, spans: impl Iterator<Item = (NodeId, Range<u64>)>) -> usize {
        let mut holes: Vec<_> = self.free_spans(0).collect();
        holes.sort_unstable_by_key(|&hole| Reverse(self.nodes[hole].start));
        let (mut spans, mut attached) = (spans.peekable(), 0);
        while let Some(hole) = holes.pop() {
            let Node { start, len, mut below, above, .. } = self.nodes[hole];
            let (mut next, end) = (start, start + len);
            match spans.peek() {
                Some((_, span)) if span.start >= end => continue,
                Some((_, span)) if start <= span.start && span.end <= end => {}
                _ => break,
            }
            // The hole is replaced from the bottom up, by the spans and what is left between them.
            self.unfile(hole);
            self.nodes.remove(hole);
            while let Some((id, span)) =
                spans.next_if(|(_, span)| next <= span.start && span.end <= end)
            {
                below = self.leave_free(next..span.start, below, above);
                self.nodes[id] = Node::used(span.start, span.end - span.start, below, above);
                self.link(id);
                (below, next, attached) = (id, span.end, attached + 1);
            }
            self.leave_free(next..end, below, above);
        }
        attached
    }

    /// Makes `id` a placeholder, and returns what it was. Its neighbours still point at it.
    #[inline]
    fn empty_out(&mut self, id: NodeId) -> Node {
        debug_assert!(!self.nodes[id].free);
        std::mem::replace(&mut self.nodes[id], Node::used(0, 0, NodeId::NONE, NodeId::NONE))
    }

    #[inline]
    fn link(&mut self, id: NodeId) {
        let Node { below, above, .. } = self.nodes[id];
        self.nodes[below].above = id;
        self.nodes[above].below = id;
    }

    /// Puts a free span between two nodes, unless it is empty. Returns the node below `above`.
    #[inline]
    fn leave_free(&mut self, span: Range<u64>, below: NodeId, above: NodeId) -> NodeId {
        if span.is_empty() {
            return below;
        }
        let id = self.nodes.insert(Node::used(span.start, span.end - span.start, below, above));
        self.link(id);
        self.file(id);
        id
    }
}
