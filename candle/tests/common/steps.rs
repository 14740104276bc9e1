//! A decode step whose inputs stay in place, as a graph that is captured by hand needs.

use candle_core::{Result, Tensor};
use graphpool_candle::KvCache;
use graphpool_candle::llama::Model;

/// Greedy decoding of a few sequences, which stay under 128 tokens.
pub struct Steps {
    model: Model,
    cache: KvCache,
    pub tokens: Tensor,
    places: Tensor,
}

impl Steps {
    pub fn new(model: &Model, batch: usize) -> Result<Self> {
        let mut cache = model.new_cache(batch)?;
        let places = cache.advance(&one_each(batch), 1)?;
        let tokens = Tensor::arange(0, batch as u32, model.device())?.unsqueeze(1)?;
        Ok(Self { model: model.clone(), cache, tokens, places })
    }

    /// Makes ready for the first step again.
    pub fn restart(&mut self) -> Result<()> {
        let batch = self.tokens.dim(0)?;
        (0..batch).try_for_each(|row| self.cache.truncate(row, 0))?;
        self.tokens.slice_set(
            &Tensor::arange(0, batch as u32, self.model.device())?.unsqueeze(1)?,
            0,
            0,
        )?;
        self.advance()
    }

    /// Makes ready for the next step.
    pub fn advance(&mut self) -> Result<()> {
        self.places.slice_set(&self.cache.advance(&one_each(self.tokens.dim(0)?), 1)?, 0, 0)
    }

    /// Replaces the tokens by the next, and returns their logits. This can be captured.
    pub fn step(&self) -> Result<Tensor> {
        let logits = self.model.forward(&self.tokens, &self.places, &self.cache)?;
        self.tokens.slice_set(&logits.argmax_keepdim(1)?, 0, 0).map(|()| logits)
    }
}

fn one_each(batch: usize) -> Vec<(usize, usize)> {
    (0..batch).map(|row| (row, 1)).collect()
}
