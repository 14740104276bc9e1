//! Working with other libraries.
#![allow(unsafe_code)]

#[cfg(feature = "capi")]
mod capi;
mod cudarc;
#[cfg(feature = "hook")]
pub mod hook;
#[cfg(feature = "capi")]
pub mod libtorch;
pub mod typed;
