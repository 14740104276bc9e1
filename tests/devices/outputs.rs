//! Outputs, held and transient, and the check on each use.

use graphpool::{Buffer, CaptureOptions, Error, Graph};

use crate::rig::*;

fn capture(
    rig: &Rig,
    name: &str,
    transient: bool,
    body: impl FnOnce() -> Buffer,
) -> (Graph, Buffer) {
    let options = CaptureOptions::default().name(name).transient(transient);
    rig.pool.capture_with(&rig.stream, options, |_| Ok(body())).unwrap()
}

suite! {
    fn either_kind_starts_unwritten(rig: &Rig) {
        for transient in [false, true] {
            let (graph, output) = capture(rig, "a", transient, || rig.filled(KIB, 1));
            assert!(matches!(output.read::<u8>(&rig.stream), Err(Error::Unwritten { graph, .. }) if graph == "a"));
            graph.replay(&rig.stream).unwrap();
            assert_holds(&output, &rig.stream, 1);
        }
    }

    fn a_transient_output_is_stale_from_another_graphs_replay_until_its_own(rig: &Rig) {
        let (a, output) = capture(rig, "a", true, || rig.filled(KIB, 1));
        let (b, _other) = capture(rig, "b", true, || rig.filled(KIB, 2));
        let view = output.view(8..16).unwrap();
        for round in 0..3 {
            a.replay(&rig.stream).unwrap();
            assert_holds(&view, &rig.stream, 1);
            let copy = rig.alloc.copy_out(&output, &rig.stream).unwrap();
            b.replay(&rig.stream).unwrap();

            let report = overwritten(output.read::<u8>(&rig.stream));
            assert_eq!((report.written, report.by.number, &*report.by.graph), (2 * round + 1, 2 * round + 2, "b"));
            overwritten(view.fill(&rig.stream, 0));
            overwritten(rig.alloc.copy_out(&output, &rig.stream));
            assert_holds(&copy, &rig.stream, 1);
        }
    }

    fn transient_outputs_overlay_each_other(rig: &Rig) {
        let graphs = [4, 3, 2, 1].map(|gibibytes| capture(rig, "g", true, || {
            let output = rig.buffer(gibibytes << 30);
            output.view(0..8).unwrap().fill(&rig.stream, gibibytes as u8).unwrap();
            output.view(0..8).unwrap()
        }));
        assert_eq!((rig.reserved(), rig.pool.stats().live_blocks), (4 << 30, 0));
        graphs.iter().for_each(|(graph, _)| graph.replay(&rig.stream).unwrap());
        assert_holds(&graphs[3].1, &rig.stream, 1);
        overwritten(graphs[0].1.read::<u8>(&rig.stream));
    }

    fn a_held_output_is_avoided_by_later_graphs_and_checked_against_earlier_ones(rig: &Rig) {
        let (earlier, _) = capture(rig, "earlier", false, || rig.filled(KIB, 1));
        let (own, output) = capture(rig, "own", false, || rig.filled(KIB, 2));
        let (later, _) = capture(rig, "later", false, || rig.filled(KIB, 3));
        own.replay(&rig.stream).unwrap();
        later.replay(&rig.stream).unwrap();
        assert_holds(&output, &rig.stream, 2);
        earlier.replay(&rig.stream).unwrap();
        assert_eq!(&*overwritten(output.read::<u8>(&rig.stream)).by.graph, "earlier");
    }

    fn the_culprit_is_named_after_it_has_been_dropped(rig: &Rig) {
        let (a, output) = capture(rig, "a", true, || rig.filled(KIB, 1));
        let (b, other) = capture(rig, "b", true, || rig.filled(KIB, 2));
        a.replay(&rig.stream).unwrap();
        b.replay(&rig.stream).unwrap();
        drop((a, b));
        assert_eq!(rig.trimmed(), 2 * MIB);
        assert_eq!(&*overwritten(output.read::<u8>(&rig.stream)).by.graph, "b");
        assert_holds(&other, &rig.stream, 2);
    }

    fn the_millionth_replay_is_checked_like_the_second(rig: &Rig) {
        let (a, output) = capture(rig, "a", true, || rig.buffer(KIB));
        let (b, _) = capture(rig, "b", true, || rig.buffer(KIB));
        for replay in 1..1_000_000 {
            a.replay(&rig.stream).unwrap();
            if replay % 4096 == 0 {
                rig.stream.synchronize().unwrap();
            }
        }
        output.address_on(&rig.stream).unwrap();
        b.replay(&rig.stream).unwrap();
        assert_eq!(overwritten(output.address_on(&rig.stream)).by.number, 1_000_000);
    }

    fn a_graph_keeps_no_output_alive(rig: &Rig) {
        for transient in [false, true] {
            let (_graph, output) = capture(rig, "a", transient, || rig.filled(KIB, 1));
            let (weak, view) = (output.downgrade(), output.view(0..0).unwrap());
            drop(output);
            assert!(weak.upgrade().is_some());
            drop(view);
            assert!(weak.upgrade().is_none());
        }
    }

    fn a_graph_will_not_replay_on_an_input_that_is_unwritten_or_overwritten(rig: &Rig) {
        let (forward, saved) = capture(rig, "forward", false, || rig.filled(KIB, 1));
        let (backward, gradient) = capture(rig, "backward", false, || rig.copy_on(&rig.stream, &{ saved }));
        // This takes the bytes that `backward` has freed.
        let (update, _) = capture(rig, "update", false, || rig.filled(KIB, 2));
        assert!(matches!(backward.replay(&rig.stream), Err(Error::Unwritten { graph, .. }) if graph == "forward"));

        [&forward, &backward, &update].iter().for_each(|graph| graph.replay(&rig.stream).unwrap());
        let report = overwritten(backward.replay(&rig.stream));
        assert_eq!((report.reader.as_deref(), &*report.by.graph), (Some("backward"), "update"));
        assert_holds(&gradient, &rig.stream, 1);
    }

    fn a_capture_keeps_off_a_transient_output_that_it_reads(rig: &Rig) {
        let (first, input) = capture(rig, "first", true, || rig.filled(KIB, 1));
        let too_late = rig.pool.capture(&rig.stream, |_| rig.buffer(KIB).copy_from(&rig.stream, &input));
        assert!(matches!(too_late, Err(Error::InputReused { .. })));

        let (second, copy) = capture(rig, "second", true, || {
            input.address_on(&rig.stream).unwrap();
            rig.scratch(4 * KIB).unwrap();
            rig.copy_on(&rig.stream, &input)
        });
        first.replay(&rig.stream).unwrap();
        second.replay(&rig.stream).unwrap();
        assert_holds(&copy, &rig.stream, 1);
        assert_holds(&input, &rig.stream, 1);
    }

    fn a_reader_in_another_pool_is_checked_and_waited_for(rig: &Rig) {
        let (input, elsewhere) = (rig.filled(KIB, 1), rig.new_stream());
        let (writer, output) = capture(rig, "writer", true, || rig.copy_on(&rig.stream, &input));
        let (reader, copy) = rig.alloc.private_pool().capture(&rig.stream, |_| {
            rig.stall(&rig.stream);
            Ok(rig.copy_on(&rig.stream, &{ output }))
        }).unwrap();
        assert!(matches!(reader.replay(&elsewhere), Err(Error::Unwritten { .. })));

        writer.replay(&rig.stream).unwrap();
        elsewhere.wait_for(&rig.stream).unwrap();
        reader.replay(&elsewhere).unwrap();
        input.fill(&rig.stream, 2).unwrap();
        writer.replay(&rig.stream).unwrap();
        rig.stream.synchronize().unwrap();
        assert_holds(&copy, &elsewhere, 1);

        capture(rig, "vandal", true, || rig.filled(KIB, 3)).0.replay(&rig.stream).unwrap();
        overwritten(reader.replay(&elsewhere));
    }
}
