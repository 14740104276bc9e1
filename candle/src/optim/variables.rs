//! An optimizer's variables, with their rate and their clipped gradients.
//!
//! A graph takes about as long for a small kernel as for a large one. So neighbouring variables are laid end to
//! end, and updated as one.

use candle_core::backprop::GradStore;
use candle_core::scalar::Scalar;
use candle_core::{DType, Device, Result, Tensor, Var, bail};

use super::scaled;

/// Variables are grouped up to this many values, which bounds the memory of a step's temporaries.
const GROUP_VALUES: usize = 4 << 20;

#[derive(Debug)]
pub(super) struct Variables {
    /// Each has variables of one type.
    groups: Vec<Vec<Var>>,
    learning_rate: f64,
    /// The same, as one `f64` on the device.
    rate: Tensor,
    /// Why that could not be set, if it could not. `Optimizer` has no way to say so at once.
    failure: Option<String>,
    max_norm: Option<f64>,
}

/// Neighbours in one group that all have gradients.
pub(super) struct Run<'a> {
    variables: &'a [Var],
    group: usize,
    /// How many of the group's values come before theirs.
    start: usize,
    gradient: Tensor,
}

fn len_of(variables: &[Var]) -> usize {
    variables.iter().map(|variable| variable.elem_count()).sum()
}

fn end_to_end<'a>(tensors: impl Iterator<Item = &'a Tensor>) -> Result<Tensor> {
    let flat = tensors.map(|tensor| tensor.detach().flatten_all()?.contiguous());
    Tensor::cat(&flat.collect::<Result<Vec<_>>>()?, 0)
}

impl Variables {
    /// Integers have no gradients, and are left out as candle leaves them.
    pub(super) fn new(mut variables: Vec<Var>, learning_rate: f64) -> Result<Self> {
        variables.retain(|variable| variable.dtype().is_float() && variable.elem_count() > 0);
        let device = variables.first().map_or(Device::Cpu, |first| first.device().clone());
        let (mut groups, mut room) = (Vec::<Vec<Var>>::new(), 0);
        for variable in variables {
            if !variable.device().same_device(&device) {
                bail!(
                    "an optimizer's variables must be on one device, not {device:?} and {:?}",
                    variable.device()
                );
            }
            let len = variable.elem_count();
            match groups.last_mut() {
                Some(group) if len <= room && group[0].dtype() == variable.dtype() => {
                    group.push(variable)
                }
                _ => {
                    groups.push(vec![variable]);
                    room = GROUP_VALUES;
                }
            }
            room = room.saturating_sub(len);
        }
        let rate = Tensor::new(&[learning_rate], &device)?;
        Ok(Self { groups, learning_rate, rate, failure: None, max_norm: None })
    }

    pub(super) fn device(&self) -> &Device {
        self.rate.device()
    }

    /// For each group, a zero for each of its values.
    pub(super) fn zeros(&self) -> Result<Vec<Tensor>> {
        self.groups
            .iter()
            .map(|group| Tensor::zeros(len_of(group), group[0].dtype(), self.device()))
            .collect()
    }

    pub(super) fn clip_to(&mut self, max_norm: f64) -> Result<()> {
        if !(max_norm > 0.0 && max_norm.is_finite()) {
            bail!("the greatest norm of the gradients is {max_norm}, but must be a number above 0");
        }
        self.max_norm = Some(max_norm);
        Ok(())
    }

    pub(super) fn learning_rate(&self) -> f64 {
        self.learning_rate
    }

    pub(super) fn set_learning_rate(&mut self, rate: f64) {
        self.learning_rate = rate;
        self.failure = self.rate.const_set(Scalar::F64(rate)).err().map(|error| error.to_string());
    }

    pub(super) fn rate(&self) -> Result<&Tensor> {
        match &self.failure {
            Some(failure) => bail!("the learning rate could not be set: {failure}"),
            None => Ok(&self.rate),
        }
    }

    /// The variables that have `gradients`, with those clipped.
    pub(super) fn runs(&self, gradients: &GradStore) -> Result<Vec<Run<'_>>> {
        let has_gradient = |variable: &Var| gradients.get(variable).is_some();
        let mut runs = Vec::new();
        for (group, all) in self.groups.iter().enumerate() {
            let mut start = 0;
            for variables in all.chunk_by(|one, next| has_gradient(one) == has_gradient(next)) {
                if has_gradient(&variables[0]) {
                    let gradient = end_to_end(
                        variables.iter().filter_map(|variable| gradients.get(variable)),
                    )?;
                    runs.push(Run { variables, group, start, gradient });
                }
                start += len_of(variables);
            }
        }
        if let Some(max_norm) = self.max_norm {
            let factor =
                (self.norm_of(&runs)? + 1e-6)?.recip()?.affine(max_norm, 0.0)?.minimum(1f64)?;
            for run in &mut runs {
                run.gradient = scaled(&run.gradient, &factor)?;
            }
        }
        Ok(runs)
    }

    fn norm_of(&self, runs: &[Run<'_>]) -> Result<Tensor> {
        let mut squares = self.rate.zeros_like()?;
        for Run { gradient, .. } in runs {
            // candle would sum them with one block of threads, where cuBLAS uses the whole device.
            let dtype = if gradient.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
            let row = gradient.to_dtype(dtype)?.unsqueeze(0)?;
            squares = (squares + row.matmul(&row.t()?)?.squeeze(0)?.to_dtype(DType::F64)?)?;
        }
        squares.sqrt()
    }
}

impl Run<'_> {
    pub(super) fn group(&self) -> usize {
        self.group
    }

    pub(super) fn gradient(&self) -> &Tensor {
        &self.gradient
    }

    /// The run's part of `state`, which has a value for each of its group's.
    pub(super) fn part_of(&self, state: &Tensor) -> Result<Tensor> {
        state.narrow(0, self.start, self.gradient.elem_count())
    }

    /// This writes from the start of `state`, since a tree would take a write into its middle for a cache's.
    pub(super) fn set_part_of(&self, state: &Tensor, part: &Tensor) -> Result<()> {
        let parts = [&state.narrow(0, 0, self.start)?, part];
        state.slice_set(&Tensor::cat(&parts[usize::from(self.start == 0)..], 0)?, 0, 0)
    }

    pub(super) fn values(&self) -> Result<Tensor> {
        end_to_end(self.variables.iter().map(Var::as_tensor))
    }

    pub(super) fn set_values(&self, values: &Tensor) -> Result<()> {
        let mut start = 0;
        for variable in self.variables {
            let len = variable.elem_count();
            variable.as_detached_tensor().flatten_all()?.slice_set(
                &values.narrow(0, start, len)?,
                0,
                0,
            )?;
            start += len;
        }
        Ok(())
    }
}
