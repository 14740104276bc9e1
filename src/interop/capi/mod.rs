//! The C ABI. `cuda/graphpool.h` is generated from this module, comments and all.
//!
//! A pointer that may be null is an `Option` of a reference or a box, so only strings and arrays need `unsafe`.

mod arguments;
mod blocks;
mod checkpoints;
mod devices;
mod foreign;
mod functions;
mod history;
pub(super) mod lookup;
mod pools;
mod scopes;
mod sleep;
mod snapshots;
mod stats;
mod status;
mod streams;
#[cfg(test)]
mod tests;
