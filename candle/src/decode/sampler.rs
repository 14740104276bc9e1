//! Choosing tokens on the device.
//!
//! A token is drawn by adding Gumbel noise to the logits and taking the greatest. That would need a random number
//! for each token of the vocabulary, so it is done twice over: once to choose a *group* of tokens by its total
//! probability, and once within that group. The host can then afford to draw the numbers, from each request's own
//! seed, and a result does not depend on what else is in the batch.

use candle_core::{D, DType, Device, Result, Tensor, bail};

/// How many tokens a group has.
const GROUP: usize = 512;

/// How many logits candle sorts at once with a thread for each.
const SORTED: usize = 1024;

/// How to choose the tokens of one sequence.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Sampling {
    temperature: f64,
    top_k: Option<usize>,
    seed: u64,
}

impl Sampling {
    /// The most that [`top_k`](Self::top_k) can be.
    pub const MAX_TOP_K: usize = SORTED / 4;

    /// Always the likeliest token.
    pub fn greedy() -> Self {
        Self::temperature(0.0)
    }

    /// A draw from the softmax of the logits divided by `temperature`, with a new seed. 0 is greedy.
    pub fn temperature(temperature: f64) -> Self {
        Self { temperature, top_k: None, seed: fastrand::u64(..) }
    }

    /// Draws only among the `k` likeliest tokens, and any that tie with the last of those.
    pub fn top_k(self, k: usize) -> Self {
        Self { top_k: Some(k), ..self }
    }

    /// Has the same logits at the same position always give the same token.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Fails if a setting is out of its range.
    pub fn check(&self) -> Result<()> {
        if !(0.0..f64::INFINITY).contains(&self.temperature) {
            bail!("the temperature is {}, but must be a number from 0 up", self.temperature);
        }
        match self.top_k {
            Some(k) if !(1..=Self::MAX_TOP_K).contains(&k) => {
                bail!("top-k is {k}, but must be from 1 to {}", Self::MAX_TOP_K)
            }
            _ => Ok(()),
        }
    }

    fn is_greedy(&self) -> bool {
        self.temperature == 0.0
    }
}

/// Chooses a token for each row of logits, each with its own [`Sampling`].
///
/// Call [`draws`](Self::draws) before each step, pass its result as an input, and give that to
/// [`sample`](Self::sample) inside the closure.
#[derive(Clone, Debug)]
pub struct Sampler {
    vocabulary: usize,
    device: Device,
}

impl Sampler {
    /// For logits with `vocabulary` values in each row.
    pub fn new(vocabulary: usize, device: &Device) -> Self {
        Self { vocabulary, device: device.clone() }
    }

    fn groups(&self) -> usize {
        self.vocabulary.div_ceil(GROUP)
    }

    /// The settings and random numbers for one step. Each of `rows` has the position of the token to be chosen.
    pub fn draws(&self, rows: &[(Sampling, usize)]) -> Result<Tensor> {
        rows.iter().try_for_each(|(sampling, _)| sampling.check())?;
        let drawing = || rows.iter().map(|row| row.0).filter(|sampling| !sampling.is_greedy());
        let noise = if drawing().next().is_some() { self.groups() + GROUP } else { 0 };
        let has_top_k = drawing().any(|sampling| sampling.top_k.is_some());

        // A row has 1 / temperature or 0 for greedy, then any noise, and then any k or 0 for all. Columns that no
        // row needs are left out, and so is the work for them.
        let mut values = Vec::new();
        for &(sampling, position) in rows {
            let scale = (sampling.temperature.recip() as f32).clamp(f32::MIN_POSITIVE, f32::MAX);
            values.push(if sampling.is_greedy() { 0.0 } else { scale });
            let mut random = fastrand::Rng::with_seed(
                fastrand::Rng::with_seed(sampling.seed).u64(..) ^ position as u64,
            );
            values.extend(
                (0..noise).map(|_| (random.u32(..1 << 23) as f32 + 0.5) / (1 << 23) as f32),
            );
            values.extend(
                has_top_k.then(|| sampling.top_k.map_or(0, |k| k.min(self.vocabulary)) as f32),
            );
        }
        Tensor::from_vec(values, (rows.len(), 1 + noise + usize::from(has_top_k)), &self.device)
    }

    /// The tokens, as `u32` in the shape (batch), for `logits` of the shape (batch, vocabulary). This can be captured.
    pub fn sample(&self, logits: &Tensor, draws: &Tensor) -> Result<Tensor> {
        let ((batch, columns), groups) = (draws.dims2()?, self.groups());
        let noise = groups + GROUP;
        if logits.dims() != [batch, self.vocabulary]
            || ![1, 1 + noise, 2 + noise].contains(&columns)
        {
            bail!(
                "logits of shape {:?} and draws of shape {:?} are not for a vocabulary of {}",
                logits.dims(),
                draws.dims(),
                self.vocabulary
            );
        }
        let logits = logits.detach().to_dtype(DType::F32)?.contiguous()?;
        let likeliest = logits.argmax_keepdim(1)?;
        if columns == 1 {
            return likeliest.squeeze(1);
        }

        let scale = draws.narrow(1, 0, 1)?;
        let mut scores =
            logits.broadcast_sub(&logits.gather(&likeliest, 1)?)?.broadcast_mul(&scale)?;
        if columns == 2 + noise {
            let least = kth_greatest(&logits, &draws.narrow(1, 1 + noise, 1)?)?;
            scores = logits
                .broadcast_ge(&least)?
                .where_cond(&scores, &impossible(&scores, self.vocabulary)?)?;
        }
        let scores = padded(&scores, GROUP)?.reshape((batch, groups, GROUP))?;
        let gumbel = draws.narrow(1, 1, noise)?.log()?.neg()?.log()?.neg()?;

        let totals = scores.exp()?.sum(2)?.log()?;
        let group = (totals + gumbel.narrow(1, 0, groups)?)?.argmax_keepdim(1)?;
        let members = group.unsqueeze(2)?.broadcast_as((batch, 1, GROUP))?.contiguous()?;
        let members = scores.gather(&members, 1)?.squeeze(1)?;
        let member = (members + gumbel.narrow(1, groups, GROUP)?)?.argmax_keepdim(1)?;
        let drawn = ((group * GROUP as f64)? + member)?;
        // Only logits that are not numbers can lead into the padding.
        let drawn = drawn.minimum((self.vocabulary - 1) as u32)?;
        scale.gt(0f32)?.where_cond(&drawn, &likeliest)?.squeeze(1)
    }
}

/// For each row of `logits`, the `k`th greatest, or minus infinity where that is 0.
fn kth_greatest(logits: &Tensor, k: &Tensor) -> Result<Tensor> {
    let (batch, mut candidates) = (logits.dim(0)?, logits.clone());
    // candle cannot sort a whole vocabulary. The greatest of all are among the greatest of each part.
    while candidates.dim(1)? > SORTED {
        let (parts, _) =
            padded(&candidates, SORTED)?.reshape(((), SORTED))?.sort_last_dim(false)?;
        candidates = parts.narrow(1, 0, Sampling::MAX_TOP_K)?.contiguous()?.reshape((batch, ()))?;
    }
    let (sorted, _) = candidates.sort_last_dim(false)?;
    let index = (k - 1.0)?.relu()?.to_dtype(DType::U32)?;
    k.gt(0f32)?.where_cond(&sorted.gather(&index, 1)?, &impossible(k, 1)?)
}

/// `logits` with impossible tokens added to each row, up to a multiple of `multiple`.
fn padded(logits: &Tensor, multiple: usize) -> Result<Tensor> {
    let len = logits.dim(D::Minus1)?;
    match len.next_multiple_of(multiple) - len {
        0 => Ok(logits.clone()),
        more => Tensor::cat(&[logits, &impossible(logits, more)?.contiguous()?], 1),
    }
}

/// `len` logits of minus infinity for each of `rows`.
fn impossible(rows: &Tensor, len: usize) -> Result<Tensor> {
    Tensor::full(f32::NEG_INFINITY, (rows.dim(0)?, len), rows.device())
}
