//! Copies. Each driver call costs the host about 4 µs, so small ones share one kernel launch.

use super::{Cuda, THREADS_PER_BLOCK, memory};
use crate::device::DeviceResult;
use crate::device::backend::{Backend, RawKernel, RawStream, Relaxed, Transfer};

/// The rows of the kernel's parameter.
const BATCH: usize = 32;

/// A longer copy is worth a call of its own.
const MAX_LEN: usize = 1 << 20;

impl Cuda {
    /// Queues `transfers` in any order. The context must be current.
    pub(super) fn copy_all(&self, stream: RawStream, transfers: &[Transfer]) -> DeviceResult<()> {
        let kernel = if transfers.len() > 1 { self.gather_kernel() } else { None };
        for batch in transfers.chunks(BATCH) {
            let (mut rows, mut count, mut longest) = ([[0; 3]; BATCH], 0, 0);
            for Transfer { to, from } in batch {
                let len = memory::len(to);
                if kernel.is_some() && len <= MAX_LEN {
                    rows[count] = [to.start, *from, len as u64];
                    (count, longest) = (count + 1, longest.max(len));
                } else {
                    // SAFETY: the handle is live.
                    unsafe { driver!(cuMemcpyDtoDAsync_v2(to.start, *from, len, stream.cuda())) }?;
                }
            }
            if let Some(kernel) = kernel.filter(|_| count > 0) {
                // Each thread moves about 64 bytes.
                let blocks =
                    [(longest as u32).div_ceil(64 * THREADS_PER_BLOCK).max(1), count as u32];
                // SAFETY: `rows` is the kernel's one parameter.
                unsafe { super::launch(stream, kernel, blocks, &mut [rows.as_mut_ptr().cast()]) }?;
            }
        }
        Ok(())
    }

    /// `None` if the driver is too old for the PTX.
    fn gather_kernel(&self) -> Option<RawKernel> {
        *self.gather.get_or_init(|| {
            let _relaxed = Relaxed::enter(self).ok()?;
            self.load_kernel(include_str!("../../../cuda/gather.ptx"), "gather", |_, _| Ok(())).ok()
        })
    }
}
