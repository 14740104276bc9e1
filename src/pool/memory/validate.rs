//! Checking that a lane's blocks agree with its heaps, tables and counters. This is for tests.

use ahash::AHashSet;

use super::counters::Tally;
use super::{Block, BlockState, Extras, Memory, Slot, Wait};

/// `Err` describes the first invariant that was found broken.
pub(crate) type Validity = Result<(), String>;

/// Returns an invalid [`Validity`] unless a condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(format!($($message)+));
        }
    };
}
pub(crate) use ensure;

impl Memory {
    /// `set_aside` is how many spans the caller knows to be set aside.
    pub(crate) fn validate(&self, set_aside: usize) -> Validity {
        ensure!(
            self.set_aside == set_aside,
            "{} spans are set aside, but only {set_aside} are accounted for",
            self.set_aside
        );
        for (slot, block) in self.blocks.iter() {
            self.validate_block(slot, block)
                .map_err(|fault| format!("the {:?} block in {slot:?} {fault}", block.state))?;
        }
        self.validate_heaps()?;
        self.validate_lists()?;
        self.validate_counters()
    }

    fn validate_block(&self, slot: Slot, block: &Block) -> Validity {
        let Block { owners, pins, .. } = *block;
        let holders_fit = match block.state {
            BlockState::Live => owners > 0,
            BlockState::Transient => owners > 0 || pins > 0,
            BlockState::Pending(Wait::Pins) => owners == 0 && pins > 0,
            BlockState::Pending(_) | BlockState::Vacant => {
                owners == 0 && pins == 0 && block.users.is_empty()
            }
        };
        ensure!(holders_fit, "has {owners} owners, {pins} pins and {} users", block.users.len());

        let has_stack = self.stacks.get(slot).is_some();
        if block.state == BlockState::Vacant {
            ensure!(!has_stack && block.recorded_stack.is_none(), "has a stack");
            return Ok(());
        }
        ensure!(has_stack == block.extras.has(Extras::STACK), "is wrong about having a stack");
        ensure!(
            block.extras.has(Extras::SHARED) || (pins == 0 && block.users.is_empty()),
            "has pins or users that the fast path would miss"
        );
        let is_listed = self.raw_at(block.address) == Some(slot);
        ensure!(block.is_raw() == is_listed, "disagrees with the table of addresses");

        let node = self.arenas[slot.arena()].heap.span(slot.node());
        let fits = if block.is_transient() { node.is_empty() } else { node == block.span() };
        ensure!(fits, "is at {:#x?}, but its heap node is at {node:#x?}", block.span());
        Ok(())
    }

    fn validate_heaps(&self) -> Validity {
        let mut used = 0;
        let mut gaps = 0;
        for arena in &self.arenas {
            arena.heap.for_each_used(|_| used += 1);
            gaps += arena.gaps().len();
        }
        let explained = gaps + self.occupying().count() + self.set_aside;
        ensure!(used == explained, "the heaps have {used} used spans, not {explained}");

        for (slot, block) in self.blocks.iter().filter(|(_, b)| b.state != BlockState::Vacant) {
            let span = block.span();
            let under = self.arenas[slot.arena()].chunks.touching(span.clone());
            let backed: u64 =
                under.map(|c| c.span.end.min(span.end) - c.span.start.max(span.start)).sum();
            ensure!(backed == block.len(), "the block at {span:#x?} has lost some of its chunks");
        }
        ensure!(
            self.is_asleep() || self.chunks().all(|chunk| chunk.is_mapped()),
            "a chunk is unmapped while the lane is awake"
        );
        Ok(())
    }

    fn validate_lists(&self) -> Validity {
        self.validate_list(self.waiting.iter().map(|(&slot, _)| slot), Wait::Streams)?;
        let raw = self.occupying().filter(|(_, block)| block.is_raw()).count();
        let listed = self.raw_block_count();
        ensure!(raw == listed, "there are {raw} raw blocks, but {listed} addresses");
        Ok(())
    }

    /// Checks that `list` has each block that is pending for `wait` once, and nothing else.
    pub(crate) fn validate_list(&self, list: impl Iterator<Item = Slot>, wait: Wait) -> Validity {
        let pending = self.blocks.iter().filter(|(_, b)| b.state == BlockState::Pending(wait));
        let mut unlisted: AHashSet<Slot> = pending.map(|(slot, _)| slot).collect();
        for slot in list {
            ensure!(unlisted.remove(&slot), "{slot:?} is wrongly listed as waiting for {wait:?}");
        }
        ensure!(unlisted.is_empty(), "{unlisted:?} wait for {wait:?}, but are on no list");
        Ok(())
    }

    fn validate_counters(&self) -> Validity {
        let mut live = Tally::default();
        let mut pending = 0;
        let mut transient = 0;
        for (_, block) in self.blocks.iter() {
            match block.state {
                BlockState::Vacant => {}
                BlockState::Live => {
                    live.blocks += 1;
                    live.requested += block.requested;
                    live.len += block.len();
                }
                BlockState::Pending(_) => pending += block.len(),
                BlockState::Transient => transient += 1,
            }
        }
        let blocks = self.blocks.iter().filter(|(_, block)| block.state != BlockState::Vacant);
        ensure!(blocks.count() == self.block_count(), "{} blocks are counted", self.block_count());
        let found = (live, pending, transient);
        let counted = (self.counters.live(), self.counters.pending_bytes(), self.transient);
        ensure!(found == counted, "the blocks add up to {found:?}, but {counted:?} are counted");
        Ok(())
    }
}

/// A `Memory` on a host device, for unit tests.
#[cfg(test)]
pub(crate) mod fixtures {
    use super::super::{
        Counters, Extent, LaneCounters, Mapper, Memory, Pace, Request, SMALL, Slot,
    };
    use crate::device::PAGE;
    use crate::{Backing, Device, HostOptions};

    pub(crate) fn device() -> Device {
        Device::host(HostOptions::default())
    }

    /// Its arena for small blocks has `pages` free pages, each a chunk of its own.
    pub(crate) fn memory_of(device: &Device, pages: u64) -> Memory {
        let counters =
            LaneCounters::open(Counters::new(Extent::Pool), Counters::new(Extent::Device));
        let mut memory = Memory::new(Backing::Virtual, counters);
        let growth = memory.arenas[SMALL].growth_for(pages * PAGE, super::super::Search::Quick);
        memory.grow(&Mapper::new(device), SMALL, growth, Pace::new(16 * PAGE, 0)).1.unwrap();
        memory
    }

    pub(crate) fn take(memory: &mut Memory, bytes: usize) -> Slot {
        memory.take(Request::new(bytes)).unwrap().0
    }
}

#[cfg(test)]
mod tests {
    use super::fixtures::{device, memory_of, take};
    use super::*;

    /// What the validator says once `spoil` has been done to a valid lane with one live block.
    fn fault_after(spoil: impl FnOnce(&mut Memory, Slot)) -> String {
        let mut memory = memory_of(&device(), 1);
        let slot = take(&mut memory, 512);
        assert_eq!(memory.validate(0), Ok(()));
        spoil(&mut memory, slot);
        memory.validate(0).unwrap_err()
    }

    #[test]
    fn each_kind_of_broken_invariant_is_found() {
        let ownerless = fault_after(|memory, slot| _ = memory.remove_owner(slot));
        assert!(ownerless.contains("has 0 owners"), "{ownerless}");

        let hidden_pin = fault_after(|memory, slot| memory.blocks[slot].pins += 1);
        assert!(hidden_pin.contains("the fast path would miss"), "{hidden_pin}");

        let lost_span = fault_after(|memory, _| _ = memory.arenas[0].heap.allocate(512));
        assert!(lost_span.contains("used spans"), "{lost_span}");

        let miscounted = fault_after(|memory, _| memory.counters.add_pending(512));
        assert!(miscounted.contains("are counted"), "{miscounted}");

        let forgotten = fault_after(|memory, slot| {
            memory.remove_owner(slot);
            memory.begin_free(slot);
            memory.set_wait(slot, Wait::Streams);
        });
        assert!(forgotten.contains("on no list"), "{forgotten}");
    }
}
