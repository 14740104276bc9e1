//! A graph's results, which can be checked where a tensor cannot.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use candle_core::{DType, Result, Shape, Tensor};
use graphpool::{Buffer, Claims, Outputs};

use crate::bridge::{Bridge, Form};
use crate::error::theirs_at;
use crate::loans;

/// A tensor that a graph writes. Asking for it fails before the graph's first replay, and after a replay
/// that has overwritten it.
#[derive(Clone)]
pub struct Output {
    shape: Shape,
    place: Place,
}

#[derive(Clone)]
enum Place {
    /// On a device that has no graphs.
    Tensor(Tensor),
    /// With the call that was given its closure.
    Gpu(OnGpu, &'static Location<'static>),
}

/// A tensor as graphpool sees it.
#[derive(Clone)]
pub(crate) struct OnGpu {
    pub buffer: Buffer,
    pub form: Form,
    pub bridge: Arc<Bridge>,
}

impl OnGpu {
    pub(crate) fn of(tensor: &Tensor, bridge: &Arc<Bridge>) -> Result<Self> {
        Ok(Self { buffer: bridge.share(tensor)?, form: Form::of(tensor), bridge: bridge.clone() })
    }

    pub(crate) fn contains(&self, address: u64) -> bool {
        address.wrapping_sub(self.buffer.address()) < self.buffer.len() as u64
    }

    /// A copy, and the buffer that has its bytes.
    #[track_caller]
    fn copy(&self, call: &'static Location<'static>) -> Result<(Tensor, Buffer)> {
        let Self { buffer, form, bridge } = self;
        let copy = bridge
            .allocator()
            .copy_out(buffer, bridge.stream())
            .map_err(|error| theirs_at(error, call))?;
        Ok((bridge.lend(&copy, form)?, copy))
    }
}

impl Output {
    pub(crate) fn from_gpu(tensor: OnGpu, call: &'static Location<'static>) -> Self {
        Self { shape: Shape::from(&tensor.form.dims[..]), place: Place::Gpu(tensor, call) }
    }

    pub(crate) fn from_tensor(tensor: Tensor) -> Self {
        Self { shape: tensor.shape().clone(), place: Place::Tensor(tensor) }
    }

    pub(crate) fn on_gpu(&self) -> Option<&OnGpu> {
        match &self.place {
            Place::Tensor(_) => None,
            Place::Gpu(tensor, _) => Some(tensor),
        }
    }

    /// The latest result, to be read. No replay changes it.
    ///
    /// A later [`Graphs::capture`](crate::Graphs::capture) refuses to use it, since that could mean either
    /// [`copy`](Self::copy) or [`live_view`](Self::live_view).
    #[track_caller]
    pub fn lend(&self) -> Result<Tensor> {
        let Place::Gpu(tensor, call) = &self.place else { return self.copy() };
        let (copy, buffer) = tensor.copy(call)?;
        loans::note(&buffer);
        Ok(copy)
    }

    /// A copy of the latest result, which no replay changes, for any use.
    #[track_caller]
    pub fn copy(&self) -> Result<Tensor> {
        match &self.place {
            Place::Tensor(tensor) => tensor.force_contiguous(),
            Place::Gpu(tensor, call) => Ok(tensor.copy(call)?.0),
        }
    }

    /// The graph's own bytes, with no copy. They are checked only now, and any later replay may change them.
    pub fn live_view(&self) -> Result<Tensor> {
        match &self.place {
            Place::Tensor(tensor) => Ok(tensor.clone()),
            Place::Gpu(OnGpu { buffer, form, bridge }, _) => bridge.lend(buffer, form),
        }
    }

    /// The tensor's shape.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The tensor's type.
    pub fn dtype(&self) -> DType {
        match &self.place {
            Place::Tensor(tensor) => tensor.dtype(),
            Place::Gpu(tensor, _) => tensor.form.dtype,
        }
    }
}

impl Outputs for Output {
    fn claim(&self, claims: &mut Claims) {
        self.on_gpu().map(|tensor| &tensor.buffer).claim(claims);
    }
}

impl fmt::Debug for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Output({:?}, {:?})", self.shape, self.dtype())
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
