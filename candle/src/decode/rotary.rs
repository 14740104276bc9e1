//! Rotary embeddings for positions that are in a tensor.

use candle_core::{DType, Device, Result, Tensor, bail};
use candle_nn::rotary_emb::rope_thd;

/// The cosines and sines of every position.
#[derive(Clone, Debug)]
pub struct Rotary {
    /// Each of the shape (positions, head size / 2).
    tables: [Tensor; 2],
}

/// The cosines and sines of one step's tokens.
#[derive(Clone, Debug)]
pub struct Angles {
    cos: Tensor,
    sin: Tensor,
}

impl Rotary {
    /// The usual radians a position for each pair of a head's values, which fall from 1 to nearly 1 / `theta`.
    pub fn frequencies(head_size: usize, theta: f32) -> Vec<f32> {
        (0..head_size / 2)
            .map(|pair| theta.powf((2 * pair) as f32 / head_size as f32).recip())
            .collect()
    }

    /// Tables for the positions below `max_len`. They are worked out in `f32`, and kept in `dtype`.
    pub fn new(frequencies: &[f32], max_len: usize, dtype: DType, device: &Device) -> Result<Self> {
        // Beyond this, an `f32` cannot tell one position from the next.
        if !(1..=1 << 24).contains(&max_len) {
            bail!("a rotary table cannot have {max_len} positions");
        }
        let positions = Tensor::arange(0, max_len as u32, device)?.to_dtype(DType::F32)?;
        let angles = positions.unsqueeze(1)?.broadcast_mul(&Tensor::new(frequencies, device)?)?;
        Ok(Self { tables: [angles.cos()?.to_dtype(dtype)?, angles.sin()?.to_dtype(dtype)?] })
    }

    /// How many positions it has.
    pub fn max_len(&self) -> usize {
        self.tables[0].dims()[0]
    }

    /// Looks up `positions` of the shape (batch, width), which must all be below [`max_len`](Self::max_len).
    pub fn at(&self, positions: &Tensor) -> Result<Angles> {
        let (batch, width) = positions.dims2()?;
        let look_up = |table: &Tensor| {
            table.index_select(&positions.flatten_all()?, 0)?.reshape((batch, width, ()))
        };
        Ok(Angles { cos: look_up(&self.tables[0])?, sin: look_up(&self.tables[1])? })
    }
}

impl Angles {
    /// Rotates queries or keys of the shape (batch, width, heads, head size). A value in the first half of a head
    /// is paired with its like in the second, as in Hugging Face's checkpoints.
    pub fn rotate(&self, heads: &Tensor) -> Result<Tensor> {
        rope_thd(&heads.contiguous()?, &self.cos, &self.sin)
    }
}
