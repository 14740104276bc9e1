//! Moving the end of a block that has its lane to itself.

use std::ops::Range;

use ahash::AHashSet;

use super::counters::Tally;
use super::{LARGE, Memory, Request, Slot};
use crate::device::PAGE;

/// The lane numbers of the private pools whose graphs may have pinned a resizable block. A shrink looks only there.
pub(super) type PinningPools = AHashSet<u64>;

impl Memory {
    /// Call this before making a block that is to be resized.
    pub(crate) fn make_resizable(&mut self) {
        self.pinning_pools = Some(Box::default());
    }

    pub(crate) fn is_resizable(&self) -> bool {
        self.pinning_pools.is_some()
    }

    /// Notes that a graph of the pool with this lane number is about to pin the block at `slot`.
    #[inline]
    pub(crate) fn note_pinning_pool(&mut self, slot: Slot, number: u64) {
        if let Some(pools) = &mut self.pinning_pools {
            if self.blocks[slot].pins == 0 {
                pools.clear();
            }
            pools.insert(number);
        }
    }

    pub(crate) fn pinning_pools(&self) -> Vec<u64> {
        self.pinning_pools.iter().flat_map(|pools| pools.iter().copied()).collect()
    }

    /// The pages that have yet to be backed for `request` to fit at the start of the large arena. That arena's
    /// chunks must run on from there with no gap.
    pub(crate) fn pages_missing_for(&self, request: Request) -> Range<u64> {
        let start = self.first_region(LARGE).map_or(0, |region| region.start);
        start + self.backed_bytes(LARGE)..start + request.len().next_multiple_of(PAGE)
    }

    /// Gives the live block at `slot` the size of `request`. The bytes that it gains must be free. To the
    /// counters, it is freed and allocated again.
    pub(crate) fn resize(&mut self, slot: Slot, request: Request) {
        let block = &mut self.blocks[slot];
        let heap = &mut self.arenas[slot.arena()].heap;
        let gained = block.span().end..block.address + request.len();
        if request.len() < block.len() {
            let rest = heap.split(slot.node(), request.len());
            heap.free(rest);
        } else if !gained.is_empty() {
            let Some(free) = heap.find_at(&gained) else { return };
            let rest = heap.allocate_at(free, gained);
            heap.join(slot.node(), rest);
        }
        let before = Tally { blocks: 1, requested: block.requested, len: block.len() };
        (block.requested, block.guarded) = (request.bytes, request.guarded);
        self.counters
            .exchanged(before, Tally { blocks: 1, requested: block.requested, len: block.len() });
    }
}

#[cfg(test)]
mod tests {
    use super::super::fixtures::{device, memory_of, take};
    use super::*;

    #[test]
    fn a_block_keeps_its_slot_and_address_and_the_heap_gets_back_what_it_loses() {
        let mut memory = memory_of(&device(), 2);
        let slot = take(&mut memory, 512);
        let address = memory[slot].address;
        for bytes in [2 * PAGE, 1000, 1001, 1] {
            memory.resize(slot, Request::new(bytes as usize));
            assert_eq!((memory[slot].address, memory[slot].requested), (address, bytes));
            assert_eq!(memory.free_bytes(), 2 * PAGE - bytes.next_multiple_of(512));
            assert_eq!(memory.validate(0), Ok(()));
        }
    }
}
