//! What the hooked calls do. `cuda/hook.c` gives them the driver's names, and their callers keep to the
//! driver's contracts.

use std::ffi::c_void;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};

use cudarc::driver::sys::{CUresult, CUstream};

use super::driver::Driver;
use super::{LAST_ERROR, new_blocks, streams};
use crate::device::Residence;
use crate::{Error, Result, raw};

/// Runs `ours`, which says whether it has dealt with the call, and if not, `theirs`.
fn hooked(ours: impl FnOnce() -> Result<bool>, theirs: impl FnOnce(&Driver) -> u32) -> u32 {
    let result =
        catch_unwind(AssertUnwindSafe(|| if super::is_enabled() { ours() } else { Ok(false) }));
    match result {
        Ok(Ok(true)) => CUresult::CUDA_SUCCESS as u32,
        Ok(Ok(false)) => {
            Driver::get().map_or(CUresult::CUDA_ERROR_SHARED_OBJECT_INIT_FAILED as u32, theirs)
        }
        Ok(Err(error)) => fail(error),
        Err(_) => CUresult::CUDA_ERROR_UNKNOWN as u32,
    }
}

#[cold]
fn fail(error: Error) -> u32 {
    let code = match error {
        Error::OutOfMemory(_) | Error::AbsurdSize { .. } => CUresult::CUDA_ERROR_OUT_OF_MEMORY,
        Error::CaptureInvalidated => CUresult::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
        Error::Corruption(_) => CUresult::CUDA_ERROR_ASSERT,
        Error::Device(_) => CUresult::CUDA_ERROR_UNKNOWN,
        _ => CUresult::CUDA_ERROR_INVALID_VALUE,
    };
    // The first two codes say it all, and engines expect them. The others would leave the user guessing.
    if !matches!(
        code,
        CUresult::CUDA_ERROR_OUT_OF_MEMORY | CUresult::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
    ) {
        _ = writeln!(std::io::stderr(), "graphpool: {error}");
    }
    _ = LAST_ERROR.try_with(|last| last.set(Some(error)));
    code as u32
}

#[unsafe(no_mangle)]
unsafe extern "C" fn graphpool_hook_allocate(
    result: *mut u64,
    bytes: usize,
    stream: CUstream,
) -> u32 {
    // A program need not call `self_test`, so a bad switch is reported here too. The other hooked
    // calls go on to the driver, because none of the program's memory can then be graphpool's.
    if let Err(bad) = super::switch() {
        return fail(bad.into());
    }
    let ours = || {
        // SAFETY: the caller's stream is live, and its destruction is hooked.
        let Some(bound) = (unsafe { streams::bind(stream, None) })? else { return Ok(false) };
        // With no pool behind a capture, only the driver's memory nodes are safe in it.
        if result.is_null() || bound.allocator.is_pooled(&bound.stream)? == Some(false) {
            return Ok(false);
        }
        let address = raw::allocate(&bound.allocator, bytes, &bound.stream)?;
        new_blocks::note_allocation(address, bytes);
        // SAFETY: the caller has given a place for the result.
        unsafe { result.write(address) };
        Ok(true)
    };
    // SAFETY: the caller's own call.
    hooked(ours, |driver| unsafe { (driver.allocate)(result, bytes, stream) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn graphpool_hook_free(address: u64, stream: CUstream) -> u32 {
    let ours = || {
        // The thread that drops a tensor may have no context, so the address has to find the device.
        let Some(device) = raw::device_at(address) else { return Ok(address == 0) };
        // SAFETY: as in `graphpool_hook_allocate`.
        match unsafe { streams::bind(stream, Some(&device)) }? {
            Some(bound) if *bound.stream.device() == device => {
                new_blocks::note_free(address);
                raw::free_on(address, &bound.stream).map(|()| true)
            }
            _ => Err(Error::ForeignDevice),
        }
    };
    // SAFETY: the caller's own call.
    hooked(ours, |driver| unsafe { (driver.free)(address, stream) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn graphpool_hook_upload(
    to: u64,
    from: *const c_void,
    bytes: usize,
    stream: CUstream,
) -> u32 {
    let ours = || {
        // SAFETY: as in `graphpool_hook_allocate`.
        let Some(bound) = (unsafe { streams::bind(stream, None) })? else { return Ok(false) };
        let (allocator, stream) = (&bound.allocator, &bound.stream);
        // Pinned memory is how a graph is fed, so each replay goes on reading that.
        if from.is_null()
            || allocator.is_pooled(stream)? != Some(true)
            || stream.device().residence(from as u64)? != Residence::Unknown
        {
            return Ok(false);
        }
        // SAFETY: the caller has given `bytes` to read.
        allocator
            .capture_upload(stream, to, unsafe { std::slice::from_raw_parts(from.cast(), bytes) })
    };
    // SAFETY: the caller's own call.
    hooked(ours, |driver| unsafe { (driver.upload)(to, from, bytes, stream) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn graphpool_hook_destroy_stream(stream: CUstream) -> u32 {
    // SAFETY: the caller's own call.
    hooked(|| Ok(streams::release(stream)), |driver| unsafe { (driver.destroy_stream)(stream) })
}
