//! A buffer that cudarc takes for one of its own slices.

use std::fmt;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use cudarc::driver::sys::{CUdeviceptr, CUresult};
use cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs,
    PushKernelArg, SyncOnDrop,
};

use super::StreamAllocator;
use crate::device::ForeignStream;
use crate::{Buffer, Claims, Error, Outputs, Result, Stream};

/// A [`Buffer`] of `T`s on one of cudarc's streams.
///
/// Each use is checked as [`Buffer::address_on`] is. cudarc's traits cannot fail, so where they meet an
/// unwritten or overwritten output, that launch or else the context's next call fails with
/// `CUDA_ERROR_ILLEGAL_STATE`. [`check`](Self::check) and the views give the real error.
pub struct Slice<T: 'static> {
    /// Present until the drop.
    parts: Option<Parts<T>>,
    /// For a growable buffer, cudarc's slice is longer: it has the maximum length.
    len: usize,
    stream: Stream,
}

/// cudarc would give the bytes to the driver, so its slice must never be dropped, or lent out mutably.
struct Parts<T> {
    theirs: Option<CudaSlice<T>>,
    buffer: Buffer,
}

impl<T> Slice<T> {
    /// # Safety
    /// `buffer` must be `len` values long, and hold valid ones whenever it is read.
    pub(super) unsafe fn new(alloc: &StreamAllocator, buffer: Buffer, len: usize) -> Result<Self> {
        // Its events would be recorded in the capture, and be useless after it.
        if alloc.stream.is_event_tracked() && alloc.stream.is_capturing()? {
            return Err(Error::EventTracking);
        }
        // `upgrade_device_ptr` panics if it cannot do this.
        alloc.theirs.context().bind_to_thread().map_err(Error::other)?;
        // SAFETY: the caller vouches for the values, and `Parts` takes the address back before it frees it.
        let theirs = Some(unsafe { alloc.theirs.upgrade_device_ptr(buffer.address(), len) });
        Ok(Self { parts: Some(Parts { theirs, buffer }), len, stream: alloc.stream.clone() })
    }

    /// How many values it has.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Takes the length that the slice's growable `buffer` has now, which is `len` values.
    pub(super) fn follow(&mut self, buffer: &Buffer, len: usize) {
        if let Some(parts) = self.parts.as_mut().filter(|parts| parts.buffer.shares_block(buffer)) {
            (parts.buffer, self.len) = (buffer.clone(), len);
        }
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Its bytes. A clone of this is how a slice becomes a tree's input or result.
    pub fn buffer(&self) -> &Buffer {
        &self.parts.as_ref().expect("it has not been dropped").buffer
    }

    /// Fails if this is a graph's output that is unwritten or overwritten.
    pub fn check(&self) -> Result<()> {
        self.buffer().address_on(&self.stream).map(drop)
    }

    /// A view of the values at the indices in `range`.
    pub fn view(&self, range: impl RangeBounds<usize>) -> Result<CudaView<'_, T>> {
        Ok(self.theirs().slice(self.checked(range)?))
    }

    /// Like [`view`](Self::view), for writing.
    pub fn view_mut(&mut self, range: impl RangeBounds<usize>) -> Result<CudaViewMut<'_, T>> {
        let range = self.checked(range)?;
        Ok(self.theirs_mut().slice_mut(range))
    }

    fn checked(&self, range: impl RangeBounds<usize>) -> Result<std::ops::Range<usize>> {
        let index = |bound: Bound<&usize>, unbounded, is_end: bool| match bound {
            Bound::Included(&index) => index.saturating_add(usize::from(is_end)),
            Bound::Excluded(&index) => index.saturating_add(usize::from(!is_end)),
            Bound::Unbounded => unbounded,
        };
        let (start, end) =
            (index(range.start_bound(), 0, false), index(range.end_bound(), self.len(), true));
        if start > end || end > self.len() {
            let [start, end] = [start, end].map(|index| index.saturating_mul(size_of::<T>()));
            return Err(Error::OutOfBounds { range: start..end, buffer: self.buffer().len() });
        }
        self.check().map(|()| start..end)
    }

    /// Checks a use that has no way to fail, and so fails cudarc's next call instead.
    fn check_quietly(&self) {
        if let Err(error) = self.check() {
            tracing::error!(%error);
            self.theirs().context().record_err(CUresult::CUDA_ERROR_ILLEGAL_STATE.result());
        }
    }

    fn theirs(&self) -> &CudaSlice<T> {
        self.parts
            .as_ref()
            .and_then(|parts| parts.theirs.as_ref())
            .expect("it has not been dropped")
    }

    fn theirs_mut(&mut self) -> &mut CudaSlice<T> {
        self.parts
            .as_mut()
            .and_then(|parts| parts.theirs.as_mut())
            .expect("it has not been dropped")
    }
}

impl<T> ForeignStream for Parts<T> {}

impl<T> Drop for Parts<T> {
    fn drop(&mut self) {
        // This makes the slice's stream wait for the others that have used it. The buffer goes after that.
        self.theirs.take().map(CudaSlice::leak);
    }
}

impl<T> Drop for Slice<T> {
    fn drop(&mut self) {
        // Waiting for events from before a capture would invalidate it.
        if self.stream.is_event_tracked() && !matches!(self.stream.is_capturing(), Ok(false)) {
            self.parts
                .take()
                .into_iter()
                .for_each(|parts| self.stream.drop_after_capture(Box::new(parts)));
        }
    }
}

impl<T> DeviceSlice<T> for Slice<T> {
    fn len(&self) -> usize {
        self.len()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.theirs().stream()
    }
}

impl<T> DevicePtr<T> for Slice<T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.check_quietly();
        self.theirs().device_ptr(stream)
    }
}

impl<T> DevicePtrMut<T> for Slice<T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.check_quietly();
        self.theirs_mut().device_ptr_mut(stream)
    }
}

// SAFETY: the argument is cudarc's own slice.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b Slice<T>> for LaunchArgs<'a> {
    fn arg(&mut self, slice: &'b Slice<T>) -> &mut Self {
        slice.check_quietly();
        self.arg(slice.theirs())
    }
}

// SAFETY: as above.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b mut Slice<T>> for LaunchArgs<'a> {
    fn arg(&mut self, slice: &'b mut Slice<T>) -> &mut Self {
        slice.check_quietly();
        self.arg(slice.theirs_mut())
    }
}

impl<T> Outputs for Slice<T> {
    fn claim(&self, claims: &mut Claims) {
        self.buffer().claim(claims);
    }
}

impl<T> fmt::Debug for Slice<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Slice<{}>({} at {:#x})",
            std::any::type_name::<T>(),
            self.len(),
            self.buffer().address()
        )
    }
}
