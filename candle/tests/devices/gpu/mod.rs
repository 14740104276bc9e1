//! The tests that need graphs, and so a GPU.

mod captures;
mod memory;
mod quantized;
mod stock;
mod threads;
mod trees;

use candle_core::{Device, Result};
use graphpool::CaptureOptions;
use graphpool_candle::Graphs;

pub const ALL: [&[crate::Test]; 6] =
    [captures::TESTS, memory::TESTS, quantized::TESTS, stock::TESTS, threads::TESTS, trees::TESTS];

fn transient(device: &Device) -> Result<Graphs> {
    Graphs::with_options(device, CaptureOptions::default().transient(true))
}
