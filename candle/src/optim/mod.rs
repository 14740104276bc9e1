//! Optimizers whose step, rate and clipping are on the device, so that one graph serves a whole training run.

mod variables;

use candle_core::backprop::GradStore;
use candle_core::{DType, Result, Tensor, Var};
use candle_nn::{Optimizer, ParamsAdamW};

use variables::Variables;

/// Takes the place of [`candle_nn::AdamW`], and makes the same updates.
///
/// Call [`set_learning_rate`](Optimizer::set_learning_rate) outside the closure, and replays follow it.
#[derive(Debug)]
pub struct AdamW {
    variables: Variables,
    /// The first and the second moments of each group of variables.
    moments: Vec<[Tensor; 2]>,
    steps: Tensor,
    /// Its rate is not used.
    params: ParamsAdamW,
}

/// Takes the place of [`candle_nn::SGD`], and makes the same updates.
///
/// Call [`set_learning_rate`](Optimizer::set_learning_rate) outside the closure, and replays follow it.
#[derive(Debug)]
pub struct SGD(Variables);

impl AdamW {
    /// With candle's defaults for all but the rate.
    pub fn new_lr(variables: Vec<Var>, learning_rate: f64) -> Result<Self> {
        Self::new(variables, ParamsAdamW { lr: learning_rate, ..ParamsAdamW::default() })
    }

    /// Has each step scale the gradients down if the norm of all of them together is over `max_norm`.
    pub fn with_clipping(mut self, max_norm: f64) -> Result<Self> {
        self.variables.clip_to(max_norm).map(|()| self)
    }

    /// How many steps have run, replayed or not. This waits for the device.
    pub fn steps(&self) -> Result<u64> {
        Ok(self.steps.to_vec1::<f64>()?[0] as u64)
    }

    /// 1 / (1 - `beta` to the power of the steps).
    fn bias_correction(&self, beta: f64) -> Result<Tensor> {
        (&self.steps * beta.ln())?.exp()?.affine(-1.0, 1.0)?.recip()
    }
}

impl Optimizer for AdamW {
    type Config = ParamsAdamW;

    fn new(variables: Vec<Var>, params: ParamsAdamW) -> Result<Self> {
        let variables = Variables::new(variables, params.lr)?;
        let moments =
            variables.zeros()?.into_iter().zip(variables.zeros()?).map(Into::into).collect();
        let steps = Tensor::zeros(1, DType::F64, variables.device())?;
        Ok(Self { variables, moments, steps, params })
    }

    fn step(&mut self, gradients: &GradStore) -> Result<()> {
        let ParamsAdamW { beta1, beta2, eps, weight_decay, .. } = self.params;
        let (runs, rate) = (self.variables.runs(gradients)?, self.variables.rate()?);
        self.steps.slice_set(&(&self.steps + 1.0)?, 0, 0)?;
        let (first_scale, second_scale) =
            (self.bias_correction(beta1)?, self.bias_correction(beta2)?);
        let decay = rate.affine(-weight_decay, 1.0)?;

        for run in runs {
            let [first, second] = &self.moments[run.group()];
            let gradient = run.gradient();
            let next_first = ((run.part_of(first)? * beta1)? + (gradient * (1.0 - beta1))?)?;
            let next_second =
                ((run.part_of(second)? * beta2)? + (gradient.sqr()? * (1.0 - beta2))?)?;
            run.set_part_of(first, &next_first)?;
            run.set_part_of(second, &next_second)?;

            let deviation = (scaled(&next_second, &second_scale)?.sqrt()? + eps)?;
            let direction = (scaled(&next_first, &first_scale)? / deviation)?;
            run.set_values(&(scaled(&run.values()?, &decay)? - scaled(&direction, rate)?)?)?;
        }
        Ok(())
    }

    fn learning_rate(&self) -> f64 {
        self.variables.learning_rate()
    }

    fn set_learning_rate(&mut self, rate: f64) {
        self.variables.set_learning_rate(rate);
    }
}

impl SGD {
    /// Has each step scale the gradients down if the norm of all of them together is over `max_norm`.
    pub fn with_clipping(mut self, max_norm: f64) -> Result<Self> {
        self.0.clip_to(max_norm).map(|()| self)
    }
}

impl Optimizer for SGD {
    type Config = f64;

    fn new(variables: Vec<Var>, learning_rate: f64) -> Result<Self> {
        Variables::new(variables, learning_rate).map(Self)
    }

    fn step(&mut self, gradients: &GradStore) -> Result<()> {
        let rate = self.0.rate()?;
        let runs = self.0.runs(gradients)?;
        runs.into_iter()
            .try_for_each(|run| run.set_values(&(run.values()? - scaled(run.gradient(), rate)?)?))
    }

    fn learning_rate(&self) -> f64 {
        self.0.learning_rate()
    }

    fn set_learning_rate(&mut self, rate: f64) {
        self.0.set_learning_rate(rate);
    }
}

/// `values` times the one value of `factor`.
fn scaled(values: &Tensor, factor: &Tensor) -> Result<Tensor> {
    values.broadcast_mul(&factor.to_dtype(values.dtype())?)
}
