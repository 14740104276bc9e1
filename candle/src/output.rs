//! A graph's results, which can be checked where a tensor cannot.

use std::fmt;
use std::sync::Arc;

use candle_core::{DType, Result, Shape, Tensor};
use graphpool::{Buffer, Claims, Outputs};

use crate::bridge::{Bridge, theirs};

/// A tensor that a graph writes. Asking for it fails before the graph's first replay, and after a replay
/// that has overwritten it.
#[derive(Clone)]
pub struct Output {
    pub(crate) buffer: Buffer,
    pub(crate) shape: Shape,
    pub(crate) dtype: DType,
    pub(crate) bridge: Arc<Bridge>,
}

impl Output {
    pub(crate) fn of(tensor: &Tensor, bridge: &Arc<Bridge>) -> Result<Self> {
        Ok(Self {
            buffer: bridge.share(tensor)?,
            shape: tensor.shape().clone(),
            dtype: tensor.dtype(),
            bridge: bridge.clone(),
        })
    }

    /// The tensor itself, with no copy. It is not checked again, so the next replay may change it.
    pub fn lend(&self) -> Result<Tensor> {
        self.bridge.lend(&self.buffer, &self.shape, self.dtype)
    }

    /// A copy of the tensor, which no replay changes.
    #[track_caller]
    pub fn copy(&self) -> Result<Tensor> {
        let copy =
            self.bridge.allocator.copy_out(&self.buffer, &self.bridge.stream).map_err(theirs)?;
        self.bridge.lend(&copy, &self.shape, self.dtype)
    }

    /// The tensor's shape.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The tensor's type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }
}

impl Outputs for Output {
    fn claim(&self, claims: &mut Claims) {
        self.buffer.claim(claims);
    }
}

impl fmt::Debug for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Output({:?}, {:?})", self.shape, self.dtype)
    }
}

/// What a captured closure can return: a tensor, nothing, or an option, vector or tuple of these.
pub trait Tensors {
    /// The same, with an [`Output`] for each tensor.
    type Checked;

    /// Replaces each tensor by what `check` makes of it.
    fn map(self, check: &mut dyn FnMut(Tensor) -> Result<Output>) -> Result<Self::Checked>;
}

impl Tensors for Tensor {
    type Checked = Output;

    fn map(self, check: &mut dyn FnMut(Tensor) -> Result<Output>) -> Result<Output> {
        check(self)
    }
}

impl<T: Tensors> Tensors for Option<T> {
    type Checked = Option<T::Checked>;

    fn map(self, check: &mut dyn FnMut(Tensor) -> Result<Output>) -> Result<Self::Checked> {
        Option::map(self, |tensors| tensors.map(check)).transpose()
    }
}

impl<T: Tensors> Tensors for Vec<T> {
    type Checked = Vec<T::Checked>;

    fn map(self, check: &mut dyn FnMut(Tensor) -> Result<Output>) -> Result<Self::Checked> {
        self.into_iter().map(|tensors| tensors.map(check)).collect()
    }
}

macro_rules! tuples {
    ($(($($item:ident $index:tt),*))*) => {$(
        impl<$($item: Tensors),*> Tensors for ($($item,)*) {
            type Checked = ($($item::Checked,)*);

            fn map(self, _check: &mut dyn FnMut(Tensor) -> Result<Output>) -> Result<Self::Checked> {
                Ok(($(self.$index.map(_check)?,)*))
            }
        }
    )*};
}
tuples! { () (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) }
