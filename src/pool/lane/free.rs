//! A block's way from its last owner back to the heap, when it cannot take the fast path.
//!
//! It waits in turn for its pins, for the streams that have used it, and for its guard check.

use std::sync::Arc;

use super::{BlockRef, Flags, Lane, LaneGuard, Shared};
use crate::device::BoundStream;
use crate::pool::memory::Slot;

/// Frees a block that has just lost its last owner. See [`disown`](super::disown) for the result.
#[inline(never)]
pub(super) fn free_slowly(mut lane: LaneGuard, slot: Slot, stack: &[usize]) -> Option<Arc<Shared>> {
    lane.freed(slot, stack);
    if lane.memory[slot].pins > 0 {
        lane.shared.routes().note_orphaned_pin();
    } else {
        lane.after_pins(slot);
    }
    lane.allocator_to_trim()
}

/// Takes one pin from `block`. The result is as for [`disown`](super::disown).
#[must_use]
pub(crate) fn unpin(block: BlockRef) -> Option<Arc<Shared>> {
    let mut lane = block.lane.lock()?;
    lane.memory.remove_pin(block.slot);
    if lane.memory[block.slot].is_reachable() {
        return None;
    }
    lane.after_pins(block.slot);
    lane.allocator_to_trim()
}

impl Lane {
    /// The lane's allocator, if that has been dropped and it has no live block left.
    #[inline]
    fn allocator_to_trim(&self) -> Option<Arc<Shared>> {
        let is_finished =
            self.flags.has(Flags::ORPHANED) && self.memory.counters().live().blocks == 0;
        is_finished.then(|| self.shared.clone())
    }

    /// The next step for a block that has neither owners nor pins.
    #[inline]
    fn after_pins(&mut self, slot: Slot) {
        self.unreachable(slot);
        if let Some(home) = self.home().map(BoundStream::key) {
            self.memory.remove_user(slot, home);
        }
        if self.memory[slot].is_transient() {
            self.vacating(slot);
            self.memory.forget_transient(slot);
        } else if self.memory[slot].users.is_empty() {
            self.after_users(slot);
        } else {
            self.memory.wait_for_users(slot);
        }
    }

    /// The next step for a pending block whose users have all finished.
    pub(crate) fn after_users(&mut self, slot: Slot) {
        if !self.is_private() && self.guards.is_armed(slot) && !self.memory.is_saved() {
            self.guards.await_check(&mut self.memory, slot);
        } else if self.guards.quarantine(&mut self.memory, slot) {
            while let Some(oldest) = self.guards.take_quarantine_overflow(&self.memory) {
                self.release(oldest);
            }
        } else {
            self.release(slot);
        }
    }

    /// Returns a pending block's bytes to the heap.
    pub(crate) fn release(&mut self, slot: Slot) {
        self.released(slot);
        self.memory.release(slot);
    }

    /// Releases the blocks that the open recording has poisoned and held back.
    pub(crate) fn end_quarantine(&mut self) {
        while let Some(slot) = self.guards.take_quarantined() {
            self.release(slot);
        }
    }
}
