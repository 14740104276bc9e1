//! Typed buffers for programs that are written on cudarc.
//!
//! A [`Slice`] goes wherever a `CudaSlice` does: copies, kernel arguments and cuBLAS. Its views are cudarc's
//! own, and cudarc orders its uses between streams just as it would any slice's.
//!
//! ```no_run
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! use graphpool::{Allocator, typed::StreamAllocator};
//!
//! let stream = cudarc::driver::CudaContext::new(0)?.per_thread_stream();
//! let alloc = StreamAllocator::new(&Allocator::for_device(0)?, &stream)?;
//! let (x, mut y) = (alloc.clone_htod(&[1.0f32, 2.0, 3.0])?, alloc.alloc_zeros::<f32>(2)?);
//! stream.memcpy_dtod(&x.view(1..)?, &mut y)?;
//! assert_eq!(stream.clone_dtoh(&y)?, [2.0, 3.0]);
//! # Ok(()) }
//! ```

#[cfg(feature = "cublas")]
mod cublas;
mod growable;
mod slice;

use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{CudaStream, DevicePtrMut, DeviceRepr};

#[cfg(feature = "cublas")]
pub use cublas::Workspace;
pub use growable::GrowableSlice;
pub use slice::Slice;

use crate::{Allocator, Buffer, Error, Result, Stream};

/// An allocator for one of cudarc's streams, with the methods that the stream has for allocating.
#[derive(Clone, Debug)]
pub struct StreamAllocator {
    allocator: Allocator,
    stream: Stream,
    theirs: Arc<CudaStream>,
}

impl StreamAllocator {
    /// `stream` must be of the allocator's GPU, and of its primary context.
    pub fn new(allocator: &Allocator, stream: &Arc<CudaStream>) -> Result<Self> {
        let ours = Stream::from_cudarc(stream)?;
        allocator.device().check_stream(&ours)?;
        Ok(Self { allocator: allocator.clone(), stream: ours, theirs: stream.clone() })
    }

    /// The stream as graphpool knows it, for captures and replays.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Allocates `len` values, and leaves them unset.
    ///
    /// # Safety
    /// They must be written before they are read, unless any bits are a valid `T`. That goes for what the
    /// slice's buffer, or a replay, writes over them too.
    #[track_caller]
    pub unsafe fn alloc<T: DeviceRepr>(&self, len: usize) -> Result<Slice<T>> {
        let buffer = self.allocator.allocate(len.saturating_mul(size_of::<T>()), &self.stream)?;
        // SAFETY: the buffer is that long, and the caller vouches for its contents.
        unsafe { Slice::new(self, buffer, len) }
    }

    /// Allocates `len` values, and queues setting them to zero.
    #[track_caller]
    pub fn alloc_zeros<T: DeviceRepr + Pod>(&self, len: usize) -> Result<Slice<T>> {
        // SAFETY: any bits are a valid `T`.
        let mut slice = unsafe { self.alloc(len) }?;
        let buffer = slice.buffer().clone();
        // Going through cudarc's trait lets it order other streams after this.
        let (_, written) = slice.device_ptr_mut(&self.theirs);
        buffer.fill(&self.stream, 0)?;
        drop(written);
        Ok(slice)
    }

    /// Like [`alloc_zeros`](Self::alloc_zeros), for values that can grow to `max_len` without moving.
    #[track_caller]
    pub fn alloc_growable<T: DeviceRepr + Pod>(
        &self,
        len: usize,
        max_len: usize,
    ) -> Result<GrowableSlice<T>> {
        GrowableSlice::new(self, len, max_len)
    }

    /// Allocates a copy of `values`. In a capture the graph keeps them as a constant.
    #[track_caller]
    pub fn clone_htod<T: DeviceRepr + Pod>(&self, values: &[T]) -> Result<Slice<T>> {
        // SAFETY: any bits are a valid `T`.
        let mut slice = unsafe { self.alloc(values.len()) }?;
        let bytes = bytemuck::cast_slice(values);
        if !values.is_empty()
            && !self.allocator.capture_upload(&self.stream, slice.buffer().address(), bytes)?
        {
            self.stream.refuse_capture("upload with no pool attached")?;
            self.theirs.memcpy_htod(values, &mut slice).map_err(Error::other)?;
        }
        Ok(slice)
    }

    /// Gives a type to `buffer`, such as a tree's argument or result. It must be aligned, and hold whole values.
    pub fn wrap<T: Pod>(&self, buffer: Buffer) -> Result<Slice<T>> {
        let len = buffer.len().checked_div(size_of::<T>()).unwrap_or(0);
        buffer.check_len(len * size_of::<T>())?;
        if !buffer.address().is_multiple_of(align_of::<T>() as u64) {
            return Err(Error::Misaligned {
                address: buffer.address(),
                alignment: align_of::<T>(),
            });
        }
        // SAFETY: the buffer is that long, and any bits are a valid `T`.
        unsafe { Slice::new(self, buffer, len) }
    }
}
