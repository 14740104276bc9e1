//! A workspace for cuBLAS, which otherwise adds memory nodes of its own to a graph.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::cublas::{CudaBlas, sys};

use super::StreamAllocator;
use crate::{Buffer, Error, Result};

/// What NVIDIA advises for Hopper, and more than it does for older GPUs.
const BYTES: usize = 32 << 20;

/// Has a cuBLAS handle use our memory as its workspace, until this is dropped or its stream is set again.
///
/// A graph that uses the workspace pins it. The handle's work must not overlap in time, so with the
/// per-thread stream, use it on one thread.
#[derive(Debug)]
#[must_use = "dropping this takes the workspace away again"]
pub struct Workspace {
    blas: Arc<CudaBlas>,
    buffer: Buffer,
}

impl StreamAllocator {
    /// Gives `blas`, which works on this stream, a persistent workspace of 32 MiB.
    #[track_caller]
    pub fn cublas_workspace(&self, blas: &Arc<CudaBlas>) -> Result<Workspace> {
        Workspace::new(
            blas,
            self.allocator.persistent(|| self.allocator.allocate(BYTES, &self.stream))?,
        )
    }
}

impl Workspace {
    /// Gives `blas` the workspace `buffer`, which was allocated on its stream.
    pub fn new(blas: &Arc<CudaBlas>, buffer: Buffer) -> Result<Self> {
        // SAFETY: the handle is live, and the drop takes the workspace away before it frees it.
        let status = unsafe {
            sys::cublasSetWorkspace_v2(*blas.handle(), buffer.address() as _, buffer.len())
        };
        status.result().map_err(Error::other)?;
        Ok(Self { blas: blas.clone(), buffer })
    }

    /// The workspace's memory.
    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        let (handle, mut stream) = (*self.blas.handle(), null_mut());
        // SAFETY: the handle is live, and `stream` outlives the calls. Setting a stream, even the same one,
        // is how a handle returns to its default workspace.
        unsafe {
            if sys::cublasGetStream_v2(handle, &mut stream).result().is_ok() {
                _ = sys::cublasSetStream_v2(handle, stream);
            }
        }
    }
}
