//! A graph tree whose inputs and results are tensors.

mod gpu;
mod input;
mod keys;

use std::fmt::{self, Debug};
use std::hash::Hash;

use candle_core::{Device, Result, Tensor};
use graphpool::report::Work;
use graphpool::{TreeOptions, TreeStats};

use gpu::GpuTree;
pub use input::Input;

use crate::Output;
use crate::bridge::Bridge;

/// How many graphs a tree records before any has repaid its cost. Stock code often has shapes that hardly recur,
/// or tensors that do not last, and should then be no slower than it is without a tree.
const CREDIT: usize = 8;

/// Runs candle code that branches and changes shape from graphs in one pool, as a
/// [`GraphTree`](graphpool::GraphTree) does.
///
/// With each key and set of input shapes, the first call runs outside the pool, the second warms up, the
/// third records, and later ones replay. A closure that turns out not to be replayable runs uncaptured, and so
/// does every closure on a device that is not a GPU. Whichever happens, the call's work runs exactly once.
///
/// ```
/// use candle_core::{Device, Tensor};
///
/// let device = Device::cuda_if_available(0)?;
/// let mut tree = graphpool_candle::Tree::new(&device)?;
/// for value in [1f32, 2.0, 3.0, 4.0] {
///     tree.step();
///     let input = Tensor::new(&[value], &device)?;
///     let outputs = tree.run("square", [&input], |inputs| Ok(vec![inputs[0].sqr()?]))?;
///     assert_eq!(outputs[0].lend()?.to_vec1::<f32>()?, [value * value]);
/// }
/// # Ok::<(), candle_core::Error>(())
/// ```
pub struct Tree<K>(Kind<K>);

enum Kind<K> {
    Gpu(Box<GpuTree<K>>),
    Uncaptured { calls: u64, last_work: Work },
}

impl<K: Hash + Eq + Debug> Tree<K> {
    /// Fails if `device` is a GPU whose tensors do not come from graphpool.
    pub fn new(device: &Device) -> Result<Self> {
        Self::with_options(device, TreeOptions::default())
    }

    /// Like [`new`](Self::new), with options. Here the default [`credit`](TreeOptions::credit) is 8.
    pub fn with_options(device: &Device, options: TreeOptions) -> Result<Self> {
        Ok(Self(match Bridge::new(device)? {
            Some(bridge) => {
                Kind::Gpu(Box::new(GpuTree::new(bridge, options.default_credit(CREDIT))?))
            }
            None => Kind::Uncaptured { calls: 0, last_work: Work::NotRun },
        }))
    }

    /// Does the work of `body`, from a graph if it can.
    ///
    /// Most replays do not call `body`, so it should get every tensor that differs between calls from its
    /// argument. The tree verifies that, as [`GraphTree::run`](graphpool::GraphTree::run) does. Variables, and
    /// tensors that `body` captures, are used in place. The results stay intact until the next [`step`](Self::step).
    ///
    /// Gradients cannot pass into or out of a graph, so a backward pass that would need them to is an error.
    #[track_caller]
    pub fn run<'a>(
        &mut self,
        key: K,
        inputs: impl IntoIterator<Item: Into<Input<'a>>>,
        body: impl FnOnce(Vec<Tensor>) -> Result<Vec<Tensor>>,
    ) -> Result<Vec<Output>> {
        let inputs: Vec<Input<'a>> = inputs.into_iter().map(Into::into).collect();
        match &mut self.0 {
            Kind::Gpu(tree) => tree.run(key, &inputs, body),
            Kind::Uncaptured { calls, last_work } => {
                *last_work = Work::NotRun;
                let arguments = inputs.into_iter().map(Input::to_tensor).collect::<Result<_>>()?;
                *last_work = Work::Partial;
                let results = body(arguments)?;
                *last_work = Work::Done;
                *calls += 1;
                Ok(results.into_iter().map(Output::from_tensor).collect())
            }
        }
    }

    /// How much of the latest call's work has been queued. After an error, ask this before running it again.
    pub fn last_work(&self) -> Work {
        match &self.0 {
            Kind::Gpu(tree) => tree.last_work(),
            Kind::Uncaptured { last_work, .. } => *last_work,
        }
    }

    /// Begins a new iteration, whose calls may overwrite any earlier result.
    pub fn step(&mut self) {
        if let Kind::Gpu(tree) = &mut self.0 {
            tree.graphs_mut().step();
        }
    }

    /// Drops every graph, and forgets every key.
    pub fn clear(&mut self) {
        if let Kind::Gpu(tree) = &mut self.0 {
            tree.clear();
        }
    }

    /// As [`GraphTree::set_frozen`](graphpool::GraphTree::set_frozen). It does nothing where there are no graphs.
    pub fn set_frozen(&mut self, frozen: bool) {
        if let Kind::Gpu(tree) = &mut self.0 {
            tree.graphs_mut().set_frozen(frozen);
        }
    }

    /// What the tree holds, and what it has done. The calls of a closure that cannot be captured, or on a device
    /// that has no graphs, are [`uncaptured_on_request`](TreeStats::uncaptured_on_request).
    pub fn stats(&self) -> TreeStats {
        match &self.0 {
            Kind::Gpu(tree) => tree.graphs().stats(),
            Kind::Uncaptured { calls, .. } => {
                let mut stats = TreeStats::default();
                stats.uncaptured_on_request = *calls;
                stats
            }
        }
    }
}

impl<K> Debug for Tree<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Kind::Gpu(tree) => tree.graphs().fmt(f),
            Kind::Uncaptured { .. } => f.write_str("tree: no graphs on this device"),
        }
    }
}
