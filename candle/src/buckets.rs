//! Graphs for a server whose batches change size.

use std::fmt::{self, Debug};
use std::hash::Hash;

use candle_core::{Device, Result, Tensor, bail};
use graphpool::{TreeOptions, TreeStats};

use crate::{Input, Output, Tree};

/// A set of graphs with one for each key, bucket of batch sizes and shape of the other dimensions.
///
/// A batch is padded with rows of zeros up to the next bucket, so a few graphs serve every size. They share one
/// pool, and are recorded and verified as those of a [`Tree`] are.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
///
/// let device = Device::cuda_if_available(0)?;
/// let mut buckets = graphpool_candle::Buckets::new(&device, [1, 4, 16])?;
/// for batch in 1..=16 {
///     let rows = Tensor::ones((batch, 8), DType::F32, &device)?;
///     let sums = buckets.run("sum", [&rows], |inputs| Ok(vec![inputs[0].sum(1)?]))?;
///     assert_eq!(sums[0].to_vec1::<f32>()?, vec![8.0; batch]);
/// }
/// # Ok::<(), candle_core::Error>(())
/// ```
pub struct Buckets<K> {
    tree: Tree<K>,
    /// In ascending order.
    sizes: Vec<usize>,
    /// Padding gains nothing where there are no graphs.
    pads: bool,
}

impl<K: Hash + Eq + Debug> Buckets<K> {
    /// An empty set, for batches of up to the largest of `sizes`.
    pub fn new(device: &Device, sizes: impl IntoIterator<Item = usize>) -> Result<Self> {
        Self::with_options(device, sizes, TreeOptions::default())
    }

    /// Like [`new`](Self::new), with options for the graphs.
    pub fn with_options(
        device: &Device,
        sizes: impl IntoIterator<Item = usize>,
        options: TreeOptions,
    ) -> Result<Self> {
        let mut sizes: Vec<_> = sizes.into_iter().collect();
        sizes.sort_unstable();
        if sizes.first().is_none_or(|&smallest| smallest == 0) {
            bail!(
                "there must be at least one bucket, and each must have room for a row: {sizes:?}"
            );
        }
        // Buckets are there to be used again, so there is no need to wait for proof of that.
        let tree = Tree::with_options(device, options.default_credit(256))?;
        Ok(Self { tree, sizes, pads: device.is_cuda() })
    }

    /// Does the work of `body` on a batch, from a graph if it can. No later call changes the results.
    ///
    /// The first dimension of each input and each result is the batch. `body` may be given more rows, whose
    /// results are thrown away, so it must treat each row by itself. Otherwise this is like [`Tree::run`].
    #[track_caller]
    pub fn run<'a>(
        &mut self,
        key: K,
        inputs: impl IntoIterator<Item = &'a Tensor>,
        body: impl FnOnce(Vec<Tensor>) -> Result<Vec<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        let inputs: Vec<_> = inputs.into_iter().collect();
        let batch = batch_of(&inputs)?;
        let Some(&bucket) = self.sizes.iter().find(|&&size| size >= batch) else {
            bail!("a batch of {batch} does not fit any of the buckets {:?}", self.sizes);
        };
        let rows = if self.pads { bucket } else { batch };
        let pad = |input: &&Tensor| input.pad_with_zeros(0, 0, rows - batch);
        let padded = inputs.iter().map(pad).collect::<Result<Vec<_>>>()?;

        self.tree.step();
        let arguments =
            padded.iter().zip(&inputs).map(|(padded, input)| Input::in_place_of(padded, input));
        let outputs = self.tree.run(key, arguments, body)?;
        let unpad = |output: &Output| match output.shape().dims().first() {
            Some(&len) if len == rows => output.copy()?.narrow(0, 0, batch),
            _ => bail!(
                "each result must have a row for each of {rows} in the batch, but one is {output:?}"
            ),
        };
        let results = outputs.iter().map(unpad).collect();
        // The closure may have written to an input.
        for (input, padded) in inputs.iter().zip(&padded) {
            if rows > batch && input.is_contiguous() {
                input.slice_set(&padded.narrow(0, 0, batch)?, 0, 0)?;
            }
        }
        results
    }

    /// The tree that has the graphs, to freeze or clear it.
    pub fn tree_mut(&mut self) -> &mut Tree<K> {
        &mut self.tree
    }

    /// What the set holds, and what it has done.
    pub fn stats(&self) -> TreeStats {
        self.tree.stats()
    }
}

fn batch_of(inputs: &[&Tensor]) -> Result<usize> {
    let mut batches = inputs.iter().map(|input| input.dims().first());
    match batches.next().flatten() {
        Some(batch @ 1..) if batches.all(|other| other == Some(batch)) => Ok(*batch),
        _ => {
            let shapes: Vec<_> = inputs.iter().map(|input| input.dims()).collect();
            bail!(
                "the inputs must all start with the size of the batch, which cannot be 0: {shapes:?}"
            )
        }
    }
}

impl<K> Debug for Buckets<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "buckets {:?} in {:?}", self.sizes, self.tree)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn padding_shows_in_neither_the_results_nor_the_inputs() -> Result<()> {
        let mut buckets = Buckets { pads: true, ..Buckets::new(&Device::Cpu, [4, 2])? };
        let counts = Tensor::new(&[1f32, 2.0, 3.0], &Device::Cpu)?;
        let doubled = buckets.run((), [&counts], |inputs| {
            assert_eq!(inputs[0].to_vec1::<f32>()?, [1.0, 2.0, 3.0, 0.0]);
            inputs[0].slice_set(&(&inputs[0] + 1.0)?, 0, 0)?;
            Ok(vec![(&inputs[0] * 2.0)?])
        })?;
        assert_eq!(doubled[0].to_vec1::<f32>()?, [4.0, 6.0, 8.0]);
        assert_eq!(counts.to_vec1::<f32>()?, [2.0, 3.0, 4.0]);

        let mean = buckets.run((), [&counts], |inputs| Ok(vec![inputs[0].mean_all()?]));
        assert!(mean.unwrap_err().to_string().contains("a row for each"));
        let large = buckets.run((), [&counts.repeat(2)?], Ok);
        assert!(large.unwrap_err().to_string().contains("does not fit"));
        Ok(())
    }
}
