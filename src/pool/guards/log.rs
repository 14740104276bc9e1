//! Queueing the guard kernel, and collecting what it has found. An allocator has one log.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::tags::{self, Tags};
use crate::device::{Device, DeviceErrorKind, DeviceResult, FaultLog, Stage, Stream};
use crate::pool::memory::{BlockCopy, Memory, Request, Slot};
use crate::sync::atomic::{AtomicBool, Ordering};
use crate::sync::{Mutex, rank};
use crate::{Error, Result};

/// It stays empty until the first block is guarded.
#[derive(Default)]
pub(crate) struct GuardLog {
    /// Holds `None` if the driver cannot run the kernel.
    faults: OnceLock<Option<FaultLog>>,
    tags: Mutex<rank::GuardTags, Tags>,
    /// A wait for the log's own stream has failed, so that stream may still be about to poison a block.
    is_unsettled: AtomicBool,
}

/// As much of a block as a check needs, so that the check can be queued with its lane unlocked.
pub(crate) struct GuardedBlock {
    block: BlockCopy,
    /// The bytes to poison or search, which the guard follows at once.
    bytes: Range<u64>,
    /// The end of the guard bytes.
    end: u64,
}

impl GuardedBlock {
    pub(crate) fn of(memory: &Memory, slot: Slot) -> Self {
        let block = &memory[slot];
        Self {
            block: memory.copy_of(slot),
            bytes: block.address..block.end(),
            end: block.span().end,
        }
    }

    /// Only the block's guard.
    pub(crate) fn guard_of(memory: &Memory, slot: Slot) -> Self {
        Self { bytes: memory[slot].end()..memory[slot].end(), ..Self::of(memory, slot) }
    }

    /// The whole words that the block would gain by taking the size of `request`, and the guard after them.
    pub(crate) fn gain_of(memory: &Memory, slot: Slot, request: Request) -> Self {
        let block = &memory[slot];
        let new_end = block.address + request.bytes;
        let bytes = block.end().next_multiple_of(size_of::<u64>() as u64).min(new_end)..new_end;
        Self { block: memory.copy_of(slot), bytes, end: block.address + request.len() }
    }
}

impl GuardLog {
    /// Readies the kernel on `device`, and says whether the driver can run it.
    pub(crate) fn prepare(&self, device: &Device) -> DeviceResult<bool> {
        if let Some(faults) = self.faults.get() {
            return Ok(faults.is_some());
        }
        let faults = match FaultLog::new(device) {
            Err(error) if error.kind() == DeviceErrorKind::Unsupported => {
                tracing::warn!(%error, "guard bytes and poison need CUDA 12.4 and its PTX compiler, and are left out");
                None
            }
            faults => Some(faults?),
        };
        Ok(self.faults.get_or_init(|| faults).is_some())
    }

    /// Whether any block can have been guarded.
    pub(crate) fn is_prepared(&self) -> bool {
        self.faults().is_some()
    }

    #[inline]
    fn faults(&self) -> Option<&FaultLog> {
        self.faults.get()?.as_ref()
    }

    /// Has `queue` put checks on the log's own stream, and waits for them.
    pub(crate) fn on_own_stream(
        &self,
        queue: impl FnOnce(&Stream) -> DeviceResult<()>,
    ) -> DeviceResult<()> {
        let Some(FaultLog { stream, .. }) = self.faults() else { return Ok(()) };
        let queued = queue(stream);
        let finished = stream.finish();
        if finished.is_err() {
            self.is_unsettled.store(true, Ordering::Release);
        }
        queued.and(finished)
    }

    #[inline]
    pub(crate) fn is_unsettled(&self) -> bool {
        self.is_unsettled.load(Ordering::Acquire)
    }

    /// Finishes a wait for the log's own stream that has failed. Call this before reusing or releasing
    /// any block that may have been checked there.
    pub(crate) fn settle(&self) -> DeviceResult<()> {
        if self.is_unsettled.swap(false, Ordering::AcqRel) {
            self.on_own_stream(|_| Ok(()))?;
        }
        Ok(())
    }

    /// Queues the writing of a new block's guard bytes, and of its poison if `stage` says so.
    pub(crate) fn arm(
        &self,
        stream: &Stream,
        block: GuardedBlock,
        stage: Stage,
    ) -> DeviceResult<()> {
        self.queue(stream, stage, block.bytes, block.end, 0)
    }

    /// Queues a check of a block, as part of `graph` if there is one. Returns the tag that the check
    /// will report, which the caller must [`expire`](Self::expire).
    pub(crate) fn check(
        &self,
        stream: &Stream,
        GuardedBlock { block, bytes, end }: GuardedBlock,
        stage: Stage,
        graph: Option<&Arc<str>>,
    ) -> DeviceResult<u32> {
        let tag = self.tags.lock().add(block, graph.cloned());
        let queued = self.queue(stream, stage, bytes, end, tag);
        queued.map(|()| tag).inspect_err(|_| self.expire([tag]))
    }

    fn queue(
        &self,
        stream: &Stream,
        stage: Stage,
        bytes: Range<u64>,
        end: u64,
        tag: u32,
    ) -> DeviceResult<()> {
        let Some(faults) = self.faults() else { return Ok(()) };
        faults.check(stream, stage, bytes, end, tag)
    }

    /// Notes that no more checks with these tags will be queued.
    pub(crate) fn expire(&self, tags: impl IntoIterator<Item = u32>) {
        if let Some(faults) = self.faults() {
            self.tags.lock().expire(tags, faults);
        }
    }

    /// The block that `tag` was made for.
    pub(super) fn block(&self, tag: u32) -> Option<BlockCopy> {
        self.tags.lock().block(tag)
    }

    /// Has poison in the blocks of these tags go unreported.
    pub(super) fn excuse_poison(&self, tags: &[u32]) {
        self.tags.lock().excuse_poison(tags);
    }

    /// Reports what the checks that have run so far have found. No lane may be locked.
    #[inline]
    pub(crate) fn poll(&self) -> Result<()> {
        let Some(faults) = self.faults() else { return Ok(()) };
        let found = self.tags.lock().take_found(faults);
        tags::report(found).map_or(Ok(()), |report| Err(Error::Corruption(report.into())))
    }
}

impl Drop for GuardLog {
    fn drop(&mut self) {
        // The last checks run as the allocator ends, when there is no call left to fail.
        if let Err(error) = self.poll() {
            tracing::error!(%error);
        }
    }
}
