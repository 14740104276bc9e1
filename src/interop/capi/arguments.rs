//! Checking what C passes in.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;

use super::status::Failure;
use crate::Allocator;

#[inline]
pub(super) fn required<T>(name: &str, pointer: Option<T>) -> Result<T, Failure> {
    pointer.ok_or_else(|| Failure::argument(format!("`{name}` is null")))
}

/// A place for a result, set to `nothing` in case the call fails.
#[inline]
pub(super) fn output<T>(out: Option<&mut MaybeUninit<T>>, nothing: T) -> Result<&mut T, Failure> {
    Ok(required("out", out)?.write(nothing))
}

pub(super) fn allocator(device: i32) -> Result<Allocator, Failure> {
    let negative = |_| Failure::argument(format!("`device` is {device}, but devices count from 0"));
    Ok(Allocator::for_device(device.try_into().map_err(negative)?)?)
}

/// # Safety
/// `text` must be null, or end in a zero and outlive `'a`.
pub(super) unsafe fn string<'a>(text: *const c_char) -> Option<&'a CStr> {
    // SAFETY: it is not null, and the caller answers for the rest.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) })
}

/// # Safety
/// `first` must be null, or point to `count` values that outlive `'a`.
pub(super) unsafe fn addresses<'a>(
    name: &str,
    first: *const u64,
    count: usize,
) -> Result<&'a [u64], Failure> {
    if count == 0 {
        return Ok(&[]);
    }
    if count > isize::MAX as usize / size_of::<u64>() {
        return Err(Failure::argument(format!("`count` is {count}, which no array can hold")));
    }
    let first = required(name, Some(first).filter(|first| !first.is_null()))?;
    // SAFETY: it is not null, and the caller answers for the rest.
    Ok(unsafe { std::slice::from_raw_parts(first, count) })
}
