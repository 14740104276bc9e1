//! A tensor that grows under its graphs.

use std::sync::Arc;

use candle_core::op::BackpropOp;
use candle_core::{DType, Device, Result, Tensor};
use graphpool::GrowableBuffer;

use crate::bridge::Bridge;
use crate::cuda;
use crate::error::theirs;

/// Values in one dimension. On a GPU the tensor has its greatest length from the start, so that no kernel's
/// parameter ever changes, and only some of it has memory. It must therefore be used only through indices.
pub(super) struct GrowingTensor {
    tensor: Tensor,
    memory: Option<(GrowableBuffer, Arc<Bridge>)>,
}

impl GrowingTensor {
    pub(super) fn new(
        [len, max_len]: [usize; 2],
        dtype: DType,
        device: &Device,
        bridge: Option<&Arc<Bridge>>,
    ) -> Result<Self> {
        let Some(bridge) = bridge else {
            return Ok(Self { tensor: Tensor::zeros(len, dtype, device)?, memory: None });
        };
        let (size, stream) = (dtype.size_in_bytes(), bridge.stream());
        let buffer = bridge
            .allocator()
            .allocate_growable(len * size, max_len * size, stream)
            .map_err(theirs)?;
        buffer.fill(stream, 0).map_err(theirs)?;
        // SAFETY: the cache gives out only the indices that it has grown this to, and never shrinks it. The
        // addresses beyond are the buffer's too, so even a made-up index cannot reach another block.
        let storage = unsafe { cuda::storage_at(bridge, &buffer, dtype, max_len) }?;
        let tensor = Tensor::from_storage(storage, max_len, BackpropOp::none(), false);
        Ok(Self { tensor, memory: Some((buffer, bridge.clone())) })
    }

    pub(super) fn tensor(&self) -> &Tensor {
        &self.tensor
    }

    /// Makes the first `len` values usable. The new ones are arbitrary.
    pub(super) fn grow_to(&mut self, len: usize) -> Result<()> {
        let bytes = len * self.tensor.dtype().size_in_bytes();
        match &mut self.memory {
            Some((buffer, bridge)) if buffer.len() < bytes => {
                buffer.resize(bytes, bridge.stream()).map_err(theirs)?;
            }
            None if self.tensor.elem_count() < len => {
                // This is a copy, so it is made seldom.
                let now = self.tensor.elem_count();
                self.tensor = self.tensor.pad_with_zeros(0, 0, len.max(2 * now) - now)?;
            }
            _ => {}
        }
        Ok(())
    }
}
