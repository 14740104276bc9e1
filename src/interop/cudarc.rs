//! Streams to and from cudarc and the driver.

use std::sync::Arc;

use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUstream;

use crate::device::{ForeignStream, context_of_stream};
use crate::{Device, Error, Result, Stream};

impl ForeignStream for Arc<CudaStream> {
    fn is_event_tracked(&self) -> bool {
        self.context().is_managing_stream_synchronization()
    }

    fn is_only_handle(&self) -> bool {
        Arc::strong_count(self) == 1 && Arc::weak_count(self) == 0
    }

    fn identity(&self) -> usize {
        Arc::as_ptr(self).addr()
    }
}

/// Whatever keeps a bare `CUstream` alive.
struct Keeper<T>(T);

impl<T: Send + Sync> ForeignStream for Keeper<T> {}

impl Stream {
    /// The same stream as a `CUstream` or `cudaStream_t` of `device`'s primary context. Null is the legacy default
    /// stream, and `CU_STREAM_PER_THREAD` that of whichever thread uses the result.
    ///
    /// Freed memory may wait for the stream long after the result has gone, so graphpool keeps `owner` until none
    /// does. Give a value whose drop destroys the stream, or `()` for a stream that is never destroyed.
    ///
    /// # Safety
    /// `handle` must be one of the default streams, or stay a valid stream until `owner` is dropped.
    pub unsafe fn from_cu_stream(
        device: &Device,
        handle: CUstream,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self> {
        // SAFETY: the caller vouches for the handle.
        let is_of_device = |context| unsafe { context_of_stream(handle as u64) } == Some(context);
        match handle as u64 {
            0 | 1 => Ok(device.legacy_stream()),
            2 => Ok(device.per_thread_stream()),
            _ if !device.cuda_context().is_some_and(is_of_device) => Err(Error::ForeignDevice),
            // SAFETY: it is a stream of this device, and `owner` keeps it valid.
            handle => Ok(unsafe { device.adopt_stream(handle, Box::new(Keeper(owner))) }),
        }
    }

    /// The same stream as cudarc's, which is kept alive for as long as graphpool needs it.
    ///
    /// Do this once for each stream, not for each call. The stream must belong to its GPU's primary
    /// context, as those from `CudaContext::new` do.
    pub fn from_cudarc(stream: &Arc<CudaStream>) -> Result<Self> {
        let context = stream.context();
        let device = Device::cuda(context.ordinal())?;
        if device.cuda_context() != Some(context.cu_ctx() as u64) {
            return Err(Error::ForeignDevice);
        }
        // SAFETY: a `CudaStream` keeps its handle valid, and its context is this device's.
        Ok(unsafe { device.adopt_stream(stream.cu_stream() as u64, Box::new(stream.clone())) })
    }

    /// The driver's handle, valid while this stream lives, or `None` on a host device.
    pub fn cu_stream(&self) -> Option<CUstream> {
        self.device().cuda_context().map(|_| self.handle() as CUstream)
    }
}
