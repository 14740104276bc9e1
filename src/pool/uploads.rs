//! Uploads made during a capture. The graph has its own copy of each, which it writes at every replay.

use super::{Allocator, Recorder};
use crate::history::Stack;
use crate::report::Upload;
use crate::{Result, Stream};

/// An [`Upload`] whose stack is still to be resolved.
pub(crate) struct Constant {
    address: u64,
    bytes: u64,
    stack: Stack,
}

impl Constant {
    pub(crate) fn describe(&self) -> Upload {
        Upload { address: self.address, bytes: self.bytes, stack: self.stack.resolve() }
    }
}

impl Allocator {
    /// Whether `stream` is capturing, and if so, whether that is into a pool.
    #[cfg(feature = "hook")]
    pub(crate) fn is_pooled(&self, stream: &Stream) -> Result<Option<bool>> {
        let target = |capture| self.core().routes.target(Some(capture), stream.key());
        Ok(stream.capture_id()?.map(|capture| target(capture).is_some()))
    }

    /// If `stream` is capturing into a pool, captures a copy of `bytes` to `address`. Says whether it has.
    pub(crate) fn capture_upload(
        &self,
        stream: &Stream,
        address: u64,
        bytes: &[u8],
    ) -> Result<bool> {
        let capture = stream.capture_id()?;
        let Some(target) = capture.and_then(|_| self.core().routes.target(capture, stream.key()))
        else {
            return Ok(false);
        };
        if bytes.is_empty() {
            return Ok(true);
        }
        let stack = if target.stacks { Stack::take() } else { Stack::default() };
        let host = stream.store(address, bytes)?;
        if let Some(recording) = target.lane.lock().as_mut().and_then(|lane| lane.recording_mut()) {
            recording.owned_host.extend(host);
            recording.constants.push(Constant { address, bytes: bytes.len() as u64, stack });
        }
        Ok(true)
    }
}

impl Recorder {
    pub(crate) fn take_constants(&self) -> Vec<Constant> {
        self.with(|recording| std::mem::take(&mut recording.constants))
    }
}
