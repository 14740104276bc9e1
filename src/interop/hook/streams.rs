//! From the handles that hooked calls are given to our streams and allocators.

use std::collections::BTreeMap;
use std::sync::Arc;

use cudarc::driver::sys::CUstream;

use crate::device::{context_of_stream, current_context, ordinal_of_context};
use crate::sync::{RwLock, rank};
use crate::{Allocator, Device, Result, Stream};

pub(super) struct Binding {
    pub allocator: Allocator,
    pub stream: Stream,
}

/// By handle, and for a default stream by context too.
static BINDINGS: RwLock<rank::HookedStreams, BTreeMap<(u64, u64), Arc<Binding>>> =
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
    let mut default_context = None;
    if is_default(stream) {
        default_context = device.and_then(Device::cuda_context).or_else(current_context);
    }
    let key = (stream as u64, default_context.unwrap_or(0));
    if let Some(binding) = BINDINGS.read().get(&key) {
        return Ok(Some(binding.clone()));
    }

    let context = if is_default(stream) {
        default_context
    } else {
        // SAFETY: the caller vouches for the handle.
        unsafe { context_of_stream(stream as u64) }
    };
    // SAFETY: the context is a device's, the thread's or a live stream's.
    let ordinal = context.and_then(|context| unsafe { ordinal_of_context(context) });
    let Some(ordinal) = ordinal else { return Ok(None) };
    let allocator = Allocator::for_device(ordinal)?;
    if allocator.device().cuda_context() != context {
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
