//! Between candle's devices, tensors and errors, and graphpool's.

use std::sync::Arc;

use candle_core::cuda::cudarc::driver::DevicePtr;
use candle_core::cuda::{CudaStorage, CudaStorageSlice};
use candle_core::op::BackpropOp;
use candle_core::{CudaDevice, DType, Device, Error, Result, Shape, Storage, Tensor, bail};
use graphpool::typed::Workspace;
use graphpool::{Allocator, Buffer, Checks, Stream, hook, raw};
use parking_lot::ReentrantMutex;

/// What cuBLAS has by default on Hopper, so that it chooses the same kernels as it does uncaptured.
const WORKSPACE_BYTES: usize = 32 << 20;

/// Checks that the tensors of `device` come from graphpool, and returns their allocator.
///
/// This is the only call that a program needs if it captures nothing. If `GRAPHPOOL_HOOK` is `off` it
/// still succeeds, and the allocator stays empty.
pub fn install(device: &Device) -> Result<Allocator> {
    let ordinal = device.as_cuda_device()?.cuda_stream().context().ordinal();
    hook::self_test(ordinal).map_err(theirs)?;
    if hook::is_enabled() {
        expect_hooked(device)?;
    }
    Allocator::for_device(ordinal).map_err(theirs)
}

/// graphpool's own error inside `error`, such as a leak report.
pub fn cause(error: &Error) -> Option<&graphpool::Error> {
    match error {
        Error::Cuda(inner) => inner.downcast_ref(),
        Error::Context { inner, .. }
        | Error::WithPath { inner, .. }
        | Error::WithBacktrace { inner, .. } => cause(inner),
        _ => None,
    }
}

pub(crate) fn theirs(error: graphpool::Error) -> Error {
    match error {
        graphpool::Error::Other(other) => other.downcast().map_or_else(Error::Cuda, |error| *error),
        error => Error::Cuda(Box::new(error)),
    }
}

/// Runs candle code. If it fails because a hooked call did, the error is the one that says why.
pub(crate) fn explained<T>(body: impl FnOnce() -> Result<T>) -> graphpool::Result<T> {
    hook::take_error();
    body().map_err(|error| hook::take_error().unwrap_or_else(|| graphpool::Error::other(error)))
}

fn expect_hooked(device: &Device) -> Result<()> {
    let probe = Tensor::zeros(1, DType::U8, device)?;
    hook::expect_hooked(address_of(&probe)?).map_err(theirs)
}

/// One candle device, as graphpool sees it.
pub(crate) struct Bridge {
    pub device: CudaDevice,
    pub allocator: Allocator,
    pub stream: Stream,
}

/// Calls `$each!` with the types that a CUDA tensor can have.
macro_rules! with_types {
    ($each:ident) => {
        $each!(U8, U32, I16, I32, I64, BF16, F16, F32, F64, F8E4M3)
    };
}

impl Bridge {
    pub(crate) fn new(device: &Device) -> Result<Arc<Self>> {
        let allocator = install(device)?;
        expect_hooked(device)?;
        let device = device.as_cuda_device()?.clone();
        let stream = Stream::from_cudarc(&device.cuda_stream()).map_err(theirs)?;
        Ok(Arc::new(Self { device, allocator, stream }))
    }

    /// Memory for [`with_workspace`](Self::with_workspace).
    pub(crate) fn new_workspace(&self) -> Result<Buffer> {
        let allocate = || self.allocator.allocate(WORKSPACE_BYTES, &self.stream);
        self.allocator.persistent(allocate).map_err(theirs)
    }

    /// Has cuBLAS use `workspace` during `body` alone. Left in place, it would be shared by the uncaptured
    /// work of every thread, which all have one handle.
    pub(crate) fn with_workspace<T>(
        &self,
        workspace: &Buffer,
        body: impl FnOnce() -> Result<T>,
    ) -> graphpool::Result<T> {
        // candle tells nobody which tensors it uses, so only the audit can keep them.
        if self.allocator.checks() == Checks::Off {
            return Err(graphpool::Error::other(
                "candle cannot be captured safely with checks off",
            ));
        }
        // Two threads would take each other's workspace. Ranks on other GPUs may be waiting for this one.
        static ONE_AT_A_TIME: [ReentrantMutex<()>; 64] = [const { ReentrantMutex::new(()) }; 64];
        let _turn = ONE_AT_A_TIME[self.stream.device().ordinal() % ONE_AT_A_TIME.len()].lock();
        let _workspace = Workspace::new(&self.device.cublas_handle(), workspace.clone())?;
        explained(body)
    }

    /// Another owner of the bytes of `tensor`, or of a copy if they are not contiguous.
    pub(crate) fn share(&self, tensor: &Tensor) -> Result<Buffer> {
        if !tensor.device().as_cuda_device().is_ok_and(|device| device.id() == self.device.id()) {
            bail!(
                "a tensor of {:?} cannot be used with graphs of {:?}",
                tensor.device(),
                self.device
            );
        }
        let (tensor, size) = (tensor.contiguous()?, tensor.dtype().size_in_bytes());
        let start = tensor.layout().start_offset() * size;
        let whole = raw::share(address_of(&tensor)?);
        whole
            .and_then(|whole| whole.view(start..start + tensor.elem_count() * size))
            .map_err(theirs)
    }

    /// A tensor that is one more owner of `buffer`.
    pub(crate) fn lend(&self, buffer: &Buffer, shape: &Shape, dtype: DType) -> Result<Tensor> {
        let (stream, len) =
            (self.device.cuda_stream(), buffer.len() / dtype.size_in_bytes().max(1));
        if len != shape.elem_count() {
            bail!("{buffer:?} does not hold a {dtype:?} tensor of shape {shape:?}");
        }
        // `upgrade_device_ptr` panics if it cannot do this.
        stream.context().bind_to_thread().map_err(Error::wrap)?;
        let address = || raw::lend(buffer, &self.stream).map_err(theirs);
        macro_rules! slice {
            ($($name:ident),*) => {
                match dtype {
                    // SAFETY: the buffer has `len` values, and any bits are valid for each of these types.
                    // The slice's drop goes to the hook, which ends the loan.
                    $(DType::$name => CudaStorageSlice::$name(unsafe { stream.upgrade_device_ptr(address()?, len) }),)*
                    _ => bail!("{dtype:?} tensors are not supported"),
                }
            };
        }
        let storage =
            Storage::Cuda(CudaStorage { slice: with_types!(slice), device: self.device.clone() });
        Ok(Tensor::from_storage(storage, shape, BackpropOp::none(), false))
    }
}

/// Where the storage of a CUDA tensor starts.
fn address_of(tensor: &Tensor) -> Result<u64> {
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
