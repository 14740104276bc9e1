//! Guards for the default pool's blocks, whose checks are never captured.
//!
//! A drop makes no driver call, so a freed block waits on a list until the next slow path checks it.

use std::sync::Arc;

use super::{LaneGuards, State};
use crate::device::{CaptureStatus, DeviceResult, Fence, Patience, Stream};
use crate::pool::memory::{Memory, Slot, Wait};

impl LaneGuards {
    /// Notes that a new block's guard bytes and poison will have been written at `poisoned`, on `stream`.
    pub(crate) fn armed_at(&mut self, slot: Slot, stream: &Stream, poisoned: Fence) {
        if let Some(guard) = self.table.get_mut(slot) {
            guard.state = State::Armed;
            guard.poisoned = Some((stream.key(), Arc::new(poisoned)));
        }
    }

    /// The point at which a block's poison has been written, if that is done outside any graph.
    #[inline]
    pub(crate) fn poisoned(&self, slot: Slot) -> Option<&Arc<Fence>> {
        self.table.get(slot)?.poisoned.as_ref().map(|(_, poisoned)| poisoned)
    }

    /// Like [`poisoned`](Self::poisoned), unless work on `stream` comes after that point anyway.
    #[inline]
    pub(crate) fn poisoned_apart_from(&self, slot: Slot, stream: &Stream) -> Option<&Arc<Fence>> {
        let (writer, poisoned) = self.table.get(slot)?.poisoned.as_ref()?;
        (*writer != stream.key()).then_some(poisoned)
    }

    /// Keeps a pending block until its guard bytes have been checked.
    pub(crate) fn await_check(&mut self, memory: &mut Memory, slot: Slot) {
        memory.set_wait(slot, Wait::GuardCheck);
        self.unchecked.push(slot);
    }

    pub(crate) fn unchecked(&self) -> &[Slot] {
        &self.unchecked
    }

    /// Hands over the blocks that await a check. If there are any, the caller must release each or have it
    /// wait again, and [`end_checks`](Self::end_checks).
    pub(crate) fn begin_checks(&mut self, memory: &mut Memory) -> Vec<Slot> {
        self.checkers += usize::from(!self.unchecked.is_empty());
        for &slot in &self.unchecked {
            memory.set_wait(slot, Wait::RunningCheck);
        }
        std::mem::take(&mut self.unchecked)
    }

    pub(crate) fn end_checks(&mut self) {
        self.checkers -= 1;
    }

    pub(crate) fn is_checking(&self) -> bool {
        self.checkers > 0
    }
}

/// Makes `stream` wait until a new block's poison has been written. Otherwise the poison could land on
/// top of what `stream` is about to write.
pub(crate) fn wait_for_poison(stream: &Stream, poisoned: &Fence) -> DeviceResult<()> {
    if poisoned.passed(Patience::None)? || stream.status()? != CaptureStatus::None {
        return Ok(());
    }
    stream.wait(poisoned)
}
