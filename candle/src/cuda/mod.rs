//! All that needs candle's feature `cuda`. `no_cuda.rs` stands in for this without it.

mod blas;
mod calls;
mod random;
mod storage;

use candle_core::{DType, Device, Result, Tensor};
use graphpool::{Allocator, Stream, hook};

pub(crate) use blas::Blas;
pub(crate) use calls::observe;
pub(crate) use hook::is_enabled as is_hook_on;
pub(crate) use random::Generator;
pub(crate) use storage::{address_of, storage_at};

use crate::error::theirs;

/// The allocator of a GPU, once the hook has been shown to work or has been switched off.
pub(crate) fn allocator_of(device: &Device) -> Result<Allocator> {
    let ordinal = device.as_cuda_device()?.cuda_stream().context().ordinal();
    hook::self_test(ordinal).map_err(theirs)?;
    if is_hook_on() {
        let probe = Tensor::zeros(1, DType::U8, device)?;
        hook::expect_hooked(address_of(&probe)?).map_err(theirs)?;
    }
    Allocator::for_device(ordinal).map_err(theirs)
}

pub(crate) fn stream_of(device: &Device) -> Result<Stream> {
    Stream::from_cudarc(&device.as_cuda_device()?.cuda_stream()).map_err(theirs)
}
