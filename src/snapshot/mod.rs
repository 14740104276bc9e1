//! The files that describe memory: traces of allocations.

pub mod trace;
