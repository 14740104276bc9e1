//! A global allocator that counts what each thread takes of the host's memory.
#![allow(unsafe_code, dead_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local! {
    pub static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
    /// What the thread has allocated, less what it has freed.
    pub static BYTES: Cell<isize> = const { Cell::new(0) };
    pub static PEAK_BYTES: Cell<isize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: this only counts, and leaves the work to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        BYTES.set(BYTES.get() + layout.size() as isize);
        PEAK_BYTES.set(PEAK_BYTES.get().max(BYTES.get()));
        // SAFETY: the caller's duties are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        BYTES.set(BYTES.get() - layout.size() as isize);
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static GLOBAL: Counting = Counting;

/// Starts a measurement, and gives what says the most bytes that have been added since.
pub fn peak_from_now() -> impl Fn() -> usize {
    let start = BYTES.get();
    PEAK_BYTES.set(start);
    move || (PEAK_BYTES.get() - start) as usize
}

/// Calls `body` below `depth` frames, whose return addresses spell the low bits of `number`.
#[inline(never)]
pub fn on_stack(number: u64, depth: u32, body: &mut dyn FnMut()) {
    use std::hint::black_box;
    // The two calls must stay calls, and stay apart.
    if depth <= 1 {
        body();
        black_box(());
    } else if number.is_multiple_of(2) {
        on_stack(number / 2, depth - 1, body);
        black_box(0u8);
    } else {
        on_stack(black_box(number / 2), depth - 1, body);
        black_box(1u64);
    }
}
