//! Ending with a message when the host runs out of memory, where Rust would abort or the kernel would kill.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};

/// About what the system's allocator adds to each block.
const OVERHEAD: isize = 16;

/// The system's allocator, within the bytes that are left.
struct Budget(AtomicIsize);

#[global_allocator]
static BUDGET: Budget = Budget(AtomicIsize::new(isize::MAX / 2));

/// From now on, allows only the memory that the host and this process's control group have left.
pub fn keep_to_what_is_available() {
    let Ok(mut host) = sysinfo::System::new() else { return };
    host.refresh_memory();
    if host.total_memory() == 0 {
        return;
    }
    let in_group = host.cgroup_limits().map(|group| group.total_memory.saturating_sub(group.rss));
    let available = in_group.unwrap_or(u64::MAX).min(host.available_memory()) + host.free_swap();
    BUDGET.0.store(available as isize, Relaxed);
}

impl Budget {
    fn spend(&self, bytes: isize, allocate: impl FnOnce() -> *mut u8) -> *mut u8 {
        let is_allowed = self.0.fetch_sub(bytes, Relaxed) >= bytes;
        let block = if is_allowed { allocate() } else { std::ptr::null_mut() };
        if block.is_null() {
            let message = b"error: the host has too little memory for this input\nhelp: use a machine with more, or record fewer events\n";
            _ = rustix::io::write(std::io::stderr(), message);
            // SAFETY: this runs nothing more in the process, so nothing can allocate again.
            unsafe { libc::_exit(2) }
        }
        block
    }
}

// SAFETY: each call goes on to the system's allocator unchanged, or never returns.
unsafe impl GlobalAlloc for Budget {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are the same.
        self.spend((layout.size() as isize).saturating_add(OVERHEAD), || unsafe {
            System.alloc(layout)
        })
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: likewise.
        self.spend(size as isize - layout.size() as isize, || unsafe {
            System.realloc(block, layout, size)
        })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        self.0.fetch_add(layout.size() as isize + OVERHEAD, Relaxed);
        // SAFETY: likewise.
        unsafe { System.dealloc(block, layout) }
    }
}
