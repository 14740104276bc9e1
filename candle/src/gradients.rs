//! Failing a backward pass that reaches the edge of a graph.
//!
//! A replay leaves no record of its operations, so gradients cannot pass through it. candle would take its result
//! for a constant, find no gradient for the variables behind it, and train nothing.

use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, DType, Device, Layout, Result, Shape, Storage, Tensor, Var,
    bail,
};
use parking_lot::Mutex;

/// Makes tensors that seem to have been computed from a variable, by an operation that has no gradient.
pub(crate) struct Barrier(Var);

/// That operation. Its result is `storage`, whatever its argument.
struct Opaque {
    storage: Mutex<Option<Storage>>,
    shape: Shape,
}

impl Barrier {
    pub(crate) fn new(device: &Device) -> Result<Self> {
        Var::zeros(1, DType::F32, device).map(Self)
    }

    pub(crate) fn tensor_from(&self, storage: Storage, shape: Shape) -> Result<Tensor> {
        self.0.apply_op1(Opaque { storage: Mutex::new(Some(storage)), shape })
    }
}

impl CustomOp1 for Opaque {
    fn name(&self) -> &'static str {
        "graph"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        match self.storage.lock().take() {
            Some(Storage::Cpu(storage)) => Ok((storage, self.shape.clone())),
            _ => bail!("the storage is not the CPU's"),
        }
    }

    fn cuda_fwd(&self, _: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        match self.storage.lock().take() {
            Some(Storage::Cuda(storage)) => Ok((storage, self.shape.clone())),
            _ => bail!("the storage is not a GPU's"),
        }
    }

    fn bwd(&self, _: &Tensor, result: &Tensor, _: &Tensor) -> Result<Option<Tensor>> {
        bail!(
            "gradients cannot pass into or out of a graph, and this backward pass has come to the edge of one, at a tensor of shape {:?}\nhelp: put the forward pass, the backward pass and the optimizer's step in one closure; or `detach` the tensor, if what it came from is not to be trained",
            result.dims()
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_values_can_be_used_and_only_a_backward_pass_fails() -> Result<()> {
        let storage = Storage::Cpu(CpuStorage::F64(vec![1.0, 2.0]));
        let result = Barrier::new(&Device::Cpu)?.tensor_from(storage, 2.into())?;
        let weight = Var::new(&[3f64, 4.0], &Device::Cpu)?;
        let loss = (&result * weight.as_tensor())?.sum_all()?;
        assert_eq!(loss.to_scalar::<f64>()?, 11.0);
        assert!(loss.backward().unwrap_err().to_string().contains("in one closure"));

        let gradients = (result.detach() * weight.as_tensor())?.sum_all()?.backward()?;
        assert_eq!(gradients.get(&weight).unwrap().to_vec1::<f64>()?, [1.0, 2.0]);
        Ok(())
    }
}
