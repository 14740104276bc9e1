//! Working with other libraries' types.
#![allow(unsafe_code)]

mod cudarc;
