//! What the tests and the benchmarks share. Each uses only part of it.
#![allow(dead_code)]

pub mod steps;
pub mod stock;
pub mod training;
pub mod weights;

use candle_core::{DType, Device, Result, Tensor};

pub fn values(tensor: &Tensor) -> Result<Vec<f32>> {
    tensor.flatten_all()?.to_dtype(DType::F32)?.to_vec1()
}

/// One sequence, in the shape (1, tokens).
pub fn row(tokens: &[u32], device: &Device) -> Result<Tensor> {
    Tensor::new(tokens, device)?.unsqueeze(0)
}

/// The same `count` tokens for each `seed`.
pub fn tokens(seed: u64, count: usize, vocabulary: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| random.u32(..vocabulary as u32)).collect()
}

/// The greatest difference, as a share of the greatest value that is `expected`. It is infinite for a NaN.
pub fn difference(actual: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(actual.len(), expected.len());
    let greatest =
        |most: f32, one: f32| if one.is_nan() { f32::INFINITY } else { most.max(one.abs()) };
    let differences = actual.iter().zip(expected).map(|(actual, expected)| actual - expected);
    differences.fold(0.0, greatest) / expected.iter().copied().fold(f32::MIN_POSITIVE, greatest)
}

#[track_caller]
pub fn assert_close(actual: &[f32], expected: &[f32], tolerance: f32) {
    let difference = difference(actual, expected);
    assert!(difference <= tolerance, "they differ by {difference}, and {tolerance} is allowed");
}

/// Fails unless `result` is an error whose text has `words`.
#[track_caller]
pub fn assert_refused<T>(result: Result<T>, words: &str) {
    let text = result.err().unwrap_or_else(|| panic!("no error says {words:?}")).to_string();
    assert!(text.contains(words), "{words:?} is not in: {text}");
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
