//! The full check level: guard bytes and poison.
//!
//! A block's life begins and ends with a run of the kernel in `cuda/guards.h`. For a capture's own
//! blocks those runs are [captured] with it, and for all others they are [eager]. The kernel reports a
//! *tag*, which [tags] turns back into a block.

mod captured;
mod eager;
mod log;
mod tags;

use std::num::NonZeroU32;
use std::panic::Location;
use std::sync::Arc;

use captured::CaptureGuards;
pub(crate) use eager::wait_for_poison;
pub(crate) use log::{GuardLog, GuardedBlock};
use slab::Slab;

use super::memory::{BlockState, Extras, Memory, SideTable, Slot, Validity, Wait, ensure};
use crate::device::{Fence, StreamKey};
use crate::history::Stack;

/// The guards of one lane's blocks.
#[derive(Default)]
pub(crate) struct LaneGuards {
    table: SideTable<Guard>,
    /// The default pool's freed blocks whose guard bytes are yet to be checked. Only the lane's home
    /// stream may still be using them.
    unchecked: Vec<Slot>,
    /// How many threads have taken blocks from that list, and are checking them.
    checkers: usize,
    /// Present while a private pool has a recording open at the full level.
    capture: Option<CaptureGuards>,
}

/// What is kept about one guarded block.
#[derive(Default)]
struct Guard {
    state: State,
    /// For a block of the default pool, the stream that writes its poison, and the point at which it has.
    poisoned: Option<(StreamKey, Arc<Fence>)>,
    /// Where each clone of the block's handle was made.
    clones: Slab<CloneOrigin>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    /// The guard bytes have not been written, or have been lost, so there is nothing to check.
    #[default]
    Unarmed,
    Armed,
    /// The block has had its last check, inside its own capture.
    Poisoned,
}

/// Where a handle was cloned.
#[derive(Clone)]
pub(crate) struct CloneOrigin {
    pub site: &'static Location<'static>,
    pub stack: Stack,
}

/// Names a [`CloneOrigin`] among those of one block.
#[derive(Clone, Copy)]
pub(crate) struct CloneId(NonZeroU32);

impl LaneGuards {
    /// Gives a new block a guard, which is yet to be armed.
    pub(crate) fn add(&mut self, memory: &mut Memory, slot: Slot) {
        memory.add_extra(slot, Extras::GUARD);
        self.table.insert(slot, Guard::default());
    }

    /// Drops the guard of a block that is about to become vacant, if it has one.
    #[inline]
    pub(crate) fn forget(&mut self, slot: Slot) {
        self.table.remove(slot);
    }

    pub(crate) fn is_armed(&self, slot: Slot) -> bool {
        self.is(slot, State::Armed)
    }

    /// Keeps a block from being checked, because its guard bytes are about to be lost.
    pub(crate) fn disarm(&mut self, slot: Slot) {
        self.set(slot, State::Unarmed);
    }

    fn is(&self, slot: Slot, state: State) -> bool {
        self.table.get(slot).is_some_and(|guard| guard.state == state)
    }

    fn set(&mut self, slot: Slot, state: State) {
        if let Some(guard) = self.table.get_mut(slot) {
            guard.state = state;
        }
    }

    pub(crate) fn add_clone(&mut self, slot: Slot, origin: CloneOrigin) -> Option<CloneId> {
        let index = self.table.get_mut(slot)?.clones.insert(origin);
        NonZeroU32::new(index as u32 + 1).map(CloneId)
    }

    #[cold]
    pub(crate) fn remove_clone(&mut self, slot: Slot, CloneId(id): CloneId) {
        if let Some(guard) = self.table.get_mut(slot) {
            guard.clones.try_remove(id.get() as usize - 1);
        }
    }

    /// Where the block's surviving clones were made.
    pub(crate) fn clones(&self, slot: Slot) -> Vec<CloneOrigin> {
        let Some(guard) = self.table.get(slot) else { return Vec::new() };
        guard.clones.iter().map(|(_, origin)| origin.clone()).collect()
    }

    pub(crate) fn validate(&self, memory: &Memory) -> Validity {
        for (slot, _) in self.table.iter() {
            let block = &memory[slot];
            let is_known = block.state != BlockState::Vacant && block.extras.has(Extras::GUARD);
            ensure!(is_known, "{slot:?} has a guard that its block does not know of");
        }
        for (slot, block) in memory.occupying() {
            let is_missing = block.extras.has(Extras::GUARD) && self.table.get(slot).is_none();
            ensure!(!is_missing, "{slot:?} has lost its guard");
        }
        memory.validate_list(self.unchecked.iter().copied(), Wait::GuardCheck)?;
        let quarantined = self.capture.iter().flat_map(CaptureGuards::quarantined);
        memory.validate_list(quarantined, Wait::Quarantine)
    }
}
