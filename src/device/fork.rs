//! Noticing a `fork`, after which the child cannot use any device.
//!
//! That is the driver's rule too. The child has only the thread that forked, so whatever another thread had
//! locked stays locked, and may be half changed. See [`crate::sync::is_forked_child`] for what locks do then.

use std::sync::Once;

use super::{DeviceError, DeviceErrorKind, DeviceResult};
use crate::sync::{is_forked_child, note_forked_child};

/// Call this before a device is opened. A child that was forked earlier may open its own.
pub(super) fn watch() {
    extern "C" fn in_child() {
        note_forked_child();
    }

    static WATCHING: Once = Once::new();
    if !is_forked_child() {
        // SAFETY: the handler only stores to an atomic, which is allowed between `fork` and `exec`.
        WATCHING.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
    }
}

/// Fails in a process that was forked after a device had been opened.
#[inline]
pub(crate) fn refuse_child(call: &'static str) -> DeviceResult<()> {
    if is_forked_child() { Err(error(call)) } else { Ok(()) }
}

#[cold]
pub(super) fn error(call: &'static str) -> DeviceError {
    let detail = "this process was forked from one that had opened a device";
    DeviceError::new(call, DeviceErrorKind::Forked, detail)
}
