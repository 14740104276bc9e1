//! Finding the functions by name, for a plug-in that must use its host's copy of graphpool.

use std::ffi::{c_char, c_void};

use super::arguments::string;
use super::functions;

/// Gives the function of this header that is called `name`, or null. A library that is given this needs
/// no link to graphpool, and so works with the copy in any program, even one that exports nothing.
///
/// # Safety
/// `name` must be null or a string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn graphpool_lookup(name: *const c_char) -> *const c_void {
    // SAFETY: the caller's duty.
    let name = unsafe { string(name) }.unwrap_or_default().to_bytes();
    functions::find(name)
}
