//! Stands in for `cuda/` when candle has no GPU. No [`Bridge`] can be made then, so little of this is reached.

use candle_core::{DType, Device, Error, Result, Storage, Tensor};
use graphpool::{Allocator, Buffer, Stream};

use crate::bridge::Bridge;
use crate::closure::{Rules, Seen};

pub(crate) struct Blas;

impl Blas {
    pub(crate) fn new(_: &Bridge) -> Result<Self> {
        Err(Error::NotCompiledWithCudaSupport)
    }
}

pub(crate) struct Generator;

impl Generator {
    pub(crate) fn is_retired(&self) -> bool {
        true
    }
}

pub(crate) fn is_hook_on() -> bool {
    false
}

pub(crate) fn allocator_of(_: &Device) -> Result<Allocator> {
    Err(Error::NotCompiledWithCudaSupport)
}

pub(crate) fn stream_of(_: &Device) -> Result<Stream> {
    Err(Error::NotCompiledWithCudaSupport)
}

pub(crate) fn address_of(_: &Tensor) -> Result<u64> {
    Err(Error::NotCompiledWithCudaSupport)
}

/// # Safety
/// As with the feature `cuda`.
pub(crate) unsafe fn storage_at(_: &Bridge, _: &Buffer, _: DType, _: usize) -> Result<Storage> {
    Err(Error::NotCompiledWithCudaSupport)
}

pub(crate) fn observe<T>(_: Rules, _: impl FnOnce() -> Result<T>) -> (graphpool::Result<T>, Seen) {
    (Err(graphpool::Error::other(Error::NotCompiledWithCudaSupport)), Seen::default())
}
