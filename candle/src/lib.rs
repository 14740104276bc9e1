//! CUDA graphs for candle as it is released.
//!
//! Linking this crate makes every CUDA tensor come from [graphpool]. A [`Tree`] then runs closures of candle code
//! from graphs where it can, and uncaptured where it cannot. That includes every device but a GPU.
//!
//! ```
//! use candle_core::{Device, Tensor};
//!
//! let device = Device::cuda_if_available(0)?;
//! let mut tree = graphpool_candle::Tree::new(&device)?;
//! let input = Tensor::new(&[1f32, 2.0], &device)?;
//! let outputs = tree.run("double", [&input], |inputs| Ok(vec![(&inputs[0] * 2.0)?]))?;
//! assert_eq!(outputs[0].lend()?.to_vec1::<f32>()?, [2.0, 4.0]);
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Run any closure | [`Tree`] |
//! | Serve batches that change size | [`Buckets`] |
//! | Capture and replay by hand | [`Graphs`] |
//! | Decode from graphs | [`KvCache`], [`Rotary`] and [`Sampler`], or all of [`llama`] |
//! | Train from graphs | [`AdamW`] or [`SGD`] |

mod bridge;
mod buckets;
mod closure;
#[cfg_attr(not(feature = "cuda"), path = "no_cuda.rs")]
mod cuda;
mod decode;
mod error;
mod gradients;
mod graphs;
mod journal;
pub mod llama;
mod loans;
mod optim;
mod output;
mod tree;

pub use bridge::install;
pub use buckets::Buckets;
pub use decode::{Angles, CacheShape, CacheStep, KvCache, Rotary, Sampler, Sampling};
pub use error::cause;
pub use graphpool;
pub use graphs::{Graph, Graphs};
pub use optim::{AdamW, SGD};
pub use output::{Output, Tensors};
pub use tree::{Input, Tree};

/// Runs the examples in the manual.
#[cfg(doctest)]
#[doc = include_str!("../../docs/candle.md")]
#[doc = include_str!("../../docs/candle-parts.md")]
struct Manual;
