//! From the handles that hooked calls are given to our streams and allocators.

use std::collections::BTreeMap;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUstream};

use crate::sync::{RwLock, rank};
use crate::{Allocator, Device, Result, Stream};

pub(super) struct Binding {
    pub allocator: Allocator,
    pub stream: Stream,
}

/// By handle, and for a default stream by context too.
static BINDINGS: RwLock<rank::Leaf, BTreeMap<(u64, u64), Arc<Binding>>> =
    RwLock::new(BTreeMap::new());

/// The default streams' handles are 0, 1 and 2.
fn is_default(stream: CUstream) -> bool {
    stream as u64 <= 2
}

/// `None` if the stream is not of a primary context. A default stream means that of `device` if one is
/// given, and else of the current context.
///
/// # Safety
/// `stream` must be live, and must be destroyed only through [`release`].
pub(super) unsafe fn bind(
    stream: CUstream,
    device: Option<&Device>,
) -> Result<Option<Arc<Binding>>> {
    let mut context = device.and_then(Device::cuda_context).unwrap_or(0) as sys::CUcontext;
    if is_default(stream) && context.is_null() {
        // SAFETY: `context` outlives the call, and stays null if that fails.
        _ = unsafe { sys::cuCtxGetCurrent(&mut context) };
    }
    let key = (stream as u64, if is_default(stream) { context as u64 } else { 0 });
    if let Some(binding) = BINDINGS.read().get(&key) {
        return Ok(Some(binding.clone()));
    }

    // SAFETY: the handle is live, and `context` outlives the call.
    if !is_default(stream) && unsafe { sys::cuStreamGetCtx(stream, &mut context) }.result().is_err()
    {
        return Ok(None);
    }
    let Some(ordinal) = ordinal_of(context) else { return Ok(None) };
    let allocator = Allocator::for_device(ordinal)?;
    if allocator.device().cuda_context() != Some(context as u64) {
        return Ok(None);
    }
    let mut bindings = BINDINGS.write();
    let binding = bindings.entry(key).or_insert_with(|| {
        // SAFETY: the stream is this device's, and `release` leaves its destruction to us.
        let stream = unsafe { allocator.device().take_stream(stream as u64) };
        Arc::new(Binding { allocator, stream })
    });
    Ok(Some(binding.clone()))
}

/// If the stream has been bound, has it destroyed once no memory waits for it, and says so.
pub(super) fn release(stream: CUstream) -> bool {
    let binding = BINDINGS.write().remove(&(stream as u64, 0));
    binding.is_some()
}

fn ordinal_of(context: sys::CUcontext) -> Option<usize> {
    let mut device = 0;
    // SAFETY: the driver rejects a null context, the results outlive the calls, and the push is undone.
    unsafe {
        sys::cuCtxPushCurrent_v2(context).result().ok()?;
        let found = sys::cuCtxGetDevice(&mut device).result();
        _ = sys::cuCtxPopCurrent_v2(&mut null_mut());
        found.ok().and_then(|()| device.try_into().ok())
    }
}
