//! Working with other libraries.
#![allow(unsafe_code)]

mod cudarc;
#[cfg(feature = "hook")]
pub mod hook;
pub mod typed;
