//! Running `cuda/guards.cu`.

use std::ptr::null_mut;

use cudarc::driver::sys;

use super::{Cuda, THREADS_PER_BLOCK};
use crate::device::backend::{Backend, RawKernel, RawStream};
use crate::device::guards::gp_log;
use crate::device::{Check, DeviceResult};

/// Enough threads to fill any GPU. Each takes every so many words.
const MAX_THREADS: u64 = 1 << 19;

impl Cuda {
    /// The context must be current.
    pub(super) fn allocate_log(&self) -> DeviceResult<u64> {
        self.check_kernel()?;
        let (mut log, flags) = (null_mut(), sys::CU_MEMHOSTALLOC_DEVICEMAP);
        // SAFETY: `log` outlives the call. With unified addressing the device uses the same address.
        unsafe { driver!(cuMemHostAlloc(&mut log, size_of::<gp_log>(), flags)) }?;
        Ok(log as u64)
    }

    /// The context must be current.
    pub(super) fn queue_check(
        &self,
        stream: RawStream,
        Check(mut check): Check,
    ) -> DeviceResult<()> {
        let blocks = ((check.reach / 8).clamp(1, MAX_THREADS) as u32).div_ceil(THREADS_PER_BLOCK);
        // SAFETY: `check` is the kernel's one parameter.
        unsafe {
            super::launch(stream, self.check_kernel()?, [blocks, 1], &mut [(&raw mut check).cast()])
        }
    }

    fn check_kernel(&self) -> DeviceResult<RawKernel> {
        if let Some(&kernel) = self.check_kernel.get() {
            return Ok(kernel);
        }
        let ptx = include_str!("../../../cuda/guards.ptx");
        let kernel = self.load_kernel(ptx, "graphpool_check", |_, _| Ok(()))?;
        Ok(*self.check_kernel.get_or_init(|| kernel))
    }
}
