//! What becomes of locks in the child of a `fork`.

use std::sync::atomic::{AtomicBool, Ordering};

static IS_FORKED_CHILD: AtomicBool = AtomicBool::new(false);

/// Whether this process was forked from one that had opened a device.
///
/// A thread that no longer exists may hold any lock there, over a value that is half changed. So no lock is
/// taken again: each gives a new, empty value instead. Drops then have nothing to do, and every call that
/// needs a device fails.
#[inline(always)]
pub(crate) fn is_forked_child() -> bool {
    IS_FORKED_CHILD.load(Ordering::Relaxed)
}

/// Call this in the child, while it has one thread.
pub(crate) fn note_forked_child() {
    IS_FORKED_CHILD.store(true, Ordering::Relaxed);
}
