//! CUDA graphs for candle as it is released.
//!
//! Linking this crate makes every CUDA tensor come from [graphpool]. [`Graphs`] then captures and replays
//! closures of candle code, and [`Tree`] does so on demand.
//!
//! ```no_run
//! use candle_core::{Device, Tensor};
//! use graphpool_candle::Graphs;
//!
//! let device = Device::new_cuda(0)?;
//! let graphs = Graphs::new(&device)?;
//! let input = Tensor::new(&[0f32, 0.0], &device)?;
//! let (graph, output) = graphs.capture("double", || input.affine(2.0, 0.0))?;
//!
//! input.slice_set(&Tensor::new(&[1f32, 2.0], &device)?, 0, 0)?;
//! graph.replay()?;
//! assert_eq!(output.lend()?.to_vec1::<f32>()?, [2.0, 4.0]);
//! # Ok::<(), candle_core::Error>(())
//! ```

mod bridge;
mod graphs;
mod output;
mod tree;

pub use bridge::{cause, install};
pub use graphpool;
pub use graphs::{Graph, Graphs};
pub use output::{Output, Tensors};
pub use tree::{Input, Tree};

/// Compiles the examples in the manual.
#[cfg(doctest)]
#[doc = include_str!("../../docs/candle.md")]
struct Manual;
