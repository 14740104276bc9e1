//! Keeping a guard at the end of a block that is being resized.

use super::Resize;
use crate::Result;
use crate::device::{DeviceResult, Stage, Stream};
use crate::pool::guards::{GuardedBlock, wait_for_poison};

impl Resize<'_> {
    /// Checks the block's present guard, poisons the bytes that it is about to gain, and sets a guard at its new
    /// end. All of those bytes must be mapped.
    pub(super) fn move_guard(&self) -> Result<()> {
        let log = self.core.shared.guard_log();
        log.settle()?;
        // On a capturing stream, the new bytes would be poisoned anew at every replay.
        if self.stream.runs()? {
            Ok(self.queue_kernels(self.stream)?)
        } else {
            Ok(log.on_own_stream(|stream| self.queue_kernels(stream))?)
        }
    }

    fn queue_kernels(&self, stream: &Stream) -> DeviceResult<()> {
        let (log, slot) = (self.core.shared.guard_log(), self.block.slot);
        let Some(lane) = self.block.lane.lock() else { return Ok(()) };
        if let Some(poisoned) = lane.guards().poisoned_apart_from(slot, stream) {
            wait_for_poison(stream, poisoned)?;
        }
        let old_guard =
            lane.guards().is_armed(slot).then(|| GuardedBlock::guard_of(lane.memory(), slot));
        let gained = GuardedBlock::gain_of(lane.memory(), slot, self.request);
        drop(lane);

        if let Some(guard) = old_guard {
            log.expire([log.check(stream, guard, Stage::Alive, None)?]);
        }
        log.arm(stream, gained, Stage::Born)?;
        // With no fence, nothing else would keep the kernel from landing on later work.
        let poisoned = stream.fence().inspect_err(|_| _ = stream.finish())?;
        if let Some(mut lane) = self.block.lane.lock() {
            lane.guards_mut().0.armed_at(slot, stream, poisoned);
        }
        Ok(())
    }
}
