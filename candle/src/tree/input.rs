//! The inputs of a tree's call.

use std::borrow::Cow;
use std::sync::Arc;

use candle_core::{Result, Tensor, Var, bail};
use graphpool::Buffer;

use crate::Output;
use crate::bridge::Bridge;
use crate::output::OnGpu;

/// One input of [`Tree::run`](crate::Tree::run), with the same meanings as [`graphpool::Input`].
///
/// A `&Tensor` is copied to where the graph reads it, and back afterwards. A variable, and an `&Output` of this
/// step, are used in place.
#[derive(Clone, Copy, Debug)]
pub struct Input<'a> {
    source: Source<'a>,
    fixed: bool,
    written: bool,
    /// The call works on a copy that cannot go back to the user's tensor, since that is not contiguous.
    loses_writes: bool,
}

#[derive(Clone, Copy, Debug)]
enum Source<'a> {
    Tensor(&'a Tensor),
    Output(&'a Output),
}

impl<'a> Input<'a> {
    /// The same tensor at every call, such as a cache. It is used in place.
    pub fn fixed(input: impl Into<Self>) -> Self {
        Self { fixed: true, ..input.into() }
    }

    /// Declares that the call writes to this input, and must never be given a copy of it.
    #[must_use]
    pub fn written(self) -> Self {
        Self { written: true, ..self }
    }

    /// For `copy`, which its caller will write back to `original` if that is contiguous.
    pub(crate) fn in_place_of(copy: &'a Tensor, original: &Tensor) -> Self {
        Self { loses_writes: !original.is_contiguous(), ..copy.into() }
    }

    pub(super) fn loses_writes(&self) -> bool {
        self.loses_writes
    }

    /// The closure's argument, where there are no graphs.
    pub(super) fn to_tensor(self) -> Result<Tensor> {
        match self.source {
            Source::Tensor(tensor) => Ok(tensor.clone()),
            Source::Output(output) => output.live_view(),
        }
    }

    pub(super) fn on_gpu(&self, bridge: &Arc<Bridge>) -> Result<Cow<'a, OnGpu>> {
        match self.source {
            Source::Output(output) => match output.on_gpu() {
                Some(tensor) => Ok(Cow::Borrowed(tensor)),
                None => bail!("the output is not of a GPU, but the tree is"),
            },
            Source::Tensor(tensor) if (self.fixed || self.written) && !tensor.is_contiguous() => {
                bail!("a fixed or written input must be contiguous, or the call would use a copy")
            }
            Source::Tensor(tensor) => OnGpu::of(tensor, bridge).map(Cow::Owned),
        }
    }

    /// The same input for the tree of buffers, given its `buffer`.
    pub(super) fn of_buffer<'b>(&self, buffer: &'b Buffer) -> graphpool::Input<'b> {
        let input = if self.fixed { graphpool::Input::fixed(buffer) } else { buffer.into() };
        if self.written { input.written() } else { input }
    }

    /// The closure's argument, when the tree has put the `original` of this input in `buffer`.
    pub(super) fn argument(
        &self,
        original: &OnGpu,
        buffer: &Buffer,
        bridge: &Bridge,
    ) -> Result<Tensor> {
        // Gradients would pass through the tensor itself, but only on the calls that happen not to copy it.
        let is_same = buffer.address() == original.buffer.address() && !original.form.has_gradient;
        match self.source {
            Source::Tensor(tensor) if self.fixed || (is_same && tensor.is_contiguous()) => {
                Ok(tensor.clone())
            }
            _ => bridge.lend(buffer, &original.form),
        }
    }
}

impl<'a> From<&'a Tensor> for Input<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        // A copy of a variable would be a constant to the backward pass.
        let (fixed, loses_writes) = (tensor.is_variable(), !tensor.is_contiguous());
        Self { source: Source::Tensor(tensor), fixed, written: false, loses_writes }
    }
}

impl<'a> From<&'a Var> for Input<'a> {
    fn from(variable: &'a Var) -> Self {
        variable.as_tensor().into()
    }
}

impl<'a> From<&'a Output> for Input<'a> {
    fn from(output: &'a Output) -> Self {
        Self { source: Source::Output(output), fixed: false, written: false, loses_writes: false }
    }
}
