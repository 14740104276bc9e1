//! The device's half of a [`KvCache`](super::KvCache).

use std::fmt;

use candle_core::{Result, Tensor, bail};

use super::CacheShape;
use super::cache::MAX_VALUES;
use super::growing::GrowingTensor;
use super::pages::PAGE;

/// For this index, `index_select` reads nothing and gives zeros.
const NOWHERE: u32 = u32::MAX;

/// One step's view of a [`KvCache`](crate::KvCache): `batch` rows of `width` new tokens, which can each see a `span`
/// of positions. The span is a power of two that covers the longest row.
pub struct CacheStep<'a> {
    shape: CacheShape,
    layers: &'a [GrowingTensor],
    positions: Tensor,
    /// The positions of the span.
    span: Tensor,
    /// Where each value of the new keys goes, and of the new values, if a layer has a row for each key and value.
    writes: [Tensor; 2],
    /// Where the span's keys and then its values are, if a layer has a row for each head of those.
    reads: Tensor,
}

impl<'a> CacheStep<'a> {
    pub(super) fn new(
        shape: CacheShape,
        layers: &'a [GrowingTensor],
        places: &Tensor,
        width: usize,
        counting: &Tensor,
        offsets: &Tensor,
    ) -> Result<Self> {
        let CacheShape { heads, head_size, .. } = shape;
        let (batch, columns) = places.dims2()?;
        let pages = columns.saturating_sub(width.saturating_mul(2));
        if width == 0 || !pages.is_power_of_two() {
            bail!(
                "places of shape {:?} were not made by `advance` with a width of {width}",
                places.dims()
            );
        }
        let span = counting.narrow(0, 0, pages * PAGE)?;
        if batch.saturating_mul(pages * PAGE * 2 * heads * head_size) > MAX_VALUES {
            bail!(
                "{batch} rows of {} tokens are too many for candle's kernels in one step",
                pages * PAGE
            );
        }
        let positions = places.narrow(1, 0, width)?.contiguous()?;

        let slots = places.narrow(1, width, width)?.reshape((batch * width, 1))?;
        let slots = slots.broadcast_as((batch * width, heads * head_size))?;
        let writes = [slots.affine(2.0, 0.0)?, slots.affine(2.0, 1.0)?];

        let starts = places.narrow(1, 2 * width, pages)?.affine((PAGE * 2 * heads) as f64, 0.0)?;
        let reads = starts.reshape((1, batch, 1, pages, 1))?.broadcast_add(offsets)?;
        // What lies beyond a row's end may be NaN, which a weight of 0 would not hide.
        let last = positions.narrow(1, width - 1, 1)?;
        let is_written =
            span.unsqueeze(0)?.broadcast_le(&last)?.reshape((1, batch, 1, pages, PAGE))?;
        let nowhere = Tensor::full(NOWHERE, reads.shape(), places.device())?;
        let reads =
            is_written.broadcast_as(reads.shape())?.where_cond(&reads, &nowhere)?.flatten_all()?;
        Ok(Self { shape, layers, positions, span, writes, reads })
    }

    /// Each new token's position, in the shape (batch, width), for [`Rotary::at`](crate::Rotary::at).
    pub fn positions(&self) -> &Tensor {
        &self.positions
    }

    /// What to add to attention's scores, as `f32` in the shape (batch, 1, width, span). It is 0 for a token's own
    /// position and those before, and minus infinity for the rest.
    pub fn mask(&self) -> Result<Tensor> {
        let (batch, width) = self.positions.dims2()?;
        let is_seen = self.span.broadcast_le(&self.positions.reshape((batch, 1, width, 1))?)?;
        let full = |value: f32| Tensor::full(value, is_seen.shape(), is_seen.device());
        is_seen.where_cond(&full(0.0)?, &full(f32::NEG_INFINITY)?)
    }

    /// Stores one layer's new `keys` and `values`, each of the shape (batch, width, heads, head size). Returns all
    /// of that layer's for these rows, each of the shape (batch, heads, span, head size), with zeros beyond the end.
    pub fn append(&self, layer: usize, keys: &Tensor, values: &Tensor) -> Result<(Tensor, Tensor)> {
        let CacheShape { heads, head_size, .. } = self.shape;
        let (batch, width) = self.positions.dims2()?;
        let Some(stored) = self.layers.get(layer).map(GrowingTensor::tensor) else {
            bail!("there is no layer {layer} in a cache of {}", self.layers.len());
        };
        let by_token = stored.reshape(((), heads * head_size))?;
        for (new, indices) in [keys, values].into_iter().zip(&self.writes) {
            let expected = [batch, width, heads, head_size];
            if new.dims() != expected {
                bail!("new keys and values must have the shape {expected:?}, not {:?}", new.dims());
            }
            by_token.scatter_set(indices, &new.reshape(indices.shape())?, 0)?;
        }
        let both = stored.reshape(((), head_size))?.index_select(&self.reads, 0)?;
        let both = both.reshape((2, batch, heads, (), head_size))?;
        Ok((both.get(0)?, both.get(1)?))
    }

    /// From `hidden` of the shape (batch, width, size), each row's last token that is not padding: (batch, size).
    pub fn last_tokens(&self, hidden: &Tensor) -> Result<Tensor> {
        let (batch, width, size) = hidden.dims3()?;
        if width == 1 {
            return hidden.squeeze(1);
        }
        let last = (self.positions.narrow(1, width - 1, 1)? - self.positions.narrow(1, 0, 1)?)?;
        let indices = last.unsqueeze(2)?.broadcast_as((batch, 1, size))?.contiguous()?;
        hidden.contiguous()?.gather(&indices, 1)?.squeeze(1)
    }
}

impl fmt::Debug for CacheStep<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CacheStep({:?} tokens, span {})", self.positions.dims(), self.span.elem_count())
    }
}
