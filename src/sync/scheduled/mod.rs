//! Atomics and thread-locals that shuttle schedules.
//!
//! `Arc` and `OnceLock` stay the real ones, so no thread is interrupted inside them.
#![allow(dead_code, reason = "these mirror the standard library, of which each build uses a part")]

pub(crate) mod atomic;
mod local;

pub use local::forget_thread_locals;
pub(crate) use local::{LocalKey, per_thread};
