//! The standard library, with threads, thread-locals and atomics that shuttle schedules.
//!
//! A crate that depends on this under the name `std` needs no change to its source. `Arc` and `OnceLock`
//! are the real ones, so no thread is interrupted inside them. This has little more than the library uses:
//! a use of anything else fails to compile, and so cannot escape the scheduler.

mod atomic;
mod explore;
mod local;

pub use ::std::*;
pub use explore::explore;
#[doc(hidden)]
pub use {local::LocalKey, shuttle};

pub mod prelude {
    pub mod rust_2024 {
        pub use ::std::prelude::rust_2024::*;

        pub use crate::thread_local;
    }
}

pub mod sync {
    pub use ::std::sync::{Arc, LazyLock, OnceLock, Weak};

    pub mod atomic {
        pub use crate::atomic::*;
    }
}

pub mod thread {
    pub use shuttle::thread::*;
}
