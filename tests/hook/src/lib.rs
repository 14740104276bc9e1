//! Allocates through cudarc. The mock driver prints the calls that reach it among these lines.

use cudarc::driver::{CudaContext, result};
use graphpool::{Allocator, hook};

#[unsafe(no_mangle)]
pub extern "C" fn run() {
    if let Err(error) = hook::self_test(0) {
        return println!("error: {error}");
    }
    let alloc = Allocator::for_device(0).unwrap();
    let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
    let slice = stream.clone_htod(&[0u8; 1000]).unwrap();
    println!("live: {}", alloc.stats().requested_bytes);
    drop(slice);
    // SAFETY: the mock driver takes any address.
    unsafe { result::free_async(0x1000, stream.cu_stream()) }.unwrap();
    drop(stream);
    println!("dropped");
    alloc.trim().unwrap();
}

/// Allocates with no self-test first, and prints why that failed.
#[unsafe(no_mangle)]
pub extern "C" fn run_untested() {
    let stream = CudaContext::new(0).unwrap().per_thread_stream();
    match stream.alloc_zeros::<u8>(1000) {
        Ok(_) => println!("allocated"),
        Err(_) => println!("error: {}", hook::take_error().unwrap()),
    }
}
