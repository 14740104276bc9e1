//! The buffers that the body of a conditional node uses.
//!
//! The host device has no such node. There a body is what the allocator sees of one: a second capture, with no
//! pool, on the thread of the first.

use std::ptr::{null, null_mut};

use cudarc::driver::{CudaContext, sys};
use graphpool::{CaptureMode, Checks, Result, Stream};

use crate::rig::*;

const LEVELS: [Checks; 3] = [Checks::Off, Checks::Audit, Checks::Full];

/// Adds a node whose condition always holds to the rig's capture, and has `queue` capture its body on `body`.
fn conditional<T>(rig: &Rig, body: &Stream, queue: impl FnOnce() -> Result<T>) -> Result<T> {
    if rig.device.is_host() {
        body.begin_capture(CaptureMode::Relaxed)?;
        let result = queue();
        return body.end_capture().and(result);
    }
    let raw = body.cu_stream().unwrap();
    let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: the stream is live, and the enclosing graph owns the body's.
    unsafe { sys::cuStreamBeginCaptureToGraph(raw, add_node(rig), null(), null(), 0, mode) }
        .result()
        .unwrap();
    let result = queue();
    // SAFETY: as above.
    unsafe { sys::cuStreamEndCapture(raw, &mut null_mut()) }.result().unwrap();
    result
}

/// Gives the graph of the new node's body.
fn add_node(rig: &Rig) -> sys::CUgraph {
    let stream = rig.stream.cu_stream().unwrap();
    let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    let mut context = null_mut();
    let mut graph = null_mut();
    let mut earlier = null();
    let mut edges = null();
    let mut count = 0;
    let mut condition = 0;
    let mut node = null_mut();
    // SAFETY: the stream is capturing, the results outlive the calls, and `parameters` is as long as a
    // `CUgraphNodeParams`.
    unsafe {
        sys::cuCtxGetCurrent(&mut context).result().unwrap();
        sys::cuStreamGetCaptureInfo_v3(
            stream,
            &mut status,
            null_mut(),
            &mut graph,
            &mut earlier,
            &mut edges,
            &mut count,
        )
        .result()
        .unwrap();
        // Each launch sets the condition to 1.
        sys::cuGraphConditionalHandleCreate(&mut condition, graph, context, 1, 1).result().unwrap();
        let mut parameters = [0u64; 32];
        // A conditional node, its condition, an `if` with one body, a place for that body, and its context.
        parameters[..6].copy_from_slice(&[13, 0, condition, 1 << 32, 0, context as u64]);
        sys::cuGraphAddNode_v2(
            &mut node,
            graph,
            earlier,
            edges,
            count,
            parameters.as_mut_ptr().cast(),
        )
        .result()
        .unwrap();
        sys::cuStreamUpdateCaptureDependencies_v2(stream, &mut node, null(), 1, 1)
            .result()
            .unwrap();
        *(parameters[4] as *const sys::CUgraph)
    }
}

fn body_stream(rig: &Rig) -> Stream {
    if !rig.device.is_host() {
        CudaContext::new(0).unwrap().bind_to_thread().unwrap();
    }
    rig.new_stream()
}

suite! {
    fn what_a_body_uses_is_kept_at_every_level(rig: &Rig) {
        let body = body_stream(rig);
        for checks in LEVELS {
            rig.alloc.set_checks(checks);
            let input = rig.filled(KIB, 7);
            let (graph, output) = rig.alloc.private_pool().capture(&rig.stream, |_| {
                let output = rig.filled(KIB, 0);
                let scratch = rig.buffer(KIB);
                let used = span(&scratch);
                conditional(rig, &body, || {
                    scratch.copy_from(&body, &input)?;
                    output.copy_from(&body, &scratch)?;
                    drop(scratch);
                    assert!(!overlap(&span(&rig.buffer(KIB)), &used), "{checks:?}");
                    Ok(())
                })?;
                Ok(output)
            }).unwrap();
            assert!(graph.is_pinning(&input), "{checks:?}");

            drop(input);
            let _over = rig.filled(KIB, 9);
            graph.replay(&rig.stream).unwrap();
            if !rig.device.is_host() {
                assert_holds(&output, &rig.stream, 7);
                assert_eq!(graph.audit().unread.len(), usize::from(checks != Checks::Off));
            }
            rig.stream.synchronize().unwrap();
        }
    }

    fn a_block_of_the_bodys_stream_is_kept_if_it_is_dropped_in_the_body(rig: &Rig) {
        let body = body_stream(rig);
        for checks in LEVELS {
            rig.alloc.set_checks(checks);
            let scratch = rig.alloc.allocate(KIB, &body).unwrap();
            let used = span(&scratch);
            let (graph, ()) = rig.alloc.private_pool().capture(&rig.stream, |_| {
                conditional(rig, &body, || {
                    rig.spin(&body, 1);
                    drop(scratch);
                    Ok(())
                })
            }).unwrap();
            // The host device's graph has no conditional node, so there an audit finds the block unused.
            if checks == Checks::Off || !rig.device.is_host() {
                assert!(graph.pins().iter().any(|pin| pin.block.address == used.start), "{checks:?}");
            }
        }
    }

    fn scratch_that_is_allocated_in_a_body_is_kept_or_refused(rig: &Rig) {
        let body = body_stream(rig);
        for checks in LEVELS {
            rig.alloc.set_checks(checks);
            let mut used = None;
            let (_graph, ()) = rig.alloc.private_pool().capture(&rig.stream, |_| {
                conditional(rig, &body, || {
                    rig.spin(&body, 1);
                    match rig.alloc.allocate(KIB, &body) {
                        Ok(scratch) => {
                            scratch.fill(&body, 1)?;
                            used = Some(span(&scratch));
                        }
                        Err(error) => assert!(error.to_string().contains("attach"), "{error}"),
                    }
                    Ok(())
                })
            }).unwrap();
            let later = rig.alloc.allocate(KIB, &body).unwrap();
            assert!(used.is_none_or(|used| !overlap(&span(&later), &used)), "{checks:?}");
        }
    }
}
