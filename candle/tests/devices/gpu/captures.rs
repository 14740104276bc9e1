//! `Graphs`: what a capture keeps, undoes and refuses.

use std::sync::Mutex;

use candle_core::{DType, Device, Result, Tensor, Var};
use candle_nn::Optimizer;
use graphpool::report::Coverage;
use graphpool::{Checks, Error};
use graphpool_candle::{AdamW, Graphs, cause, install};

use super::transient;
use crate::common::steps::Steps;
use crate::common::training::{Transformer, rate};
use crate::common::{assert_close, assert_refused, values};
use crate::serving::model;
use crate::training::{STEPS, train};

crate::tests![
    generation_equals_the_uncaptured_run,
    plans_are_followed_estimated_and_survive_sleep,
    a_stashed_tensor_is_reported_at_its_line,
    outputs_are_checked_and_only_a_live_view_changes,
    a_capture_follows_a_live_view_and_refuses_a_loan,
    a_pageable_upload_is_a_constant_and_a_pinned_one_is_live,
    what_cannot_be_captured_is_refused,
    a_capture_leaves_older_tensors_as_they_were,
    candles_optimizers_are_refused_before_any_update,
    our_adamw_trains_from_one_graph,
    a_replaced_tensor_ends_the_replays,
    a_new_seed_ends_the_replays_that_draw,
];

/// The logits of the first `count` steps.
fn decode(
    steps: &mut Steps,
    count: usize,
    step: impl Fn(&Steps) -> Result<Tensor>,
) -> Result<Vec<f32>> {
    steps.restart()?;
    let mut all = Vec::new();
    for _ in 0..count {
        all.extend(values(&step(steps)?)?);
        steps.advance()?;
    }
    assert!(all.iter().all(|value| value.is_finite()));
    assert_ne!(all[..8], all[all.len() / count..][..8]);
    Ok(all)
}

fn generation_equals_the_uncaptured_run(device: &Device) -> Result<()> {
    let (model, graphs) = (model(DType::BF16, device)?, transient(device)?);
    let capture = |batch| {
        let steps = Steps::new(&model, batch)?;
        graphs.capture(format!("batch {batch}"), || steps.step()).map(|captured| (steps, captured))
    };
    for (mut steps, (graph, logits)) in
        [1, 2, 5, 16].map(capture).into_iter().collect::<Result<Vec<_>>>()?
    {
        // A memory node would be a warning.
        let audit = graph.audit();
        assert!(audit.is_clean() && audit.coverage == Coverage::Complete, "{audit}");
        let replayed = decode(&mut steps, 100, |_| graph.replay().and_then(|()| logits.lend()))?;
        assert!(replayed == decode(&mut steps, 100, Steps::step)?, "{}", graph.name());
    }
    Ok(())
}

fn plans_are_followed_estimated_and_survive_sleep(device: &Device) -> Result<()> {
    let (model, graphs, alloc) =
        (model(DType::BF16, device)?, Graphs::new(device)?, install(device)?);
    let mut all = [8, 256, 64]
        .map(|batch| Steps::new(&model, batch))
        .into_iter()
        .collect::<Result<Vec<_>>>()?;
    let rehearsals = all
        .iter()
        .map(|steps| graphs.rehearse("step", || steps.step()))
        .collect::<Result<Vec<_>>>()?;
    let estimate = graphs.pool().estimate(&rehearsals).unwrap();
    let capture =
        |(steps, rehearsal): (&Steps, _)| graphs.capture_rehearsed(rehearsal, || steps.step());
    let captured = all.iter().zip(&rehearsals).map(capture).collect::<Result<Vec<_>>>()?;
    let stats = graphs.pool().stats();
    assert_eq!(
        (stats.reserved_bytes, stats.planned_captures, stats.strays),
        (estimate.reserved_bytes, 3, 0)
    );

    for (steps, (graph, logits)) in all.iter_mut().zip(&captured) {
        let replay = || graph.replay().and_then(|()| logits.lend());
        let expected = decode(steps, 2, Steps::step)?;
        alloc.sleep().unwrap();
        assert_eq!(alloc.stats().reserved_bytes, 0);
        assert!(matches!(cause(&replay().unwrap_err()), Some(Error::Asleep { .. })));
        alloc.wake().unwrap();
        assert!(decode(steps, 2, |_| replay())? == expected);
    }
    Ok(())
}

fn a_stashed_tensor_is_reported_at_its_line(device: &Device) -> Result<()> {
    static STASH: Mutex<Option<Tensor>> = Mutex::new(None);
    let (graphs, x) = (Graphs::new(device)?, Tensor::ones(1000, DType::F32, device)?);
    let line = line!() + 2;
    let result = graphs.capture("stash", || {
        let squared = x.sqr()?;
        *STASH.lock().unwrap() = Some(squared.clone());
        squared.exp()
    });
    STASH.lock().unwrap().take();
    let error = result.unwrap_err();
    let Some(Error::Leak(report)) = cause(&error) else { panic!("{error}") };
    let [block] = &report.unaccounted[..] else { panic!("{error}") };
    assert!(
        block.bytes == 4000 && block.place().0.ends_with(file!()) && block.place().1 == line,
        "{error}"
    );
    graphs.capture("again", || x.sqr()).map(drop)
}

fn outputs_are_checked_and_only_a_live_view_changes(device: &Device) -> Result<()> {
    let (graphs, x) = (transient(device)?, Tensor::arange(0f32, 6.0, device)?.reshape((2, 3))?);
    let (first, (a, views)) = graphs.capture("first", || {
        let doubled = (&x * 2.0)?;
        Ok((doubled.clone(), vec![doubled.get(1)?, doubled.t()?, x.clone(), x.narrow(0, 0, 0)?]))
    })?;
    let (second, b) = graphs.capture("second", || &x + 1.0)?;
    assert!(matches!(cause(&a.lend().unwrap_err()), Some(Error::Unwritten { .. })));

    first.replay()?;
    let views = views.iter().map(|view| values(&view.lend()?)).collect::<Result<Vec<_>>>()?;
    assert_eq!(
        views,
        [&[6., 8., 10.][..], &[0., 6., 2., 8., 4., 10.], &[0., 1., 2., 3., 4., 5.], &[]]
    );
    let (live, lent, copied) = (a.live_view()?, a.lend()?, a.copy()?);
    second.replay()?;
    assert!(matches!(cause(&a.copy().unwrap_err()), Some(Error::Overwritten(_))));
    assert_refused(a.lend(), "allocated through the hook");
    assert_refused(a.lend(), concat!("the closure is given at ", file!()));
    assert_eq!([values(&lent)?, values(&copied)?], [[0., 2., 4., 6., 8., 10.]; 2]);
    assert_eq!(values(&live)?, values(&b.lend()?)?);

    // The view outlives all else, and a later capture does not mistake its own blocks for it.
    drop((first, second, a, b));
    graphs.capture("third", || x.sqr()?.sqr())?.0.replay()?;
    graphs.pool().trim().unwrap();
    assert_eq!(values(&live)?, [1., 2., 3., 4., 5., 6.]);

    assert!(graphs.capture("cpu", || x.to_device(&Device::Cpu)).is_err());
    let failed = graphs.capture_warm("own error", || x.matmul(&x)).unwrap_err();
    assert!(cause(&failed).is_none() && failed.to_string().contains("shape mismatch"), "{failed}");
    Ok(())
}

fn a_capture_follows_a_live_view_and_refuses_a_loan(device: &Device) -> Result<()> {
    let (graphs, x) = (Graphs::new(device)?, Tensor::new(&[1f32], device)?);
    let (first, doubled) = graphs.capture("first", || &x * 2.0)?;
    first.replay()?;
    let (lent, live) = (doubled.lend()?, doubled.live_view()?);
    assert_refused(graphs.capture("lent", || &lent + 1.0), "live_view");
    let (second, sum) = graphs.capture("live", || &live + 1.0)?;
    x.slice_set(&Tensor::new(&[5f32], device)?, 0, 0)?;
    first.replay().and_then(|()| second.replay())?;
    assert_eq!([values(&lent)?, values(&sum.lend()?)?], [[2.0], [11.0]]);
    Ok(())
}

/// A replay uploads what pageable memory held at the capture, but reads pinned memory afresh.
fn a_pageable_upload_is_a_constant_and_a_pinned_one_is_live(device: &Device) -> Result<()> {
    let graphs = Graphs::new(device)?;
    for len in [3, 100_000] {
        let line = line!() + 1;
        let upload = || Tensor::from_vec(vec![7f32; len], len, device);
        let (graph, output) = graphs.capture("pageable", || upload()?.sqr())?;
        let _over = std::hint::black_box([vec![9f32; len], vec![9f32; len]]);
        graph.replay()?;
        assert_eq!(values(&output.lend()?)?, vec![49.0; len]);
        let [upload] = &graph.uploads()[..] else { panic!("{:?}", graph.uploads()) };
        assert!(
            upload.bytes == 4 * len as u64
                && upload.to_string().contains(&format!("captures.rs:{line}")),
            "{upload}"
        );
        assert!(graph.audit().is_clean());
    }

    let stream = device.as_cuda_device()?.cuda_stream();
    // SAFETY: it is written before it is read.
    let mut pinned = unsafe { stream.context().alloc_pinned::<f32>(1) }.unwrap();
    let mut target = stream.alloc_zeros::<f32>(1).unwrap();
    let host = pinned.as_mut_slice().unwrap();
    let (graph, ()) = graphs.capture_warm("pinned", || {
        stream.memcpy_htod(host, &mut target).map_err(candle_core::Error::wrap)
    })?;
    assert!(graph.uploads().is_empty());
    for value in [1.0, 2.0] {
        host[0] = value;
        graph.replay()?;
        assert_eq!(stream.clone_dtoh(&target).unwrap(), [value]);
    }
    Ok(())
}

fn what_cannot_be_captured_is_refused(device: &Device) -> Result<()> {
    let alloc = install(device)?;
    let (graphs, x) = (Graphs::new(device)?, Tensor::ones(4, DType::F32, device)?);
    let line = format!("{}:{}", file!(), line!() + 1);
    let download = || graphs.capture("download", || x.sum_all()?.to_scalar::<f32>().map(drop));
    assert_refused(download(), "return the tensor and read it afterwards");
    assert_refused(download(), &line);
    assert_refused(graphs.capture("wait", || device.synchronize()), "waits for the device");
    assert_refused(graphs.capture("seed", || device.set_seed(1)), "set_seed");
    let mut scale = 1.0;
    let rising = || {
        scale += 1.0;
        &x * scale
    };
    assert_refused(graphs.capture("rising", rising), "pass the value in a tensor");
    let checks = alloc.set_checks(Checks::Off);
    assert!(
        graphs.capture("unaudited", || x.sqr()).unwrap_err().to_string().contains("checks off")
    );
    alloc.set_checks(checks);
    graphs.capture("afterwards", || x.sqr()).map(drop)
}

fn a_capture_leaves_older_tensors_as_they_were(device: &Device) -> Result<()> {
    let [count, scattered] = [(); 2].map(|()| Tensor::zeros(2, DType::F32, device).unwrap());
    let (index, one) = (Tensor::new(&[1u32], device)?, Tensor::new(&[1f32], device)?);
    let (graph, ()) = Graphs::new(device)?.capture("count", || {
        count.slice_set(&(&count + 1.0)?, 0, 0)?;
        scattered.scatter_add_set(&index, &one, 0)
    })?;
    for replays in [0.0, 1.0, 2.0] {
        assert_eq!([values(&count)?, values(&scattered)?], [[replays; 2], [0.0, replays]]);
        graph.replay()?;
    }
    Ok(())
}

fn candles_optimizers_are_refused_before_any_update(device: &Device) -> Result<()> {
    let (graphs, weight) = (Graphs::new(device)?, Var::new(&[1f32, 2.0], device)?);
    let mut adam = candle_nn::AdamW::new_lr(vec![weight.clone()], 0.1)?;
    let mut sgd = candle_nn::SGD::new(vec![weight.clone()], 0.1)?;
    let loss = || weight.sqr()?.sum_all();
    assert_refused(
        graphs.capture("adam", || adam.backward_step(&loss()?)),
        "graphpool_candle::AdamW",
    );
    assert_refused(graphs.capture("sgd", || sgd.backward_step(&loss()?)), "sets a `Var`");

    let (forward, output) = graphs.capture("forward", loss)?;
    forward.replay()?;
    assert_refused(sgd.backward_step(&output.lend()?), "in one closure");
    assert_eq!(values(&weight)?, [1.0, 2.0]);
    Ok(())
}

fn our_adamw_trains_from_one_graph(device: &Device) -> Result<()> {
    let model = Transformer::new(1, 16, 8, device)?;
    let (mut optimizer, batch) = (AdamW::new_lr(model.variables(), 0.01)?, model.batch(0, 4)?);
    let (graph, loss) = Graphs::new(device)?.capture("train", || {
        let loss = model.loss(&batch)?;
        optimizer.backward_step(&loss).map(|()| loss)
    })?;
    let mut losses = Vec::new();
    for step in 0..STEPS {
        optimizer.set_learning_rate(rate(0.01, step, STEPS));
        batch.slice_set(&model.batch(step, 4)?, 0, 0)?;
        graph.replay()?;
        losses.extend(values(&loss.lend()?)?);
    }
    let stock = train(device, None, None, |all| candle_nn::AdamW::new_lr(all, 0.01))?;
    assert_close(&losses, &stock[..STEPS], 1e-4);
    assert_eq!(optimizer.steps()?, STEPS as u64);
    Ok(())
}

fn a_replaced_tensor_ends_the_replays(device: &Device) -> Result<()> {
    let line = format!("{}:{}", file!(), line!() + 2);
    let mut cached = Tensor::new(&[3f32], device)?;
    let (mut graph, square) = Graphs::new(device)?.capture("square", || cached.sqr())?;
    graph.replay()?;
    cached = Tensor::new(&[4f32], device)?;
    assert_refused(graph.replay(), "slice_set");
    assert_refused(graph.replay(), &line);

    graph.allow_dropped_tensors();
    let later =
        (0..200).map(|index| cached.repeat(1 << (index % 10))).collect::<Result<Vec<_>>>()?;
    graph.replay()?;
    assert_eq!(values(&square.lend()?)?, [9.0]);
    assert_eq!(values(&Tensor::cat(&later, 0)?.min_all()?)?, [4.0]);
    Ok(())
}

fn a_new_seed_ends_the_replays_that_draw(device: &Device) -> Result<()> {
    let (graphs, x) = (Graphs::new(device)?, Tensor::ones(1 << 15, DType::F32, device)?);
    let (drawing, noise) = graphs.capture("noise", || x.rand_like(0.0, 1.0))?;
    let (other, _) = graphs.capture("square", || x.sqr())?;
    let draw = || drawing.replay().and_then(|()| values(&noise.lend()?));
    assert_ne!(draw()?, draw()?);
    device.set_seed(1)?;
    assert_refused(draw(), "seed");
    other.replay()
}
