//! Moving the end of a block that has its lane to itself.

use std::ops::Range;

use super::counters::Tally;
use super::{LARGE, Memory, Request, Slot};
use crate::device::PAGE;

impl Memory {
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
