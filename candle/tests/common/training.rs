//! A small transformer that learns to count, with a rate that changes at each step.

use candle_core::{D, Device, Result, Tensor, Var};
use candle_nn::ops::{rms_norm_slow, softmax};

use super::weights::random;

const VOCABULARY: usize = 64;
const HEADS: usize = 4;

pub struct Transformer {
    embedding: Var,
    /// Two norms, attention's four matrices and the MLP's two.
    layers: Vec<[Var; 8]>,
    head: Var,
    mask: Tensor,
    width: usize,
    len: usize,
}

/// A warm-up to `peak`, and then a cosine.
pub fn rate(peak: f64, step: usize, steps: usize) -> f64 {
    let done = (step + 1) as f64 / steps as f64;
    peak * (10.0 * done).min(0.55 + 0.45 * (std::f64::consts::PI * done).cos())
}

impl Transformer {
    /// For sequences of `len` tokens.
    pub fn new(layers: usize, width: usize, len: usize, device: &Device) -> Result<Self> {
        let variable =
            |name: String, dims: &[usize]| Var::from_tensor(&random(&name, dims, device)?);
        let layer = |layer| {
            let (norm, square) = (&[width][..], &[width, width][..]);
            let all = [
                norm,
                norm,
                square,
                square,
                square,
                square,
                &[4 * width, width],
                &[width, 4 * width],
            ];
            let all = all
                .iter()
                .enumerate()
                .map(|(index, dims)| variable(format!("{layer}.{index}"), dims));
            Ok(all.collect::<Result<Vec<_>>>()?.try_into().unwrap())
        };
        let is_seen = Tensor::tril2(len, candle_core::DType::F32, device)?;
        Ok(Self {
            embedding: variable("embedding".into(), &[VOCABULARY, width])?,
            layers: (0..layers).map(layer).collect::<Result<_>>()?,
            head: variable("head".into(), &[VOCABULARY, width])?,
            mask: is_seen.affine(1e4, -1e4)?,
            width,
            len,
        })
    }

    pub fn variables(&self) -> Vec<Var> {
        self.layers.iter().flatten().chain([&self.embedding, &self.head]).cloned().collect()
    }

    /// Sequences that each count in steps of their own, with a token more than the model reads.
    pub fn batch(&self, step: usize, rows: usize) -> Result<Tensor> {
        let mut random = fastrand::Rng::with_seed(step as u64);
        let sequence = |_| {
            let (start, stride) = (random.usize(..VOCABULARY), random.usize(1..8));
            (0..=self.len).map(move |index| ((start + stride * index) % VOCABULARY) as u32)
        };
        Tensor::from_vec(
            (0..rows).flat_map(sequence).collect(),
            (rows, self.len + 1),
            self.mask.device(),
        )
    }

    pub fn loss(&self, batch: &Tensor) -> Result<Tensor> {
        let (rows, head_size) = (batch.dim(0)?, self.width / HEADS);
        let tokens = |start| batch.narrow(1, start, self.len)?.flatten_all();
        let linear = |input: &Tensor, weight: &Var| input.matmul(&weight.t()?);
        let mut hidden = self.embedding.index_select(&tokens(0)?, 0)?;
        for [first_norm, second_norm, query, key, value, output, up, down] in &self.layers {
            let normed = rms_norm_slow(&hidden, first_norm, 1e-5)?;
            let heads = |weight| {
                linear(&normed, weight)?
                    .reshape((rows, self.len, HEADS, head_size))?
                    .transpose(1, 2)?
                    .contiguous()
            };
            let scores = (heads(query)?.matmul(&heads(key)?.t()?)? / (head_size as f64).sqrt())?;
            let mixed =
                softmax(&scores.broadcast_add(&self.mask)?, D::Minus1)?.matmul(&heads(value)?)?;
            hidden =
                (hidden + linear(&mixed.transpose(1, 2)?.reshape(((), self.width))?, output)?)?;
            let normed = rms_norm_slow(&hidden, second_norm, 1e-5)?;
            hidden = (hidden + linear(&linear(&normed, up)?.silu()?, down)?)?;
        }
        candle_nn::loss::cross_entropy(&linear(&hidden, &self.head)?, &tokens(1)?)
    }
}
