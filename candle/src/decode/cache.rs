//! A cache of keys and values that one graph can use at every position.

use std::collections::HashSet;
use std::fmt;

use candle_core::{DType, Device, Result, Tensor, bail};

use super::CacheStep;
use super::growing::GrowingTensor;
use super::pages::{PAGE, Pages, span_for};
use crate::bridge::Bridge;

/// candle's kernels count a tensor's values in 32 bits.
pub(super) const MAX_VALUES: usize = u32::MAX as usize;

/// The dimensions of a [`KvCache`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheShape {
    /// How many layers have keys and values.
    pub layers: usize,
    /// How many heads of keys each layer has.
    pub heads: usize,
    /// How many values each head has.
    pub head_size: usize,
    /// The most sequences at once.
    pub rows: usize,
    /// The most tokens in one sequence.
    pub max_len: usize,
}

/// The keys and values of several sequences, each in a *row* with a position of its own.
///
/// It takes memory as the rows grow, in pages of 64 tokens that pass from row to row. On a GPU those lie in
/// growable buffers, so graphs stay valid. Call [`advance`](Self::advance) before each step, pass its result as an
/// input, and give that to [`step`](Self::step) inside the closure.
pub struct KvCache {
    shape: CacheShape,
    pages: Pages,
    max_pages: usize,
    /// For each layer, values of the shape (slots, 2, heads, head size), where a slot has one token's key and value.
    layers: Vec<GrowingTensor>,
    /// 0, 1, 2 and so on, for as many positions as a step can read.
    counting: Tensor,
    /// Where the heads lie within a page, in the shape (2, 1, heads, 1, page).
    offsets: Tensor,
}

impl KvCache {
    /// An empty cache.
    pub fn new(shape: CacheShape, dtype: DType, device: &Device) -> Result<Self> {
        let CacheShape { layers, heads, head_size, rows, max_len } = shape;
        let page_values = heads.saturating_mul(head_size).saturating_mul(2 * PAGE);
        if [layers, page_values, rows, max_len].contains(&0) {
            bail!("no dimension of a cache can be 0: {shape:?}");
        }
        let pages_per_row = max_len.div_ceil(PAGE);
        if pages_per_row >= MAX_VALUES / page_values || layers.max(rows) > 1 << 16 {
            bail!("the cache is too large for candle's kernels: {shape:?}");
        }
        let max_pages = (1 + rows * pages_per_row).min(MAX_VALUES / page_values);
        let bridge = Bridge::new(device)?;
        let layer = |_| {
            GrowingTensor::new(
                [page_values, max_pages * page_values],
                dtype,
                device,
                bridge.as_ref(),
            )
        };
        let offsets = Tensor::arange(0, (PAGE * 2 * heads) as u32, device)?;
        Ok(Self {
            shape,
            pages: Pages::new(rows),
            max_pages,
            layers: (0..layers).map(layer).collect::<Result<_>>()?,
            counting: Tensor::arange(0, (span_for(max_len) * PAGE) as u32, device)?,
            offsets: offsets.reshape((PAGE, 2 * heads))?.t()?.reshape((2, 1, heads, 1, PAGE))?,
        })
    }

    /// Its dimensions.
    pub fn shape(&self) -> CacheShape {
        self.shape
    }

    /// How many tokens `row` has, which is the position of its next.
    pub fn position(&self, row: usize) -> Result<usize> {
        self.pages.len_of(row)
    }

    /// How many tokens it has taken memory for. That follows the most that all rows have had at once.
    pub fn capacity(&self) -> usize {
        (self.pages.count() - 1) * PAGE
    }

    /// Makes room for a step that adds some tokens to some rows, given as `(row, tokens)`. The step's input has
    /// `width` tokens for each of those rows, of which any beyond that number are padding.
    ///
    /// Returns the step's *places*, with a row for each of `additions`. After an error nothing has changed.
    pub fn advance(&mut self, additions: &[(usize, usize)], width: usize) -> Result<Tensor> {
        let sizes = [width, span_for(self.longest_after(additions, width)?)];
        let pages = self.pages.count_after(additions);
        if pages > self.max_pages {
            bail!(
                "the cache is full: candle's kernels can reach only {} tokens",
                (self.max_pages - 1) * PAGE
            );
        }
        let values = pages * PAGE * 2 * self.shape.heads * self.shape.head_size;
        self.layers.iter_mut().try_for_each(|layer| layer.grow_to(values))?;

        let mut places = Vec::new();
        for &(row, tokens) in additions {
            self.pages.extend(row, tokens, sizes, &mut places);
        }
        Tensor::from_vec(places, (additions.len(), ()), self.counting.device())
            .or_else(|error| self.retreat(additions).and(Err(error)))
    }

    /// Checks `additions`, and gives the greatest length that they lead to.
    fn longest_after(&self, additions: &[(usize, usize)], width: usize) -> Result<usize> {
        let max_len = self.shape.max_len;
        if additions.is_empty() || width > self.counting.elem_count() {
            bail!(
                "a step must have a row, and no more tokens than a row can, but has {additions:?} with a width of {width}"
            );
        }
        let (mut seen, mut longest) = (HashSet::new(), 0);
        for &(row, tokens) in additions {
            if !(1..=width).contains(&tokens) || !seen.insert(row) {
                bail!(
                    "a step adds from 1 to {width} tokens to each row once, but has {additions:?}"
                );
            }
            let len = self.position(row)? + tokens;
            if len > max_len {
                bail!("row {row} would have {len} tokens, but the cache's `max_len` is {max_len}");
            }
            longest = longest.max(len);
        }
        Ok(longest)
    }

    /// Takes back an [`advance`](Self::advance) whose step has failed.
    pub fn retreat(&mut self, additions: &[(usize, usize)]) -> Result<()> {
        additions.iter().try_for_each(|&(row, tokens)| {
            self.truncate(row, self.position(row)?.saturating_sub(tokens))
        })
    }

    /// Forgets all but the first `len` tokens of `row`. With 0, the row is ready for another sequence.
    pub fn truncate(&mut self, row: usize, len: usize) -> Result<()> {
        self.position(row).map(|_| self.pages.truncate(row, len))
    }

    /// The cache as one step uses it, for `places` and the `width` that they were made with. This can be captured.
    /// Rows of zeros may follow the others, as they do in [`Buckets`](crate::Buckets).
    pub fn step(&self, places: &Tensor, width: usize) -> Result<CacheStep<'_>> {
        CacheStep::new(self.shape, &self.layers, places, width, &self.counting, &self.offsets)
    }
}

impl fmt::Debug for KvCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KvCache")
            .field("shape", &self.shape)
            .field("capacity", &self.capacity())
            .finish()
    }
}
