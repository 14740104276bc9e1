//! Freeing a block, and what must happen before its bytes are reused.

use super::block::{BlockRef, Slot};
use super::lane::{Lane, LaneGuard};
use super::reclaim;
use crate::history::{Addresses, Context, unwind};
use crate::snapshot::Action;

/// Takes one owner from the block at `slot`, and frees it if that was the last.
#[inline]
pub(super) fn disown(lane: LaneGuard, slot: Slot) {
    let_go(lane, slot, None);
}

#[inline(never)]
fn disown_on_tape(lane: LaneGuard, slot: Slot) {
    let block = &lane.blocks[slot];
    if lane.tape.takes_stacks() && block.owners == 1 && !block.transient {
        disown_with_stack(lane, slot);
    } else {
        let_go(lane, slot, Some(&[]));
    }
}

#[inline(never)]
fn disown_with_stack(lane: LaneGuard, slot: Slot) {
    let (this, mut stack) = (lane.this, Addresses::new());
    drop(lane);
    unwind(&mut stack);
    let _context = Context::gather(true);
    // The block still has its owner, which keeps the lane open.
    if let Some(lane) = this.lock() {
        let_go(lane, slot, Some(&stack));
    }
}

/// A block that the tape knows needs a `stack`, if only an empty one, and comes back with that.
#[inline(always)]
fn let_go(mut lane: LaneGuard, slot: Slot, stack: Option<&[usize]>) {
    let lane_is_plain = lane.graphs.is_none() && !lane.orphaned && !lane.core.routes.any();
    let Lane { blocks, tape, .. } = &mut *lane;
    let block = &mut blocks[slot];
    if stack.is_none() && tape.knows(block.serial) {
        return disown_on_tape(lane, slot);
    }
    block.owners -= 1;
    if block.owners > 0 {
        return;
    }
    if lane_is_plain
        && block.pins == 0
        && block.users.is_empty()
        && block.birth.is_none()
        && !block.guarded
    {
        let (requested, len) = (block.requested, block.len());
        if let Some(stack) = stack {
            let origin = tape.origin(None, stack);
            block.stack = None;
            tape.freed(block.address, requested, origin);
        }
        lane.account.freed(requested, len);
        lane.vacate(slot);
    } else {
        free_slowly(lane, slot, stack.unwrap_or_default());
    }
}

#[inline(never)]
fn free_slowly(mut lane: LaneGuard, slot: Slot, stack: &[usize]) {
    let block = &lane.blocks[slot];
    let (requested, len, transient) = (block.requested, block.len(), block.transient);
    if block.birth.is_some() || lane.core.routes.any() {
        lane.note_own_streams(slot);
        lane.hold_for_audits(slot);
    }
    if !transient {
        lane.account.freed(requested, len);
        lane.account.add_pending(len as i64);
        lane.blocks[slot].pending = true;
        lane.poison_own(slot);
        lane.note_private_free(slot);
        lane.record_free(slot, Action::FreeRequested, stack);
    }
    if lane.blocks[slot].pins > 0 {
        lane.core.routes.note_orphaned_pin();
    }
    lane.settle(slot);
    if lane.orphaned && lane.account.allocated_bytes() == 0 {
        let device = lane.core.device.clone();
        drop(lane);
        reclaim::trim_orphans(&device);
        device.sweep();
    }
}

/// Takes one graph's pin from `block`.
pub(super) fn unpin(block: BlockRef) {
    if let Some(mut lane) = block.lane.lock() {
        lane.blocks[block.slot].pins -= 1;
        lane.settle(block.slot);
    }
}

impl Lane {
    /// Once a block has neither owners nor pins, lets its other users finish and then recycles it.
    #[inline]
    fn settle(&mut self, slot: Slot) {
        let block = &mut self.blocks[slot];
        if block.owners > 0 || block.pins > 0 {
            return;
        }
        if let (Some(watch), Some(birth)) = (&mut block.watch, &mut block.birth) {
            watch.stack = std::mem::take(&mut birth.stack);
        }
        (block.birth, block.run, block.checked) = (None, 0, false);
        if std::mem::take(&mut block.transient) {
            (block.watch, block.stack) = (None, None);
            self.arenas[slot.arena()].heap.remove_region(slot.node());
            self.graphs_mut().transient -= 1;
        } else if block.users.is_empty() {
            self.recycle(slot);
        } else {
            self.waiting.push(slot, std::mem::take(&mut block.users));
        }
    }

    /// Returns a pending block to its heap, or if it is guarded, sends it on its way there.
    pub(super) fn recycle(&mut self, slot: Slot) {
        if self.blocks[slot].watch.is_none() || !self.detain(slot) {
            self.release(slot);
        }
    }

    /// Returns a pending block to its heap at once.
    pub(super) fn release(&mut self, slot: Slot) {
        self.record_free(slot, Action::FreeCompleted, &[]);
        self.log_release(slot);
        let block = &mut self.blocks[slot];
        (block.watch, block.stack, block.pending) = (None, None, false);
        self.account.add_pending(-(block.len() as i64));
        self.vacate(slot);
    }
}
