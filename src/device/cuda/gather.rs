//! Copies. Each driver call costs the host about 4 µs, so small ones share one kernel launch.

use super::{Cuda, THREADS_PER_BLOCK};
use crate::device::DeviceResult;
use crate::device::backend::{Backend, RawKernel, RawStream, Relaxed, Transfer};
use crate::device::blueprint::{Role, Signature};
use crate::device::memory::len_of;

/// The rows of the kernel's parameter.
const BATCH: usize = 32;

/// A longer copy is worth a call of its own.
const MAX_LEN: usize = 1 << 20;

/// The longest upload that travels as a kernel's parameter.
const MAX_STORE: usize = 512;

impl Cuda {
    /// Queues `transfers` in any order. The context must be current.
    pub(super) fn copy_all(&self, stream: RawStream, transfers: &[Transfer]) -> DeviceResult<()> {
        let kernel =
            if transfers.len() > 1 { self.copy_kernels().map(|[gather, _]| gather) } else { None };
        for batch in transfers.chunks(BATCH) {
            let (mut rows, mut count, mut longest) = ([[0; 3]; BATCH], 0, 0);
            for Transfer { to, from } in batch {
                let len = len_of(to);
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

    /// Queues a kernel that writes `bytes`, if they are few enough. The context must be current.
    pub(super) fn store_few(
        &self,
        stream: RawStream,
        mut to: u64,
        bytes: &[u8],
    ) -> DeviceResult<bool> {
        let (Some([_, store]), ..=MAX_STORE) = (self.copy_kernels(), bytes.len()) else {
            return Ok(false);
        };
        let (mut count, mut padded) = (bytes.len() as u64, [0u8; MAX_STORE]);
        padded[..bytes.len()].copy_from_slice(bytes);
        let parameters =
            &mut [(&raw mut to).cast(), (&raw mut count).cast(), padded.as_mut_ptr().cast()];
        // SAFETY: those are the kernel's parameters.
        unsafe { super::launch(stream, store, [1, 1], parameters) }.map(|()| true)
    }

    /// The signature of the kernel `handle`, if that is one of these two.
    pub(super) fn copy_kernel_signature(&self, handle: u64) -> Option<Signature> {
        let [gather, store] = (*self.copy_kernels.get()?)?;
        let (name, role, layout) = if handle == gather.0 {
            ("gather", Role::Gather, std::iter::once(0..BATCH * 24).collect())
        } else if handle == store.0 {
            ("store", Role::Store, vec![0..8, 8..16, 16..16 + MAX_STORE])
        } else {
            return None;
        };
        Some(Signature { handle, name: name.into(), layout: Some(layout), role })
    }

    /// `None` if the driver is too old for the PTX.
    fn copy_kernels(&self) -> Option<[RawKernel; 2]> {
        *self.copy_kernels.get_or_init(|| {
            let _relaxed = Relaxed::enter(self).ok()?;
            let load = |name| {
                self.load_kernel(include_str!("../../../cuda/gather.ptx"), name, |_, _| Ok(())).ok()
            };
            Some([load("gather")?, load("store")?])
        })
    }
}
