//! Data that graphpool keeps for the caller. It is on the heap, so that the sanitizer sees any use after its
//! destructor, and any second call of that.

use std::ffi::c_void;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

static OUTSTANDING: AtomicUsize = AtomicUsize::new(0);

pub fn outstanding() -> usize {
    OUTSTANDING.load(Relaxed)
}

pub fn new(byte: u8) -> *mut c_void {
    OUTSTANDING.fetch_add(1, Relaxed);
    Box::into_raw(Box::new(byte)).cast()
}

/// # Safety
/// `data` must come from [`new`], and be destroyed only once.
pub unsafe extern "C" fn destroy(data: *mut c_void) {
    // SAFETY: the caller's duty.
    drop(unsafe { Box::from_raw(data.cast::<u8>()) });
    OUTSTANDING.fetch_sub(1, Relaxed);
    // The header promises that no lock is held. If one were, this would hang.
    crate::devices::stats();
}

/// Accepts by each bit of `data` in turn.
///
/// # Safety
/// `data` must come from [`new`], and not have been destroyed.
pub unsafe extern "C" fn accepts(data: *mut c_void, _stream: *mut c_void) -> bool {
    // SAFETY: the caller's duty.
    let refusals = unsafe { &mut *data.cast::<u8>() };
    *refusals = refusals.rotate_left(1);
    *refusals & 1 == 0
}

pub extern "C" fn gather(is_free: bool) -> *mut c_void {
    new(is_free.into())
}

/// # Safety
/// `context` must be null, or come from [`gather`] and not have been destroyed.
pub unsafe fn is_of_a_free(context: *mut c_void) -> bool {
    // SAFETY: the caller's duty.
    unsafe { context.cast::<u8>().as_ref() }.is_some_and(|&is_free| is_free != 0)
}
