//! The parts of a decoder that a graph can replay.
//!
//! Each has two halves. The host's half runs before each step, and puts all that changes into a small tensor with a
//! row for each sequence. The device's half runs inside the closure, and reads only that tensor. Whatever decides
//! the size of its work is in that tensor's shape, so a tree picks the right graph with no help from the key.

mod cache;
mod growing;
mod pages;
mod rotary;
mod sampler;
mod step;

pub use cache::{CacheShape, KvCache};
pub use rotary::{Angles, Rotary};
pub use sampler::{Sampler, Sampling};
pub use step::CacheStep;
