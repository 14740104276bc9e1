//! Streams to and from cudarc.

use std::sync::Arc;

use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUstream;

use crate::device::ForeignStream;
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

impl Stream {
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
