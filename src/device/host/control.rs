//! Setting up a host device, and making it fail.

use std::fmt;
use std::ops::{Range, RangeBounds};

use super::Host;
use crate::device::{Stream, StreamKey};
use crate::{Error, Result};

/// How to build a host device.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct HostOptions {
    pub(super) capacity: u64,
    pub(super) seed: u64,
    pub(super) layouts: bool,
    pub(super) pinnable: u64,
}

impl Default for HostOptions {
    fn default() -> Self {
        Self { capacity: 80 << 30, seed: 0, layouts: true, pinnable: u64::MAX }
    }
}

impl HostOptions {
    /// The device's memory in bytes; 80 GiB by default. Only the bytes that are touched take the
    /// host's.
    pub fn capacity(self, capacity: u64) -> Self {
        Self { capacity, ..self }
    }

    /// Chooses the order in which work on different streams and graph branches runs.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Whether the audit can read kernels' parameters, as it can from CUDA 12.4; it can by default.
    pub fn parameter_layouts(self, layouts: bool) -> Self {
        Self { layouts, ..self }
    }

    /// How many bytes of host memory can be pinned; any number by default.
    pub fn pinnable(self, pinnable: u64) -> Self {
        Self { pinnable, ..self }
    }
}

/// What a test can do with a host device and not with a GPU.
#[derive(Clone, Copy)]
pub struct HostControl<'a>(&'a Host);

impl<'a> HostControl<'a> {
    pub(in crate::device) fn new(host: &'a Host) -> Self {
        Self(host)
    }

    /// How many calls the device has answered, failed ones included.
    pub fn calls(&self) -> u64 {
        self.0.state.lock().calls
    }

    /// Makes calls fail, counting the next call as 0: `3..4` fails one, `3..` all from then on, and
    /// `0..0` none.
    pub fn fail_calls(&self, calls: impl RangeBounds<u64>) {
        let mut state = self.0.state.lock();
        state.failing = (state.calls, (calls.start_bound().cloned(), calls.end_bound().cloned()));
    }

    /// Like [`Stream::wait_for`] in a capture, but `stream` waits only until the latest work on `other` has
    /// started. On a GPU, a launch-completion event or a programmatic event does that.
    pub fn wait_for_start(&self, stream: &Stream, other: &Stream) -> Result<()> {
        stream.device().check_stream(other)?;
        if !stream.device().host_control().is_some_and(|control| std::ptr::eq(control.0, self.0)) {
            return Err(Error::ForeignDevice);
        }
        let [stream, other] = [stream, other].map(|stream| StreamKey::of(stream.raw()));
        Ok(self.0.call("wait_for_start")?.captures.join_at_start(stream, other)?)
    }

    /// How much memory is mapped or in segments.
    pub fn mapped_bytes(&self) -> u64 {
        self.0.state.lock().memory.used
    }

    /// How much more host memory can be pinned.
    pub fn pinnable_bytes(&self) -> u64 {
        self.0.state.lock().pinnable
    }

    /// Whether every address in `span` is backed by memory.
    pub fn is_mapped(&self, span: Range<u64>) -> bool {
        self.0.state.lock().memory.is_mapped(&span)
    }
}

impl fmt::Debug for HostControl<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HostControl").finish_non_exhaustive()
    }
}
