//! A graph tree whose inputs and results are tensors.

use std::collections::HashMap;
use std::fmt::{self, Debug};
use std::hash::Hash;
use std::sync::Arc;

use candle_core::{DType, Device, Result, Shape, Tensor, bail};
use graphpool::{Buffer, GraphTree, TreeOptions, TreeStats};

use crate::Output;
use crate::bridge::{Bridge, theirs};

type Signature = Vec<(Vec<usize>, DType)>;

/// Runs candle code that branches and changes shape from graphs in one pool, as a [`GraphTree`] does.
///
/// With each key and set of input shapes, the first call runs outside the pool, the second warms up, the
/// third records, and later ones replay. Whichever happens, the call's work runs exactly once.
pub struct Tree<K> {
    /// Its keys are the indices of `results`.
    tree: GraphTree<Numbered>,
    numbers: HashMap<(K, Signature), Numbered>,
    /// What each key's closure last returned.
    results: Vec<Vec<(Shape, DType)>>,
    workspace: Buffer,
    bridge: Arc<Bridge>,
}

/// A number for a key and its input shapes, which reports write as that key.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Numbered(usize, Arc<str>);

impl Debug for Numbered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.1)
    }
}

/// One input of [`Tree::run`], with the same meanings as [`graphpool::Input`].
///
/// A `&Tensor` is copied to where the graph reads it, and an `&Output` of this step is read in place.
#[derive(Clone, Copy, Debug)]
pub struct Input<'a> {
    source: Source<'a>,
    fixed: bool,
    written: bool,
}

#[derive(Clone, Copy, Debug)]
enum Source<'a> {
    Tensor(&'a Tensor),
    Output(&'a Output),
}

impl<'a> Input<'a> {
    /// The same tensor at every call, such as a cache. It is read in place.
    pub fn fixed(input: impl Into<Self>) -> Self {
        Self { fixed: true, ..input.into() }
    }

    /// Declares that the call writes to this input.
    #[must_use]
    pub fn written(self) -> Self {
        Self { written: true, ..self }
    }

    fn to_output(self, bridge: &Arc<Bridge>) -> Result<Output> {
        match self.source {
            Source::Output(output) => Ok(output.clone()),
            Source::Tensor(tensor) if (self.fixed || self.written) && !tensor.is_contiguous() => {
                bail!("a fixed or written input must be contiguous, or the call would use a copy")
            }
            Source::Tensor(tensor) => Output::of(tensor, bridge),
        }
    }

    fn on(self, buffer: &Buffer) -> graphpool::Input<'_> {
        let input = if self.fixed { graphpool::Input::fixed(buffer) } else { buffer.into() };
        if self.written { input.written() } else { input }
    }
}

impl<'a> From<&'a Tensor> for Input<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self { source: Source::Tensor(tensor), fixed: false, written: false }
    }
}

impl<'a> From<&'a Output> for Input<'a> {
    fn from(output: &'a Output) -> Self {
        Self { source: Source::Output(output), fixed: false, written: false }
    }
}

impl<K: Hash + Eq + Debug> Tree<K> {
    /// Fails unless the tensors of `device` come from graphpool.
    pub fn new(device: &Device) -> Result<Self> {
        Self::with_options(device, TreeOptions::default())
    }

    /// Like [`new`](Self::new), with options.
    pub fn with_options(device: &Device, options: TreeOptions) -> Result<Self> {
        let bridge = Bridge::new(device)?;
        let tree = GraphTree::with_options(&bridge.allocator, options.first_run_outside(true));
        Ok(Self {
            tree,
            numbers: HashMap::new(),
            results: Vec::new(),
            workspace: bridge.new_workspace()?,
            bridge,
        })
    }

    /// Does the work of `body`, from a graph if it can.
    ///
    /// Most replays do not call `body`, so it should get every tensor that differs between calls from its
    /// argument. The tree verifies that, as [`GraphTree::run`] does. Tensors that `body` captures, such as
    /// weights, count as fixed. The results stay intact until the next [`step`](Self::step). Gradients reach
    /// fixed inputs, but do not pass from one call to another.
    #[track_caller]
    pub fn run<'a>(
        &mut self,
        key: K,
        inputs: impl IntoIterator<Item: Into<Input<'a>>>,
        body: impl FnOnce(Vec<Tensor>) -> Result<Vec<Tensor>>,
    ) -> Result<Vec<Output>> {
        let Self { tree, numbers, results, workspace, bridge } = self;
        let roles: Vec<Input<'a>> = inputs.into_iter().map(Into::into).collect();
        let inputs: Vec<_> =
            roles.iter().map(|input| input.to_output(bridge)).collect::<Result<_>>()?;
        let signature =
            inputs.iter().map(|input| (input.shape.dims().to_vec(), input.dtype)).collect();
        let key = numbers.entry((key, signature)).or_insert_with_key(|(key, _)| {
            results.push(Vec::new());
            Numbered(results.len() - 1, format!("{key:?}").into())
        });
        let results = &mut results[key.0];

        let arguments = roles.iter().zip(&inputs).map(|(role, input)| role.on(&input.buffer));
        let buffers = tree.run(key.clone(), &bridge.stream, arguments, |buffers| {
            bridge.with_workspace(workspace, || {
                let argument =
                    |((buffer, input), role): ((Buffer, &Output), &Input<'_>)| match role.source {
                        // Only the tensor itself gets a gradient, if it is a variable.
                        Source::Tensor(tensor) if role.fixed => Ok(tensor.clone()),
                        _ => bridge.lend(&buffer, &input.shape, input.dtype),
                    };
                let tensors = body(
                    buffers
                        .into_iter()
                        .zip(&inputs)
                        .zip(&roles)
                        .map(argument)
                        .collect::<Result<_>>()?,
                )?;
                *results =
                    tensors.iter().map(|tensor| (tensor.shape().clone(), tensor.dtype())).collect();
                tensors.iter().map(|tensor| bridge.share(tensor)).collect()
            })
        });
        let output = |(buffer, (shape, dtype)): (Buffer, &(Shape, DType))| Output {
            buffer,
            shape: shape.clone(),
            dtype: *dtype,
            bridge: bridge.clone(),
        };
        Ok(buffers.map_err(theirs)?.into_iter().zip(&*results).map(output).collect())
    }

    /// Begins a new iteration, whose calls may overwrite any earlier result.
    pub fn step(&mut self) {
        self.tree.step();
    }

    /// Drops every graph, and forgets every key.
    pub fn clear(&mut self) {
        self.tree.clear();
        self.numbers.clear();
        self.results.clear();
    }

    /// As [`GraphTree::set_frozen`].
    pub fn set_frozen(&mut self, frozen: bool) {
        self.tree.set_frozen(frozen);
    }

    /// What the tree holds, and what it has done.
    pub fn stats(&self) -> TreeStats {
        self.tree.stats()
    }
}

impl<K> Debug for Tree<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.tree.fmt(f)
    }
}
