//! Finding the driver, and the calls whose signatures depend on its version.

use std::ffi::{c_char, c_void};
use std::sync::OnceLock;

use cudarc::driver::DriverError;
use cudarc::driver::sys::{
    self, CUfunction, CUgraph, CUgraphNode, CUresult, CUstream, CUstreamCaptureStatus,
};

use crate::device::blueprint::EdgeData;
use crate::device::{DeviceError, DeviceErrorKind, DeviceResult};

type CaptureInfo = unsafe extern "C" fn(
    CUstream,
    *mut CUstreamCaptureStatus,
    *mut u64,
    *mut CUgraph,
    *mut *const CUgraphNode,
    *mut usize,
) -> CUresult;
type CaptureInfoWithEdges = unsafe extern "C" fn(
    CUstream,
    *mut CUstreamCaptureStatus,
    *mut u64,
    *mut CUgraph,
    *mut *const CUgraphNode,
    *mut *const EdgeData,
    *mut usize,
) -> CUresult;
type NodeDependencies =
    unsafe extern "C" fn(CUgraphNode, *mut CUgraphNode, *mut EdgeData, *mut usize) -> CUresult;
type UpdateDependencies =
    unsafe extern "C" fn(CUstream, *mut CUgraphNode, *const EdgeData, usize, u32) -> CUresult;

/// A `CUDA_KERNEL_NODE_PARAMS_v2`.
#[repr(C)]
pub(super) struct KernelNode {
    pub function: CUfunction,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    pub parameters: *const *const u8,
    pub extra: *const *const c_void,
    /// A `CUkernel`, which counts only if there is no `function`.
    pub kernel: CUfunction,
    _context: *mut c_void,
}

/// Calls that cudarc declares for some toolkit versions only. The toolkit that cudarc was built
/// for says nothing about the driver, so we look them up by their versioned names.
pub(super) struct Library {
    pub capture_info: CaptureInfo,
    /// `cuMemcpyHtoDAsync`. Called by its name, it would lead to the hook.
    pub upload: unsafe extern "C" fn(u64, *const c_void, usize, CUstream) -> CUresult,
    /// Absent before CUDA 12.3.
    pub edges: Option<EdgeCalls>,
    pub kernel_node: unsafe extern "C" fn(CUgraphNode, *mut KernelNode) -> CUresult,
    /// For a `CUfunction`, and for a `CUkernel`. Absent before CUDA 12.4.
    pub signatures: Option<[SignatureCalls; 2]>,
    _loaded: libloading::Library,
}

pub(super) struct EdgeCalls {
    pub capture_info: CaptureInfoWithEdges,
    pub node_dependencies: NodeDependencies,
    pub update_dependencies: UpdateDependencies,
}

pub(super) struct SignatureCalls {
    pub name: unsafe extern "C" fn(*mut *const c_char, CUfunction) -> CUresult,
    /// Gives the offset and the size of the parameter with an index.
    pub parameter: unsafe extern "C" fn(CUfunction, usize, *mut usize, *mut usize) -> CUresult,
}

impl Library {
    /// Loads and initialises the driver. Call nothing in cudarc before this has succeeded: it
    /// panics when there is no driver.
    pub(super) fn get() -> DeviceResult<&'static Self> {
        static LIBRARY: OnceLock<DeviceResult<Library>> = OnceLock::new();
        LIBRARY.get_or_init(Self::load).as_ref().map_err(Clone::clone)
    }

    /// `cuGraphGetEdges`. A driver before CUDA 12.3 has no edge data, and leaves `data` as it is.
    ///
    /// # Safety
    /// `graph` must be live, and the arrays must all be null, or all hold `count` entries.
    pub(super) unsafe fn graph_edges(
        &self,
        graph: CUgraph,
        from: *mut CUgraphNode,
        to: *mut CUgraphNode,
        data: *mut EdgeData,
        count: &mut usize,
    ) -> DeviceResult<()> {
        type Plain = unsafe extern "C" fn(
            CUgraph,
            *mut CUgraphNode,
            *mut CUgraphNode,
            *mut usize,
        ) -> CUresult;
        type WithData = unsafe extern "C" fn(
            CUgraph,
            *mut CUgraphNode,
            *mut CUgraphNode,
            *mut EdgeData,
            *mut usize,
        ) -> CUresult;
        // SAFETY: each type is the signature that cuda.h gives that name, and the caller vouches for the rest.
        let code = unsafe {
            if let Ok(call) = self._loaded.get::<WithData>("cuGraphGetEdges_v2") {
                call(graph, from, to, data, count)
            } else if let Ok(call) = self._loaded.get::<Plain>("cuGraphGetEdges") {
                call(graph, from, to, count)
            } else {
                CUresult::CUDA_ERROR_NOT_SUPPORTED
            }
        };
        check("cuGraphGetEdges", code)
    }

    fn load() -> DeviceResult<Self> {
        let failed = |kind, detail| DeviceError::new("loading the CUDA driver", kind, detail);
        // SAFETY: the driver's initialisers have no preconditions.
        let library = unsafe { libloading::Library::new("libcuda.so.1") }
            .map_err(|_| failed(DeviceErrorKind::NoGpu, "libcuda.so.1 was not found"))?;
        // SAFETY: each type is the signature that cuda.h gives that name, and the pointers are
        // stored beside the library that they point into.
        let (required, edges, kernel_node, signatures) = unsafe {
            let signature = |name: &str, parameter: &str| {
                Some(SignatureCalls {
                    name: *library.get(name).ok()?,
                    parameter: *library.get(parameter).ok()?,
                })
            };
            let signatures = signature("cuFuncGetName", "cuFuncGetParamInfo")
                .zip(signature("cuKernelGetName", "cuKernelGetParamInfo"));
            let edges = || {
                Some(EdgeCalls {
                    capture_info: *library.get("cuStreamGetCaptureInfo_v3").ok()?,
                    node_dependencies: *library.get("cuGraphNodeGetDependencies_v2").ok()?,
                    update_dependencies: *library
                        .get("cuStreamUpdateCaptureDependencies_v2")
                        .ok()?,
                })
            };
            (
                library
                    .get("cuStreamGetCaptureInfo_v2")
                    .and_then(|info| Ok((*info, *library.get("cuMemcpyHtoDAsync_v2")?))),
                edges(),
                library
                    .get("cuGraphKernelNodeGetParams_v2")
                    .or_else(|_| library.get("cuGraphKernelNodeGetParams"))
                    .map(|call| *call),
                signatures.map(Into::into),
            )
        };
        let (capture_info, upload) = required
            .map_err(|_| failed(DeviceErrorKind::Unsupported, "it is older than CUDA 11.4"))?;
        // SAFETY: takes no pointers.
        check("cuInit", unsafe { sys::cuInit(0) })?;
        let kernel_node = kernel_node
            .map_err(|_| failed(DeviceErrorKind::Unsupported, "it is older than CUDA 11.4"))?;
        Ok(Self { capture_info, upload, edges, kernel_node, signatures, _loaded: library })
    }
}

/// Turns the result of the driver call `call` into ours.
#[inline]
pub(super) fn check(call: &'static str, code: CUresult) -> DeviceResult<()> {
    if code == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(describe(call, code)) }
}

#[cold]
fn describe(call: &'static str, code: CUresult) -> DeviceError {
    use CUresult::*;
    let kind = match code {
        CUDA_ERROR_NO_DEVICE | CUDA_ERROR_STUB_LIBRARY => DeviceErrorKind::NoGpu,
        CUDA_ERROR_OUT_OF_MEMORY => DeviceErrorKind::OutOfMemory,
        CUDA_ERROR_INVALID_VALUE | CUDA_ERROR_INVALID_DEVICE | CUDA_ERROR_NOT_FOUND => {
            DeviceErrorKind::InvalidValue
        }
        CUDA_ERROR_ILLEGAL_ADDRESS => DeviceErrorKind::IllegalAddress,
        CUDA_ERROR_STREAM_CAPTURE_INVALIDATED => DeviceErrorKind::CaptureInvalidated,
        CUDA_ERROR_STREAM_CAPTURE_UNJOINED => DeviceErrorKind::CaptureUnjoined,
        CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
        | CUDA_ERROR_STREAM_CAPTURE_MERGE
        | CUDA_ERROR_STREAM_CAPTURE_UNMATCHED
        | CUDA_ERROR_STREAM_CAPTURE_ISOLATION
        | CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
        | CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD
        | CUDA_ERROR_CAPTURED_EVENT
        | CUDA_ERROR_ILLEGAL_STATE => DeviceErrorKind::CaptureViolation,
        CUDA_ERROR_NOT_SUPPORTED | CUDA_ERROR_UNSUPPORTED_PTX_VERSION => {
            DeviceErrorKind::Unsupported
        }
        _ => DeviceErrorKind::Other,
    };
    let detail = match DriverError(code).error_string() {
        Ok(text) => format!("{} ({code:?})", text.to_string_lossy()),
        Err(_) => format!("{code:?}"),
    };
    DeviceError::new(call, kind, detail)
}
