//! Our optimizers in a tree, beside candle's own with none.

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Result, Tensor, Var};
use candle_nn::Optimizer;
use graphpool_candle::{AdamW, SGD, Tree};

use crate::common::training::{Transformer, rate};
use crate::common::{assert_close, assert_refused, values};

crate::tests![
    adamw_follows_a_schedule_as_candles_does,
    sgd_follows_a_schedule_as_candles_does,
    clipping_is_by_the_norm_of_all_the_gradients,
    a_variable_with_no_gradient_is_left_alone,
];

pub const STEPS: usize = 40;

/// Scales `gradients` on the host, as a user of candle would.
fn clip(gradients: &mut GradStore, variables: &[Var], max_norm: f64) -> Result<()> {
    let all = variables.iter().map(|variable| values(gradients.get(variable).unwrap()));
    let squares =
        all.collect::<Result<Vec<_>>>()?.concat().into_iter().map(|one| f64::from(one).powi(2));
    let factor = (max_norm / squares.sum::<f64>().sqrt()).min(1.0);
    for variable in variables {
        gradients.insert(variable, (gradients.get(variable).unwrap() * factor)?);
    }
    Ok(())
}

/// The losses and then the weights of a run, in `tree` if there is one. The optimizer's own rate is the peak.
pub fn train<O: Optimizer>(
    device: &Device,
    mut tree: Option<&mut Tree<()>>,
    max_norm: Option<f64>,
    new_optimizer: impl FnOnce(Vec<Var>) -> Result<O>,
) -> Result<Vec<f32>> {
    let model = Transformer::new(1, 16, 8, device)?;
    let (mut optimizer, mut results) = (new_optimizer(model.variables())?, Vec::new());
    let peak = optimizer.learning_rate();
    for step in 0..STEPS {
        optimizer.set_learning_rate(rate(peak, step, STEPS));
        let mut update = |batch: &Tensor| {
            let loss = model.loss(batch)?;
            let mut gradients = loss.backward()?;
            max_norm
                .map(|max_norm| clip(&mut gradients, &model.variables(), max_norm))
                .transpose()?;
            optimizer.step(&gradients).map(|()| loss)
        };
        let batch = model.batch(step, 4)?;
        results.extend(values(&match &mut tree {
            Some(tree) => {
                tree.run((), [&batch], |inputs| Ok(vec![update(&inputs[0])?]))?[0].lend()?
            }
            None => update(&batch)?,
        })?);
    }
    assert!(results[STEPS - 4..].iter().sum::<f32>() < results[..4].iter().sum(), "{results:?}");
    for variable in model.variables() {
        results.extend(values(&variable)?);
    }
    Ok(results)
}

fn assert_replayed(tree: &Tree<()>, device: &Device) {
    let replays = if device.is_cuda() { STEPS as u64 - 3 } else { 0 };
    assert_eq!(tree.stats().replays, replays, "{:?}", tree.stats());
}

fn adamw_follows_a_schedule_as_candles_does(device: &Device) -> Result<()> {
    let mut tree = Tree::new(device)?;
    let ours = train(device, Some(&mut tree), None, |all| AdamW::new_lr(all, 0.01))?;
    assert_close(
        &ours,
        &train(device, None, None, |all| candle_nn::AdamW::new_lr(all, 0.01))?,
        1e-4,
    );
    assert_replayed(&tree, device);
    Ok(())
}

fn sgd_follows_a_schedule_as_candles_does(device: &Device) -> Result<()> {
    let mut tree = Tree::new(device)?;
    let ours = train(device, Some(&mut tree), None, |all| SGD::new(all, 0.1))?;
    assert_close(&ours, &train(device, None, None, |all| candle_nn::SGD::new(all, 0.1))?, 1e-4);
    assert_replayed(&tree, device);
    Ok(())
}

fn clipping_is_by_the_norm_of_all_the_gradients(device: &Device) -> Result<()> {
    let stock = |max_norm| train(device, None, Some(max_norm), |all| candle_nn::SGD::new(all, 0.3));
    for max_norm in [0.5, 1e3] {
        let mut tree = Tree::new(device)?;
        let ours = train(device, Some(&mut tree), None, |all| {
            SGD::new(all, 0.3)?.with_clipping(max_norm)
        })?;
        assert_close(&ours, &stock(max_norm)?, 1e-4);
        assert_replayed(&tree, device);
    }
    assert_ne!(stock(0.5)?, stock(1e3)?);
    assert_refused(AdamW::new_lr(Vec::new(), 0.1)?.with_clipping(0.0), "above 0");
    Ok(())
}

fn a_variable_with_no_gradient_is_left_alone(device: &Device) -> Result<()> {
    fn run<O: Optimizer<Config = candle_nn::ParamsAdamW>>(device: &Device) -> Result<Vec<f32>> {
        let dtypes = [DType::F32, DType::F32, DType::F32, DType::F64, DType::U32];
        let all = dtypes
            .iter()
            .map(|&dtype| Var::ones((2, 3), dtype, device))
            .collect::<Result<Vec<_>>>()?;
        let mut optimizer =
            O::new(all.clone(), candle_nn::ParamsAdamW { lr: 0.1, ..Default::default() })?;
        for step in 0..6 {
            let used = [&all[step % 2], &all[2], &all[3]]
                .map(|one| one.t()?.sqr()?.sum_all()?.to_dtype(DType::F32));
            let loss =
                Tensor::stack(&used.into_iter().collect::<Result<Vec<_>>>()?, 0)?.sum_all()?;
            optimizer.backward_step(&loss)?;
        }
        Ok(all.iter().map(|one| values(one)).collect::<Result<Vec<_>>>()?.concat())
    }
    assert_close(&run::<AdamW>(device)?, &run::<candle_nn::AdamW>(device)?, 1e-5);
    Ok(())
}
