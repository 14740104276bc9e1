//! A typed buffer that grows in place.

use std::fmt;

use bytemuck::Pod;
use cudarc::driver::{DevicePtrMut, DeviceRepr};

use super::{Slice, StreamAllocator};
use crate::{GrowableBuffer, Result};

/// A [`GrowableBuffer`] of `T`s on one of cudarc's streams. New values are zero.
pub struct GrowableSlice<T: 'static> {
    /// Covers all of `buffer`.
    slice: Slice<T>,
    buffer: GrowableBuffer,
    alloc: StreamAllocator,
}

impl<T: DeviceRepr + Pod> GrowableSlice<T> {
    #[track_caller]
    pub(super) fn new(alloc: &StreamAllocator, len: usize, max_len: usize) -> Result<Self> {
        let [bytes, max_bytes] = [len, max_len].map(bytes_in::<T>);
        let buffer = alloc.allocator.allocate_growable(bytes, max_bytes, &alloc.stream)?;
        // SAFETY: any bits are a valid `T`, and the slice is cut to the buffer's length before any use.
        let mut slice = unsafe { Slice::new(alloc, buffer.clone(), max_len) }?;
        slice.follow(&buffer, len);
        let mut this = Self { slice, buffer, alloc: alloc.clone() };
        this.zero_from(0).map(|()| this)
    }

    /// Makes it `len` values long, on the terms of [`GrowableBuffer::resize`]. This cannot be captured, because
    /// each replay would zero the new values again.
    #[track_caller]
    pub fn resize(&mut self, len: usize) -> Result<()> {
        let (before, stream) = (self.slice.len(), &self.alloc.stream);
        if len == before {
            return Ok(());
        }
        stream.refuse_capture("resize a slice")?;
        if len < before {
            // This has our stream wait for the others that cudarc has seen use the slice.
            drop(self.slice.device_ptr_mut(&self.alloc.theirs));
        }
        self.buffer.resize(bytes_in::<T>(len), stream)?;
        self.slice.follow(&self.buffer, len);
        self.zero_from(before.min(len))
    }

    fn zero_from(&mut self, index: usize) -> Result<()> {
        let new = self.buffer.view(bytes_in::<T>(index)..self.buffer.len())?;
        // Going through cudarc's trait lets it order other streams after this.
        let (_, _written) = self.slice.device_ptr_mut(&self.alloc.theirs);
        new.fill(&self.alloc.stream, 0)
    }

    /// The values that it has now, for copies, kernels and cuBLAS.
    pub fn slice(&self) -> &Slice<T> {
        &self.slice
    }

    /// Like [`slice`](Self::slice), for writing.
    pub fn slice_mut(&mut self) -> &mut Slice<T> {
        &mut self.slice
    }
}

fn bytes_in<T>(len: usize) -> usize {
    len.saturating_mul(size_of::<T>())
}

impl<T> fmt::Debug for GrowableSlice<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("GrowableSlice").field(&self.slice).finish()
    }
}
