//! A memory barrier that one thread puts into all the others, with Linux's `membarrier`.
//!
//! The model checker's threads see each other's writes at once, so they need none.

use std::sync::LazyLock;
use std::time::Duration;

/// Whether the kernel offers the barrier. The first call can take some milliseconds.
pub(crate) fn is_available() -> bool {
    static IS_REGISTERED: LazyLock<bool> =
        LazyLock::new(|| membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED));
    *IS_REGISTERED
}

/// When this returns, every other thread has passed a full barrier since the call began. The barrier must
/// have been [available](is_available).
pub(super) fn on_every_thread() {
    if !membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED) {
        // A sandbox has been closed since. No processor keeps a write to itself for this long.
        std::thread::sleep(Duration::from_millis(100));
    }
}

#[allow(unsafe_code)]
fn membarrier(command: libc::c_int) -> bool {
    // SAFETY: the call takes no pointers.
    cfg!(graphpool_shuttle) || unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) } == 0
}
