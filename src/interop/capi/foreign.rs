//! The caller's own data, which graphpool keeps and hands back.

use std::ffi::c_void;

/// Ends the caller's data. It is called once, on any thread, with no lock held. It may be null.
pub type Destructor = Option<unsafe extern "C" fn(data: *mut c_void)>;

pub(super) struct Foreign {
    data: *mut c_void,
    destroy: Destructor,
}

// SAFETY: `new` demands it.
unsafe impl Send for Foreign {}
// SAFETY: likewise.
unsafe impl Sync for Foreign {}

impl Foreign {
    /// # Safety
    /// Any thread must be able to use `data`, and to call `destroy` with it once.
    pub(super) unsafe fn new(data: *mut c_void, destroy: Destructor) -> Self {
        Self { data, destroy }
    }

    pub(super) fn data(&self) -> *mut c_void {
        self.data
    }
}

impl Drop for Foreign {
    fn drop(&mut self) {
        if let Some(destroy) = self.destroy {
            // SAFETY: `new` demands it.
            unsafe { destroy(self.data) }
        }
    }
}
