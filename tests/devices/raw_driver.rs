//! Launching kernels through the driver itself, for what graphpool's own API cannot express.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use cudarc::driver::{CudaContext, result, sys};
use graphpool::Stream;

/// Kernels that do nothing with their one parameter.
const PTX: &CStr = c".version 7.0
.target sm_70
.address_size 64
.visible .entry word(.param .u64 value) { ret; }
.visible .entry bytes(.param .align 1 .b8 value[24]) { ret; }
";

/// A `CUlaunchAttribute`: its id, and then its value.
pub type Attribute = [u64; 9];

/// The kernel `word` or `bytes`. This also makes the context current.
pub fn idle_kernel(name: &CStr) -> sys::CUfunction {
    CudaContext::new(0).unwrap().bind_to_thread().unwrap();
    // SAFETY: the text is PTX, and the module is never unloaded.
    unsafe {
        let module = result::module::load_data(PTX.as_ptr().cast()).unwrap();
        result::module::get_function(module, name.into()).unwrap()
    }
}

/// Launches one thread of an [`idle_kernel`], whose parameter is the start of `value`.
pub fn launch(stream: &Stream, kernel: sys::CUfunction, value: &[u8], attributes: &[Attribute]) {
    let mut padded = [0u8; 24];
    padded[..value.len()].copy_from_slice(value);
    let mut parameters = [padded.as_mut_ptr().cast::<c_void>()];
    let config = sys::CUlaunchConfig {
        gridDimX: 1,
        gridDimY: 1,
        gridDimZ: 1,
        blockDimX: 1,
        blockDimY: 1,
        blockDimZ: 1,
        sharedMemBytes: 0,
        hStream: stream.cu_stream().unwrap(),
        attrs: attributes.as_ptr().cast_mut().cast(),
        numAttrs: attributes.len() as u32,
    };
    // SAFETY: the parameter is as long as either kernel's, and the driver only reads the attributes.
    unsafe { sys::cuLaunchKernelEx(&config, kernel, parameters.as_mut_ptr(), null_mut()) }
        .result()
        .unwrap();
}
