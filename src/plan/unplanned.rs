//! Where an empty pool would put a graph's blocks if it had no plan. No plan should need more than that.

use crate::heap::{Heap, MAX_LEN, NodeId};

/// A heap that grows as a pool's arenas do, with no memory behind it.
pub(crate) struct ShadowArena {
    heap: Heap,
    /// All that lies above the pages that the arena has needed.
    gap: NodeId,
    page: u64,
}

impl ShadowArena {
    pub(crate) fn new(page: u64) -> Self {
        let mut heap = Heap::new();
        let gap = heap.add_region(0..MAX_LEN);
        Self { heap, gap, page }
    }

    /// The bytes of the pages that it has needed.
    pub(crate) fn height(&self) -> u64 {
        self.heap.span(self.gap).start
    }

    /// A new span and its offset, unless it is larger than any device.
    pub(crate) fn allocate(&mut self, len: u64) -> Option<(NodeId, u64)> {
        if self.heap.find(len).is_none() {
            let [free_below, _] = self.heap.free_beside(self.gap);
            let growth = (len - free_below).next_multiple_of(self.page);
            if self.height() + growth >= MAX_LEN {
                return None;
            }
            let grown = self.gap;
            self.gap = self.heap.split(grown, growth);
            self.heap.set_frontier(self.gap);
            self.heap.free(grown);
        }
        self.heap.allocate(len).map(|node| (node, self.heap.span(node).start))
    }

    pub(crate) fn free(&mut self, node: NodeId) {
        self.heap.free(node);
    }
}
