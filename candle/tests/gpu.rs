//! candle on the hook. These need a GPU, and run in order on one thread because they share its allocator.

#[path = "../examples/llama/model.rs"]
mod model;

use std::sync::Mutex;

use candle_core::cuda::cudarc::driver::{CudaContext, sys};
use candle_core::{DType, Device, Result, Tensor};
use graphpool::report::Coverage;
use graphpool::{Allocator, CaptureOptions, Checks, Error, hook};
use graphpool_candle::{Graphs, Input, Tree, cause};
use libtest_mimic::{Arguments, Trial};
use model::{Config, Llama, Precision, State};

macro_rules! tests {
    ($($name:ident),* $(,)?) => { [$((stringify!($name), $name as fn(&Device, &Allocator) -> Result<()>)),*] };
}

fn main() {
    let plain = tests![
        generation_equals_the_uncaptured_run,
        plans_are_followed_estimated_and_survive_sleep,
        later_tensors_survive_replays,
        a_stashed_tensor_is_reported_at_its_line,
        outputs_are_checked_lent_and_copied,
        a_pageable_upload_is_a_constant_and_a_pinned_one_is_live,
        a_tree_runs_each_call_once,
        a_tree_trains_a_variable,
        what_cannot_be_captured_is_refused,
        tensors_can_be_dropped_anywhere,
        a_created_stream_needs_event_tracking_off,
        a_capture_with_no_pool_gets_the_drivers_memory,
        running_out_of_memory_is_explained,
    ];
    // candle never frees the caches that these make.
    let quantized = tests![quantized_graphs_outlive_their_workspace, reloading_does_not_grow];
    let mut trials = Vec::new();
    for (tests, leaves_nothing) in [(&plain[..], true), (&quantized, false)] {
        for (&(name, test), checks) in
            tests.iter().flat_map(|test| [(test, Checks::Audit), (test, Checks::Full)])
        {
            trials.push(Trial::test(format!("{name}::{checks:?}"), move || {
                let device = Device::new_cuda(0)?;
                let alloc = graphpool_candle::install(&device)?;
                alloc.set_checks(checks);
                test(&device, &alloc)?;
                alloc.verify()?;
                alloc.trim()?;
                assert!(
                    !leaves_nothing || alloc.stats().reserved_bytes == 0,
                    "{}",
                    alloc.retained()?
                );
                Ok(())
            }));
        }
    }
    libtest_mimic::run(&Arguments { test_threads: Some(1), ..Arguments::from_args() }, trials)
        .exit();
}

fn values(tensor: &Tensor) -> Result<Vec<f32>> {
    tensor.flatten_all()?.to_dtype(DType::F32)?.to_vec1()
}

fn small(precision: Precision, device: &Device) -> Result<Llama> {
    Llama::random(Config::new(2, 512), precision, 192, device)
}

fn transient(device: &Device) -> Result<Graphs> {
    Graphs::with_options(device, CaptureOptions::default().transient(true))
}

/// The tokens and the logits of `steps` steps after a prompt.
fn decode(
    model: &Llama,
    state: &State,
    steps: usize,
    step: impl Fn() -> Result<Tensor>,
) -> Result<Vec<f32>> {
    model.prefill(state, &model::prompts(model, &[5, 6, 7], state.tokens.dim(0)?)?)?;
    let mut all = Vec::new();
    for _ in 0..steps {
        all.extend(values(&step()?)?);
        all.extend(values(&state.tokens)?);
    }
    assert!(all.iter().all(|value| value.is_finite()) && all[..8] != all[all.len() / steps..][..8]);
    Ok(all)
}

fn generation_equals_the_uncaptured_run(device: &Device, _: &Allocator) -> Result<()> {
    let (model, graphs) = (small(Precision::Dense(DType::BF16), device)?, transient(device)?);
    let capture = |batch| {
        let state = model.new_state(batch)?;
        graphs
            .capture(format!("batch {batch}"), || model.step(&state))
            .map(|captured| (state, captured))
    };
    for (state, (graph, logits)) in
        [1, 2, 5, 16].map(capture).into_iter().collect::<Result<Vec<_>>>()?
    {
        // A memory node would be a warning.
        assert!(
            graph.audit().is_clean() && graph.audit().coverage == Coverage::Complete,
            "{}",
            graph.audit()
        );
        let replayed = decode(&model, &state, 128, || graph.replay().and_then(|()| logits.lend()))?;
        assert!(
            replayed == decode(&model, &state, 128, || model.step(&state))?,
            "{}",
            graph.name()
        );
    }
    Ok(())
}

fn plans_are_followed_estimated_and_survive_sleep(
    device: &Device,
    alloc: &Allocator,
) -> Result<()> {
    let (model, graphs) = (small(Precision::Dense(DType::BF16), device)?, Graphs::new(device)?);
    let states =
        [8, 256, 64].map(|batch| model.new_state(batch)).into_iter().collect::<Result<Vec<_>>>()?;
    let rehearsals = states
        .iter()
        .map(|state| graphs.rehearse("step", || model.step(state)))
        .collect::<Result<Vec<_>>>()?;
    let estimate = graphs.pool().estimate(&rehearsals).unwrap();
    let capture = |(state, rehearsal)| graphs.capture_rehearsed(rehearsal, || model.step(state));
    let captured = states.iter().zip(&rehearsals).map(capture).collect::<Result<Vec<_>>>()?;
    let stats = graphs.pool().stats();
    assert_eq!(
        (stats.reserved_bytes, stats.planned_captures, stats.strays),
        (estimate.reserved_bytes, 3, 0)
    );

    for (state, (graph, logits)) in states.iter().zip(&captured) {
        let replay = || graph.replay().and_then(|()| logits.lend());
        let expected = decode(&model, state, 2, || model.step(state))?;
        alloc.sleep().unwrap();
        assert!(
            alloc.stats().reserved_bytes == 0
                && matches!(cause(&replay().unwrap_err()), Some(Error::Asleep { .. }))
        );
        alloc.wake().unwrap();
        assert!(decode(&model, state, 2, replay)? == expected);
    }
    Ok(())
}

fn later_tensors_survive_replays(device: &Device, _: &Allocator) -> Result<()> {
    let model = small(Precision::Dense(DType::BF16), device)?;
    let state = model.new_state(4)?;
    let (graph, logits) = Graphs::new(device)?.capture("step", || model.step(&state))?;
    let expected = decode(&model, &state, 2, || model.step(&state))?;
    let per_step = expected.len() / 2;
    model.prefill(&state, &model::prompts(&model, &[5, 6, 7], 4)?)?;

    drop((model, state));
    let later = (0..200)
        .map(|index| Tensor::full(7f32, 1 << (index % 20), device)?.contiguous())
        .collect::<Result<Vec<_>>>()?;
    graph.replay()?;
    assert!(values(&logits.lend()?)? == expected[..per_step - 4]);
    for tensor in later {
        assert!(values(&tensor)?.iter().all(|&value| value == 7.0));
    }
    Ok(())
}

fn a_stashed_tensor_is_reported_at_its_line(device: &Device, _: &Allocator) -> Result<()> {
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

fn outputs_are_checked_lent_and_copied(device: &Device, _: &Allocator) -> Result<()> {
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
    let (lent, copied) = (a.lend()?, a.copy()?);
    second.replay()?;
    assert!(matches!(cause(&a.copy().unwrap_err()), Some(Error::Overwritten(_))));
    assert_eq!(
        (values(&lent)?, values(&copied)?),
        (values(&b.lend()?)?, vec![0., 2., 4., 6., 8., 10.])
    );

    // The loan outlives all else, and a later capture does not mistake its own blocks for it.
    drop((first, second, a, b));
    graphs.capture("third", || x.sqr()?.sqr())?.0.replay()?;
    graphs.pool().trim().unwrap();
    assert_eq!(values(&lent)?, [1., 2., 3., 4., 5., 6.]);

    assert!(graphs.capture("cpu", || x.to_device(&Device::Cpu)).is_err());
    let failed = graphs.capture_warm("own error", || x.matmul(&x)).unwrap_err();
    assert!(cause(&failed).is_none() && failed.to_string().contains("shape mismatch"), "{failed}");
    Ok(())
}

/// A replay uploads what pageable memory held at the capture, but reads pinned memory afresh.
fn a_pageable_upload_is_a_constant_and_a_pinned_one_is_live(
    device: &Device,
    _: &Allocator,
) -> Result<()> {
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
                && upload.to_string().contains(&format!("gpu.rs:{line}")),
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

fn a_tree_runs_each_call_once(device: &Device, _: &Allocator) -> Result<()> {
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

fn a_tree_trains_a_variable(device: &Device, _: &Allocator) -> Result<()> {
    let (mut tree, weight) = (Tree::new(device)?, candle_core::Var::new(&[256f32, 512.0], device)?);
    for _ in 0..8 {
        tree.step();
        tree.run("descend", [Input::fixed(weight.as_tensor()).written()], |x| {
            let gradients = x[0].sqr()?.sum_all()?.backward()?;
            weight
                .set(&(&x[0] - gradients.get(&weight).expect("a gradient") * 0.25)?)
                .map(|()| vec![])
        })?;
    }
    assert_eq!((values(&weight)?, tree.stats().replays), (vec![1.0, 2.0], 5));
    Ok(())
}

fn what_cannot_be_captured_is_refused(device: &Device, alloc: &Allocator) -> Result<()> {
    let (graphs, x) = (Graphs::new(device)?, Tensor::ones(4, DType::F32, device)?);
    assert!(graphs.capture("download", || x.to_vec1::<f32>().map(drop)).is_err());
    let checks = alloc.set_checks(Checks::Off);
    assert!(
        graphs.capture("unaudited", || x.sqr()).unwrap_err().to_string().contains("checks off")
    );
    alloc.set_checks(checks);
    graphs.capture("afterwards", || x.sqr()).map(drop)
}

fn tensors_can_be_dropped_anywhere(device: &Device, alloc: &Allocator) -> Result<()> {
    fn elsewhere<T: Send>(body: impl FnOnce() -> T + Send) -> T {
        std::thread::scope(|scope| scope.spawn(body).join().unwrap())
    }
    thread_local!(static AT_EXIT: std::cell::Cell<Option<Tensor>> = const { std::cell::Cell::new(None) });

    let ones = Tensor::ones((2048, 2048), DType::F32, device)?;
    let slow_sum =
        |x: &Tensor| (0..10).try_fold(x.clone(), |y, _| y.matmul(x)? / 2048.0)?.mean_all();
    for _ in 0..8 {
        // Work that reads it is still queued here when a thread with no context drops it.
        let input = ones.copy()?;
        let mean = slow_sum(&input)?;
        elsewhere(|| drop(input));
        let _over = [ones.zeros_like()?, elsewhere(|| ones.zeros_like())?];
        assert_eq!(values(&mean)?, [1.0]);

        // And here, on a thread that has exited.
        let (input, mean) = elsewhere(|| {
            AT_EXIT.set(Some(ones.copy()?));
            let input = ones.copy()?;
            slow_sum(&input).map(|mean| (input, mean))
        })?;
        drop(input);
        alloc.trim().unwrap();
        let _over = ones.zeros_like()?;
        device.as_cuda_device()?.cuda_stream().context().synchronize().unwrap();
        assert_eq!(values(&mean)?, [1.0]);
    }
    Ok(())
}

fn a_created_stream_needs_event_tracking_off(_: &Device, _: &Allocator) -> Result<()> {
    for tracking in [true, false] {
        let device = Device::new_cuda_with_stream(0)?;
        if !tracking {
            // SAFETY: there is one stream.
            unsafe { device.as_cuda_device()?.disable_event_tracking() };
        }
        let x = Tensor::new(&[3f32], &device)?;
        match Graphs::new(&device)?.capture("square", || x.sqr()) {
            Ok((graph, y)) if !tracking => {
                assert_eq!(values(&graph.replay().and_then(|()| y.lend())?)?, [9.0])
            }
            other => assert!(
                tracking
                    && matches!(cause(other.as_ref().unwrap_err()), Some(Error::EventTracking)),
                "{other:?}"
            ),
        }
    }
    Ok(())
}

fn a_capture_with_no_pool_gets_the_drivers_memory(_: &Device, alloc: &Allocator) -> Result<()> {
    let (stream, before) =
        (CudaContext::new(0).unwrap().per_thread_stream(), alloc.stats().allocations);
    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED).unwrap();
    drop(stream.alloc_zeros::<u8>(100).unwrap());
    stream.end_capture(sys::CUgraphInstantiate_flags(0)).unwrap().unwrap().launch().unwrap();
    stream.synchronize().unwrap();
    assert_eq!(alloc.stats().allocations, before);
    Ok(())
}

fn running_out_of_memory_is_explained(device: &Device, alloc: &Allocator) -> Result<()> {
    let (graphs, huge) = (Graphs::new(device)?, || Tensor::zeros(1 << 28, DType::F32, device));
    alloc.set_limit(Some(1 << 29));
    let (uncaptured, explanation, captured) =
        (huge(), hook::take_error(), graphs.capture_warm("huge", huge));
    alloc.set_limit(None);
    assert!(uncaptured.unwrap_err().to_string().contains("OUT_OF_MEMORY"));
    assert!(matches!(explanation, Some(Error::OutOfMemory(_))));
    assert!(matches!(cause(&captured.unwrap_err()), Some(Error::OutOfMemory(_))));
    Ok(())
}

fn quantized_graphs_outlive_their_workspace(device: &Device, _: &Allocator) -> Result<()> {
    let (model, graphs, mut all) =
        (small(Precision::Quantized, device)?, transient(device)?, Vec::new());
    for batch in 1..=30 {
        let state = model.new_state(batch)?;
        let (graph, logits) = graphs.capture(format!("batch {batch}"), || model.step(&state))?;
        assert!(graph.audit().is_clean(), "{}", graph.audit());
        all.push((state, graph, logits));
    }
    model.prefill(&model.new_state(32)?, &model::prompts(&model, &[1; 100], 32)?)?;
    assert!(all[0].1.pins().iter().any(|pin| pin.dropped), "candle has replaced its workspace");
    let later = (0..100)
        .map(|index| Tensor::ones(1 << (8 + index % 10), DType::U8, device))
        .collect::<Result<Vec<_>>>()?;

    for (state, graph, logits) in &all {
        let replayed = decode(&model, state, 4, || graph.replay().and_then(|()| logits.lend()))?;
        assert!(replayed == decode(&model, state, 4, || model.step(state))?, "{}", graph.name());
    }
    for tensor in later {
        assert!(values(&tensor)?.iter().all(|&value| value == 1.0));
    }
    Ok(())
}

fn reloading_does_not_grow(device: &Device, alloc: &Allocator) -> Result<()> {
    let mut sizes = Vec::new();
    for _ in 0..10 {
        {
            let (model, graphs) = (small(Precision::Quantized, device)?, transient(device)?);
            for state in [model.new_state(1)?, model.new_state(20)?] {
                graphs.capture("step", || model.step(&state))?.0.replay()?;
            }
        }
        alloc.trim().unwrap();
        sizes.push((
            alloc.stats().allocated_bytes,
            alloc.stats().reserved_bytes,
            alloc.device().free_bytes().unwrap(),
        ));
    }
    assert!(
        sizes[1..].iter().all(|&(live, reserved, free)| live == sizes[0].0
            && reserved <= sizes[0].1
            && free >= sizes[1].2),
        "{sizes:?}"
    );
    Ok(())
}
