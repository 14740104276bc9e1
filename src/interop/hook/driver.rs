//! The driver's own definitions of the calls that we take over. Their names would lead back to us.

use std::ffi::c_void;
use std::sync::OnceLock;

use cudarc::driver::sys::CUstream;

/// The results are integers, because a newer driver can give a code that cudarc's enum lacks.
pub(super) struct Driver {
    pub allocate: unsafe extern "C" fn(*mut u64, usize, CUstream) -> u32,
    pub free: unsafe extern "C" fn(u64, CUstream) -> u32,
    pub upload: unsafe extern "C" fn(u64, *const c_void, usize, CUstream) -> u32,
    pub destroy_stream: unsafe extern "C" fn(CUstream) -> u32,
    _loaded: libloading::Library,
}

impl Driver {
    pub(super) fn get() -> Option<&'static Self> {
        static DRIVER: OnceLock<Option<Driver>> = OnceLock::new();
        DRIVER.get_or_init(|| Self::load().ok()).as_ref()
    }

    fn load() -> Result<Self, libloading::Error> {
        // SAFETY: the driver's initialisers have no preconditions. Each type is the signature that cuda.h
        // gives that name, and the pointers are stored beside the library that they point into.
        unsafe {
            let library = libloading::Library::new("libcuda.so.1")?;
            Ok(Self {
                allocate: *library.get("cuMemAllocAsync")?,
                free: *library.get("cuMemFreeAsync")?,
                upload: *library.get("cuMemcpyHtoDAsync_v2")?,
                destroy_stream: *library.get("cuStreamDestroy_v2")?,
                _loaded: library,
            })
        }
    }
}
