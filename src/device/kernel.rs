//! Kernels that run on either kind of device.

use std::fmt;

use super::backend::RawKernel;
use super::{Device, DeviceResult, HostMemory, Stream};
use crate::Result;

/// What a [`Kernel`] does on the host device: the work of all its threads, given its parameters.
pub type HostKernel = fn(&mut HostMemory<'_>, &[u64]) -> DeviceResult<()>;

/// A kernel with a body for each kind of device, so that one test or example runs on both.
///
/// Every parameter is a 64-bit word. A kernel stays loaded for as long as its device, because
/// graphs may refer to it. Frameworks launch their kernels in their own way, and need none of this.
#[derive(Clone)]
pub struct Kernel {
    device: Device,
    raw: RawKernel,
}

impl Kernel {
    /// Loads the entry point `name` of `ptx` on a GPU, or `host` on a host device.
    pub fn load(device: &Device, ptx: &str, name: &str, host: HostKernel) -> Result<Self> {
        let raw = device.relaxed(|backend| backend.load_kernel(ptx, name, host))?;
        Ok(Self { device: device.clone(), raw })
    }

    /// Queues the kernel on a one-dimensional grid of at least `threads` threads.
    ///
    /// # Safety
    /// `words` must be the kernel's parameters, and the memory that it touches must stay valid
    /// until it has run. [`Buffer::address_on`](crate::Buffer::address_on) sees to the latter.
    pub unsafe fn launch(&self, stream: &Stream, threads: u32, words: &[u64]) -> Result<()> {
        self.device.check_stream(stream)?;
        if threads > 0 {
            // SAFETY: the caller vouches for `words`.
            unsafe { self.device.backend().launch_kernel(stream.raw(), self.raw, threads, words) }?;
        }
        Ok(())
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kernel").field("device", &self.device).finish_non_exhaustive()
    }
}
