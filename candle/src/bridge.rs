//! Between candle's devices and tensors, and graphpool's streams and buffers.

use std::fmt;
use std::sync::Arc;

use candle_core::op::BackpropOp;
use candle_core::{DType, Device, Result, Shape, Tensor, bail};
use graphpool::{Allocator, Buffer, HostOptions, Stream, raw};

use crate::cuda;
use crate::error::theirs;
use crate::gradients::Barrier;

/// Checks that the tensors of `device` come from graphpool, and returns their allocator.
///
/// This is the only call that a program needs if it captures nothing. It still succeeds if `device` is not a
/// CUDA device or `GRAPHPOOL_HOOK` is `off`, and the allocator then stays empty.
pub fn install(device: &Device) -> Result<Allocator> {
    if device.is_cuda() {
        return cuda::allocator_of(device);
    }
    Ok(Allocator::new(&graphpool::Device::host(HostOptions::default())))
}

/// One candle device that is a GPU, as graphpool sees it.
pub(crate) struct Bridge {
    device: Device,
    allocator: Allocator,
    stream: Stream,
    barrier: Barrier,
}

/// All of a tensor but its bytes.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Form {
    pub dims: Vec<usize>,
    pub dtype: DType,
    /// The tensor is a variable, or has been computed from one.
    pub has_gradient: bool,
}

impl Form {
    pub(crate) fn of(tensor: &Tensor) -> Self {
        let has_gradient = tensor.track_op() && tensor.dtype().is_float();
        Self { dims: tensor.dims().to_vec(), dtype: tensor.dtype(), has_gradient }
    }
}

impl fmt::Debug for Form {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype.as_str(), self.dims)
    }
}

impl Bridge {
    /// `None` unless `device` is a GPU and the hook is on. Fails if its tensors still do not come from graphpool.
    pub(crate) fn new(device: &Device) -> Result<Option<Arc<Self>>> {
        if !device.is_cuda() {
            return Ok(None);
        }
        let allocator = cuda::allocator_of(device)?;
        if !cuda::is_hook_on() {
            return Ok(None);
        }
        let stream = cuda::stream_of(device)?;
        let barrier = allocator.persistent(|| Barrier::new(device))?;
        Ok(Some(Arc::new(Self { device: device.clone(), allocator, stream, barrier })))
    }

    pub(crate) fn device(&self) -> &Device {
        &self.device
    }

    pub(crate) fn allocator(&self) -> &Allocator {
        &self.allocator
    }

    pub(crate) fn stream(&self) -> &Stream {
        &self.stream
    }

    /// A block of the default pool, even in a capture.
    #[cfg(feature = "cuda")]
    pub(crate) fn allocate_persistent(&self, bytes: usize) -> graphpool::Result<Buffer> {
        self.allocator.persistent(|| self.allocator.allocate(bytes, &self.stream))
    }

    /// Another owner of the bytes of `tensor`, or of a copy if they are not contiguous.
    pub(crate) fn share(&self, tensor: &Tensor) -> Result<Buffer> {
        if !tensor.device().same_device(&self.device) {
            bail!(
                "a tensor of {:?} cannot be used with graphs of {:?}",
                tensor.device(),
                self.device
            );
        }
        let (tensor, size) = (tensor.contiguous()?, tensor.dtype().size_in_bytes());
        let start = tensor.layout().start_offset() * size;
        let whole = raw::share(cuda::address_of(&tensor)?);
        whole
            .and_then(|whole| whole.view(start..start + tensor.elem_count() * size))
            .map_err(theirs)
    }

    /// A tensor that is one more owner of `buffer`. If `form` has a gradient, asking for that is an error.
    pub(crate) fn lend(&self, buffer: &Buffer, form: &Form) -> Result<Tensor> {
        let shape = Shape::from(&form.dims[..]);
        if buffer.len() != shape.elem_count() * form.dtype.size_in_bytes() {
            bail!("{buffer:?} does not hold a tensor of {form:?}");
        }
        // SAFETY: the buffer has just that many values.
        let storage = unsafe { cuda::storage_at(self, buffer, form.dtype, shape.elem_count()) }?;
        match form.has_gradient {
            true => self.barrier.tensor_from(storage, shape),
            false => Ok(Tensor::from_storage(storage, shape, BackpropOp::none(), false)),
        }
    }
}
