//! Between the storage of CUDA tensors and device addresses.

use candle_core::cuda::cudarc::driver::DevicePtr;
use candle_core::cuda::{CudaStorage, CudaStorageSlice};
use candle_core::{DType, Error, Result, Storage, Tensor, bail};
use graphpool::{Buffer, raw};

use crate::bridge::Bridge;
use crate::error::theirs;

/// Calls `$each!` with the types that a CUDA tensor can have.
macro_rules! with_types {
    ($each:ident) => {
        $each!(U8, U32, I16, I32, I64, BF16, F16, F32, F64, F8E4M3)
    };
}

/// Where the storage of a CUDA tensor starts.
pub(crate) fn address_of(tensor: &Tensor) -> Result<u64> {
    let (storage, _) = tensor.storage_and_layout();
    let Storage::Cuda(storage) = &*storage else { bail!("the tensor is not on a GPU") };
    macro_rules! address {
        ($($name:ident),*) => {
            match &storage.slice {
                $(CudaStorageSlice::$name(slice) => Ok(slice.device_ptr(slice.stream()).0),)*
                _ => bail!("{:?} tensors are not supported", tensor.dtype()),
            }
        };
    }
    with_types!(address)
}

/// Storage for `len` values from the start of `buffer`, which is one more owner of its block.
///
/// # Safety
/// Those of the values that are ever used must lie within that block.
pub(crate) unsafe fn storage_at(
    bridge: &Bridge,
    buffer: &Buffer,
    dtype: DType,
    len: usize,
) -> Result<Storage> {
    let device = bridge.device().as_cuda_device()?.clone();
    let stream = device.cuda_stream();
    // `upgrade_device_ptr` panics if it cannot do this.
    stream.context().bind_to_thread().map_err(Error::wrap)?;
    let address = || raw::lend(buffer, bridge.stream()).map_err(theirs);
    macro_rules! slice {
        ($($name:ident),*) => {
            match dtype {
                // SAFETY: the caller vouches for the length, and any bits are valid for each of these types.
                // The slice's drop goes to the hook, which ends the loan.
                $(DType::$name => CudaStorageSlice::$name(unsafe { stream.upgrade_device_ptr(address()?, len) }),)*
                _ => bail!("{dtype:?} tensors are not supported"),
            }
        };
    }
    Ok(Storage::Cuda(CudaStorage { slice: with_types!(slice), device }))
}
