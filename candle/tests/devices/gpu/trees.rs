//! `Tree`: whatever a closure does, its results are those of plain candle.

use candle_core::{DType, Device, Result, Tensor, Var};
use candle_nn::Optimizer;
use graphpool::Checks;
use graphpool_candle::{Input, Tree, install};

use crate::common::{assert_close, assert_refused, values};
use crate::training::{STEPS, train};

crate::tests![
    a_tree_runs_each_call_once,
    a_variable_is_trained_however_it_is_passed,
    a_backward_pass_cannot_leave_a_call,
    candles_optimizers_give_their_own_results,
    a_write_to_a_plain_input_reaches_it,
    a_lent_tensor_never_changes,
    a_cache_that_outlives_its_requests_keeps_its_length,
    a_closure_may_refill_a_cache_that_has_been_cleared,
    a_swapped_or_replaced_adapter_is_used,
    each_seed_gives_the_numbers_that_it_gives_uncaptured,
    a_late_change_is_an_error_that_shows_the_key,
];

fn a_tree_runs_each_call_once(device: &Device) -> Result<()> {
    let weights = Tensor::randn(0f32, 1.0, (64, 64), device)?;
    let (mut tree, total) = (Tree::new(device)?, Tensor::zeros(1, DType::F32, device)?);
    let forward = |x: &Tensor| x.matmul(&weights)?.relu();
    for step in 0..24 {
        tree.step();
        let x = Tensor::randn(0f32, 1.0, (if step % 2 == 0 { 4 } else { 8 }, 64), device)?;
        let hidden = tree.run("forward", [&x], |x| Ok(vec![forward(&x[0])?, x[0].clone()]))?;
        let inputs = [Input::from(&hidden[0]), Input::fixed(&total).written()];
        let sums = tree.run("head", inputs, |x| {
            x[1].slice_set(&(&x[1] + 1.0)?, 0, 0)?;
            Ok(vec![x[0].t()?.sum(1)?])
        })?;
        assert_eq!(values(&sums[0].lend()?)?, values(&forward(&x)?.t()?.sum(1)?)?);
        assert_eq!(values(&hidden[1].lend()?)?, values(&x)?);
    }
    assert_eq!(values(&total)?, [24.0]);
    let stats = tree.stats();
    assert_eq!(
        (stats.uncaptured_for_first_run, stats.warm_ups, stats.recordings, stats.replays),
        (4, 4, 4, 36),
        "{stats:?}"
    );
    Ok(())
}

fn a_variable_is_trained_however_it_is_passed(device: &Device) -> Result<()> {
    for is_plain in [false, true] {
        let (mut tree, weight) = (Tree::new(device)?, Var::new(&[256f32, 512.0], device)?);
        let mut optimizer = candle_nn::SGD::new(vec![weight.clone()], 0.25)?;
        for _ in 0..8 {
            let input = if is_plain {
                Input::from(weight.as_tensor())
            } else {
                Input::fixed(&weight).written()
            };
            tree.run("descend", [input], |x| {
                optimizer.backward_step(&x[0].sqr()?.sum_all()?).map(|()| vec![])
            })?;
        }
        assert_eq!((values(&weight)?, tree.stats().replays), (vec![1.0, 2.0], 5));
    }
    Ok(())
}

fn a_backward_pass_cannot_leave_a_call(device: &Device) -> Result<()> {
    let (mut tree, weight) = (Tree::new(device)?, Var::new(&[3f32], device)?);
    for _ in 0..6 {
        tree.step();
        let outputs = tree.run("forward", [&weight], |x| Ok(vec![x[0].sqr()?]))?;
        assert_refused(outputs[0].lend()?.backward(), "in one closure");
        assert_refused(
            tree.run("head", [&weight.sqr()?], |x| x[0].backward().map(|_| vec![])),
            "in one closure",
        );
    }
    Ok(())
}

fn candles_optimizers_give_their_own_results(device: &Device) -> Result<()> {
    for max_norm in [None, Some(0.5)] {
        let adam = |tree| train(device, tree, max_norm, |all| candle_nn::AdamW::new_lr(all, 0.01));
        let sgd = |tree| train(device, tree, max_norm, |all| candle_nn::SGD::new(all, 0.1));
        let (mut first, mut second) = (Tree::new(device)?, Tree::new(device)?);
        assert_close(&adam(Some(&mut first))?, &adam(None)?, 1e-5);
        assert_close(&sgd(Some(&mut second))?, &sgd(None)?, 1e-5);
        for stats in [first.stats(), second.stats()] {
            let uncaptured = stats.uncaptured_on_request + stats.uncaptured_for_divergence;
            assert!(stats.replays == 0 && uncaptured >= STEPS as u64 - 4, "{stats:?}");
        }
    }
    Ok(())
}

fn a_write_to_a_plain_input_reaches_it(device: &Device) -> Result<()> {
    let (mut tree, sums) = (Tree::new(device)?, Tensor::zeros((2, 1), DType::F32, device)?);
    for step in 0..16 {
        tree.run("add", [&sums.get(step % 2)?], |x| {
            x[0].slice_set(&(&x[0] + 1.0)?, 0, 0).map(|()| vec![])
        })?;
    }
    assert_eq!((values(&sums)?, tree.stats().replays), (vec![8.0; 2], 13));

    let clear = |x: Vec<Tensor>| x[0].zero_set().map(|()| vec![]);
    let square = Tensor::ones((2, 2), DType::F32, device)?;
    (0..5).try_for_each(|_| tree.run("clear", [&square.copy()?], clear).map(drop))?;
    for key in ["clear", "new"] {
        assert_refused(tree.run(key, [&square.t()?], clear), "not contiguous");
    }
    Ok(())
}

fn a_lent_tensor_never_changes(device: &Device) -> Result<()> {
    let (mut tree, mut states) = (Tree::new(device)?, vec![Tensor::new(&[0f32], device)?]);
    for step in 0..12 {
        let next = tree.run("next", [&states[step]], |x| Ok(vec![(&x[0] + 1.0)?]))?;
        states.push(next[0].lend()?);
    }
    assert_eq!(values(&Tensor::cat(&states, 0)?)?, values(&Tensor::arange(0f32, 13.0, device)?)?);
    assert_eq!(tree.stats().replays, 9);
    Ok(())
}

/// Each request goes on from a clone of one prompt's cache, so each position's work is the same every time.
fn a_cache_that_outlives_its_requests_keeps_its_length(device: &Device) -> Result<()> {
    let (mut tree, one) = (Tree::new(device)?, Tensor::new(&[1f32], device)?);
    let mut prompt = candle_nn::kv_cache::Cache::new(0, 16);
    prompt.append(&one)?;
    for len in [5; 12].into_iter().chain([9]) {
        let mut cache = prompt.clone();
        for position in 1..len {
            let count = tree.run(position, [&one], |x| {
                cache.append(&x[0])?;
                Ok(vec![cache.current_data()?.unwrap().sum_all()?])
            })?;
            assert_eq!(values(&count[0].lend()?)?, [(position + 1) as f32]);
        }
    }
    Ok(())
}

fn a_closure_may_refill_a_cache_that_has_been_cleared(device: &Device) -> Result<()> {
    let mut tree = Tree::new(device)?;
    for request in 0..4 {
        let (x, mut cache) = (Tensor::new(&[request as f32], device)?, None);
        for _ in 0..8 {
            let sum = tree.run((), [&x], |x| {
                let square = cache.take().map_or_else(|| x[0].sqr(), Ok)?;
                Ok(vec![(&x[0] + &*cache.insert(square))?])
            })?;
            assert_eq!(values(&sum[0].lend()?)?, [(request + request * request) as f32]);
        }
    }
    assert!(tree.stats().replays >= 20, "{:?}", tree.stats());
    Ok(())
}

fn a_swapped_or_replaced_adapter_is_used(device: &Device) -> Result<()> {
    let one = Tensor::new(&[1f32], device)?;
    for (keeps_the_old, calls_each) in [(true, 1), (false, 1), (false, 21)] {
        let (mut tree, mut old) = (Tree::new(device)?, Vec::new());
        for scale in 0..12 {
            let adapter = Tensor::new(&[scale as f32], device)?;
            for _ in 0..calls_each {
                let outputs = tree.run("adapt", [&one], |x| Ok(vec![(&x[0] * &adapter)?]))?;
                assert_eq!(values(&outputs[0].lend()?)?, [scale as f32]);
            }
            old.extend(keeps_the_old.then_some(adapter));
        }
    }
    Ok(())
}

fn each_seed_gives_the_numbers_that_it_gives_uncaptured(device: &Device) -> Result<()> {
    let (mut tree, x) = (Tree::new(device)?, Tensor::zeros(1 << 15, DType::F32, device)?);
    let noise = |x: &Tensor| x.rand_like(0.0, 1.0)? + x.randn_like(0.0, 1.0)?;
    for seed in 0..4 {
        device.set_seed(seed)?;
        let expected = (0..10).map(|_| values(&noise(&x)?)).collect::<Result<Vec<_>>>()?;
        device.set_seed(seed)?;
        for (call, expected) in expected.iter().enumerate() {
            let outputs = tree.run("noise", [&x], |x| Ok(vec![noise(&x[0])?]))?;
            assert!(
                values(&outputs[0].lend()?)? == *expected,
                "seed {seed}, call {call}: {:?}",
                tree.stats()
            );
        }
    }
    Ok(())
}

fn a_late_change_is_an_error_that_shows_the_key(device: &Device) -> Result<()> {
    let (mut tree, x) = (Tree::new(device)?, Tensor::ones((2, 3), DType::F32, device)?);
    let mut run = |scale: f64| {
        values(&tree.run(("scale", 7), [&x], |x| Ok(vec![(&x[0] * scale)?]))?[0].lend()?)
    };
    (0..300).try_for_each(|_| run(1.0).map(drop))?;
    let later = (0..300).map(|_| run(2.0)).collect::<Result<Vec<_>>>();
    match install(device)?.checks() {
        Checks::Full => assert_eq!(later?, [[2.0; 6]; 300]),
        _ => assert_refused(later, "(scale, 7) f32[2, 3]"),
    }
    Ok(())
}
