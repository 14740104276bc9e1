//! Pools behind the caller's own captures.

use graphpool::{CaptureMode, RawGraph, Stream};

use crate::rig::*;

fn launch(graph: &RawGraph, stream: &Stream) {
    // SAFETY: the graphs here use only memory that their pool keeps for them.
    unsafe { graph.launch(stream) }.unwrap();
}

suite! {
    fn the_callers_graph_holds_its_memory_until_its_last_launch_ends(rig: &Rig) {
        let (input, result) = (rig.filled(2 * MIB, 1), rig.buffer(2 * MIB));
        let pool = rig.alloc.private_pool();
        rig.stream.begin_capture(CaptureMode::Global).unwrap();
        let attachment = pool.attach(&rig.stream).unwrap();
        rig.stall(&rig.stream);
        result.copy_from(&rig.stream, &rig.copy_on(&rig.stream, &input)).unwrap();
        let graph = rig.stream.end_capture().unwrap();
        attachment.finish(&()).unwrap();

        drop((pool, input));
        assert_eq!(rig.trimmed(), 6 * MIB);
        let elsewhere = rig.new_stream();
        launch(&graph, &elsewhere);
        drop(graph);
        rig.alloc.trim().unwrap();
        assert_holds(&result, &elsewhere, 1);
        eventually("the graph's memory is released", || rig.trimmed() == 2 * MIB);
    }

    fn finish_runs_the_leak_check_before_or_after_the_capture_ends(rig: &Rig) {
        for end_first in [true, false] {
            rig.stream.begin_capture(CaptureMode::ThreadLocal).unwrap();
            let attachment = rig.pool.attach(&rig.stream).unwrap();
            let (output, workspace) = (rig.filled(KIB, 1), rig.filled(KIB, 2));
            let graph = end_first.then(|| rig.stream.end_capture().unwrap());
            let report = leak(attachment.finish(&output));
            let graph = graph.unwrap_or_else(|| rig.stream.end_capture().unwrap());
            assert_eq!(report.unaccounted[0].address, workspace.address());

            // The graph is the caller's, so even after a failed check it has to be safe to launch.
            drop(workspace);
            rig.alloc.trim().unwrap();
            launch(&graph, &rig.stream);
            assert_holds(&output, &rig.stream, 1);
        }
    }

    fn a_dropped_attachment_frees_the_pool_and_protects_the_graph(rig: &Rig) {
        rig.stream.begin_capture(CaptureMode::ThreadLocal).unwrap();
        let attachment = rig.pool.attach(&rig.stream).unwrap();
        drop((rig.filled(4 * MIB, 1), attachment));
        let graph = rig.stream.end_capture().unwrap();
        assert_eq!(rig.trimmed(), 4 * MIB);
        launch(&graph, &rig.stream);
        rig.stream.synchronize().unwrap();
        rig.pool.capture(&rig.stream, |_| Ok(())).unwrap();
    }

    fn a_capture_begun_on_our_stream_can_still_release_its_cache(rig: &Rig) {
        rig.alloc.set_limit(Some(16 * MIB as u64));
        drop(rig.filled(16 * MIB, 1));
        rig.stream.begin_capture(CaptureMode::Global).unwrap();
        let attachment = rig.pool.attach(&rig.stream).unwrap();
        let output = rig.filled(16 * MIB, 2);
        launch(&rig.stream.end_capture().unwrap(), &rig.stream);
        attachment.finish(&output).unwrap();
        assert_holds(&output, &rig.stream, 2);
    }

    fn slow_paths_leave_alone_a_stream_that_a_capture_has_drawn_in(rig: &Rig) {
        let (state, origin, other) = (rig.filled(KIB, 1), rig.new_stream(), rig.new_stream());
        let pending = rig.alloc.allocate(8 * MIB, &other).unwrap();
        drop(rig.buffer(8 * MIB));
        pending.address_on(&rig.stream).unwrap();

        origin.begin_capture(CaptureMode::Global).unwrap();
        rig.stream.wait_for(&origin).unwrap();
        state.fill(&rig.stream, 2).unwrap();
        drop(pending);
        // Neither 8 MiB block can be shown to be idle while the stream is capturing.
        assert_eq!(rig.trimmed(), 18 * MIB);
        rig.alloc.set_limit(Some(18 * MIB as u64));
        assert!(out_of_memory(rig.alloc.allocate(8 * MIB, &other)).hidden_by_capture);
        origin.wait_for(&rig.stream).unwrap();
        launch(&origin.end_capture().unwrap(), &rig.stream);
        assert_holds(&state, &rig.stream, 2);
    }

    fn an_output_waits_for_its_own_stream_without_being_told(rig: &Rig) {
        rig.stream.begin_capture(CaptureMode::ThreadLocal).unwrap();
        let attachment = rig.pool.attach(&rig.stream).unwrap();
        let output = rig.buffer(KIB);
        drop(rig.stream.end_capture().unwrap());
        attachment.finish(&output).unwrap();
        drop(output);
        assert_eq!(rig.pool.stats().pending_bytes, KIB as u64);
        rig.pool.check_live([]).unwrap();
    }
}
