//! The tests that need a device. With the feature `cuda` that is a GPU, at each level of checks, and otherwise
//! the CPU. They run in order on one thread, because they share the device's allocator.

mod checkpoints;
#[path = "../common/mod.rs"]
mod common;
mod decoding;
#[cfg(feature = "cuda")]
mod gpu;
#[path = "../../examples/llama/hub.rs"]
mod hub;
mod serving;
mod training;

use candle_core::{Device, Result};
use graphpool::Checks;
use libtest_mimic::{Arguments, Failed, Trial};

type Test = (&'static str, fn(&Device) -> Result<()>);

/// Names each test after its module and its function.
#[macro_export]
macro_rules! tests {
    ($($name:ident),* $(,)?) => {
        pub const TESTS: &[$crate::Test] = &[$((concat!(module_path!(), "::", stringify!($name)), $name)),*];
    };
}

fn main() {
    let mut tests = [checkpoints::TESTS, decoding::TESTS, serving::TESTS, training::TESTS].concat();
    #[cfg(feature = "cuda")]
    tests.extend(gpu::ALL.concat());
    tests.sort_by_key(|(name, _)| is_quantized(name));
    let levels = &[Checks::Audit, Checks::Full][..if cfg!(feature = "cuda") { 2 } else { 1 }];
    let trials = tests.into_iter().flat_map(|test| {
        let name = test.0.trim_start_matches("devices::");
        levels.iter().map(move |&checks| {
            Trial::test(format!("{name}::{checks:?}"), move || run(test, checks))
        })
    });
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    libtest_mimic::run(&arguments, trials.collect()).exit();
}

/// candle never frees the workspaces of its quantized products, so those tests come last.
fn is_quantized(name: &str) -> bool {
    name.contains("::quantized::")
}

fn run((name, test): Test, checks: Checks) -> std::result::Result<(), Failed> {
    let device = Device::cuda_if_available(0)?;
    let allocator = graphpool_candle::install(&device)?;
    allocator.set_checks(checks);
    let before = allocator.stats().allocated_bytes;
    test(&device)?;
    allocator.verify()?;
    allocator.trim()?;
    let stats = allocator.stats();
    let has_left_nothing =
        if before == 0 { stats.reserved_bytes == 0 } else { stats.allocated_bytes <= before };
    assert!(has_left_nothing || is_quantized(name), "{}", allocator.retained()?);
    Ok(())
}
