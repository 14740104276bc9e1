//! A stack unwinder that needs no compiler flag.
//!
//! A general unwinder spends its time finding and interpreting each frame's DWARF. Nearly all of
//! that boils down to a [`Rule`](rule::Rule) of two offsets, which depends only on the return
//! address. So it is worked out once and cached, and a frame then costs a few loads. A stack with
//! any other kind of frame, and any stack on another architecture, goes to [`backtrace::trace`].
//!
//! Nothing here has a destructor, so it works while a thread starts or exits.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod cache;
pub(super) mod objects;
#[cfg(target_arch = "x86_64")]
mod rule;
#[cfg(all(test, target_arch = "x86_64"))]
mod tests;
#[cfg(target_arch = "x86_64")]
mod walk;

/// Frames beyond this depth are left out.
const MAX_DEPTH: usize = 64;

/// The size of the cache of rules, which the whole process shares.
pub(super) const CACHE_BYTES: usize = 128 << 10;

/// Return addresses, innermost first. They never spill to the heap.
pub(crate) type Addresses = smallvec::SmallVec<[usize; MAX_DEPTH]>;

/// Puts the caller's stack into the empty `addresses`.
#[inline]
pub(crate) fn unwind(addresses: &mut Addresses) {
    crate::sync::assert_no_lane_is_locked("taking a stack");
    #[cfg(target_arch = "x86_64")]
    if walk::walk(addresses).is_some() {
        return;
    }
    unwind_slowly(addresses);
}

#[cold]
fn unwind_slowly(addresses: &mut Addresses) {
    addresses.clear();
    backtrace::trace(|frame| {
        addresses.extend(Some(frame.ip() as usize).filter(|&address| address != 0));
        addresses.len() < MAX_DEPTH
    });
}
