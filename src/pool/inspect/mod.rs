//! Looking at an allocator, and explaining what is found. Nothing here changes where a block goes.

pub(super) mod history;
mod observers;
pub(super) mod retained;
pub(super) mod snapshot;

pub(super) use observers::Observers;
pub use observers::{FailedRequest, Observer};
pub(crate) use retained::Census;
