//! A cuBLAS handle for captured code alone.
//!
//! Without a workspace, cuBLAS adds memory nodes of its own to a graph. A device's handle is shared by all its
//! threads, whose products would run in that workspace at the same time as a replay's. So it is left as it is.

use candle_core::cuda::cudarc::cublas::{result, sys};
use candle_core::{Error, Result};
use graphpool::Buffer;
use parking_lot::Mutex;

use crate::bridge::Bridge;
use crate::error::theirs;

/// What cuBLAS has by default on Hopper, so that it chooses the same kernels as it does uncaptured.
const WORKSPACE_BYTES: usize = 32 << 20;

/// The handles that have no user, each with its GPU's ordinal. Destroying one would wait for the whole device,
/// which breaks the captures of other threads.
static SPARE_HANDLES: Mutex<Vec<(usize, Handle)>> = Mutex::new(Vec::new());

#[derive(Clone, Copy)]
struct Handle(sys::cublasHandle_t);

// SAFETY: cuBLAS lets any thread use a handle.
unsafe impl Send for Handle {}
// SAFETY: as above. Only `Blas::new` changes its settings, and nobody else has it then.
unsafe impl Sync for Handle {}

/// Takes the place of one device's handle. The work that it is given must not overlap in time.
pub(crate) struct Blas {
    own: Handle,
    replaced: Handle,
    ordinal: usize,
    _workspace: Buffer,
}

impl Blas {
    pub(crate) fn new(bridge: &Bridge) -> Result<Self> {
        let device = bridge.device().as_cuda_device()?;
        let stream = device.cuda_stream();
        let workspace = bridge.allocate_persistent(WORKSPACE_BYTES).map_err(theirs)?;
        let (address, ordinal) = (workspace.address(), stream.context().ordinal());
        stream.context().bind_to_thread().map_err(Error::wrap)?;
        let spare = SPARE_HANDLES.lock().extract_if(.., |spare| spare.0 == ordinal).next();
        let own = match spare {
            Some((_, handle)) => handle,
            None => Handle(result::create_handle().map_err(Error::wrap)?),
        };
        let replaced = Handle(*device.cublas_handle().handle());
        let blas = Self { own, replaced, ordinal, _workspace: workspace };

        let mut mode = sys::cublasMath_t::CUBLAS_DEFAULT_MATH;
        // SAFETY: both handles are live. Ours is used only while the device and the workspace are.
        unsafe {
            result::set_stream(own.0, stream.cu_stream().cast())
                .and_then(|()| {
                    sys::cublasSetWorkspace_v2(own.0, address as _, WORKSPACE_BYTES).result()
                })
                .and_then(|()| sys::cublasGetMathMode(replaced.0, &mut mode).result())
                .and_then(|()| sys::cublasSetMathMode(own.0, mode).result())
                .map_err(Error::wrap)?;
        }
        Ok(blas)
    }

    /// The handle to use for a product that has been given `handle`.
    pub(super) fn in_place_of(&self, handle: sys::cublasHandle_t) -> sys::cublasHandle_t {
        if handle == self.replaced.0 { self.own.0 } else { handle }
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        SPARE_HANDLES.lock().push((self.ordinal, self.own));
    }
}
