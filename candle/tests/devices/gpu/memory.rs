//! candle's streams and memory on the hook.

use candle_core::cuda::cudarc::driver::{CudaContext, sys};
use candle_core::{DType, Device, Result, Tensor};
use graphpool::{Error, hook};
use graphpool_candle::llama::Request;
use graphpool_candle::{Graphs, cause, install};

use crate::common::stock::VOCABULARY;
use crate::common::{tokens, values};
use crate::serving::{engine, serve};

crate::tests![
    a_created_stream_needs_event_tracking_off,
    a_capture_with_no_pool_gets_the_drivers_memory,
    running_out_of_memory_is_explained,
    an_engine_loses_no_token_for_want_of_memory,
];

fn a_created_stream_needs_event_tracking_off(_: &Device) -> Result<()> {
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

fn a_capture_with_no_pool_gets_the_drivers_memory(device: &Device) -> Result<()> {
    let alloc = install(device)?;
    let (stream, before) =
        (CudaContext::new(0).unwrap().per_thread_stream(), alloc.stats().allocations);
    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED).unwrap();
    drop(stream.alloc_zeros::<u8>(100).unwrap());
    stream.end_capture(sys::CUgraphInstantiate_flags(0)).unwrap().unwrap().launch().unwrap();
    stream.synchronize().unwrap();
    assert_eq!(alloc.stats().allocations, before);
    Ok(())
}

fn running_out_of_memory_is_explained(device: &Device) -> Result<()> {
    let alloc = install(device)?;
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

fn an_engine_loses_no_token_for_want_of_memory(device: &Device) -> Result<()> {
    let request = Request::new(tokens(0, 250, VOCABULARY), 30);
    let (expected, _) = serve(&mut engine(2, device)?, std::slice::from_ref(&request))?.remove(0);
    let (alloc, mut engine) = (install(device)?, engine(2, device)?);
    let (mut chosen, mut failures) = (Vec::new(), 0);
    engine.submit(request)?;
    for step in 0..100 {
        alloc.trim().unwrap();
        alloc.set_limit((step % 2 == 0).then_some(0));
        let events = engine.step();
        alloc.set_limit(None);
        match events {
            Ok(events) => chosen.extend(events.iter().map(|event| event.token)),
            Err(_) => failures += 1,
        }
    }
    assert!(engine.is_idle() && failures > 0, "{failures} failures in {engine:?}");
    assert_eq!(chosen, expected);
    Ok(())
}
