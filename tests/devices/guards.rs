//! The full check level: guard bytes and poison.

use graphpool::report::{Fault, FaultKind, Problem};
use graphpool::{Buffer, CaptureMode, CaptureOptions, Checks, Error, GraphTree, Result, raw};

use crate::rig::*;

#[track_caller]
fn fault<T: std::fmt::Debug>(result: Result<T>) -> Fault {
    match result {
        Err(Error::Corruption(report)) if report.faults.len() == 1 => report.faults[0].clone(),
        other => panic!("expected one fault, found {other:?}"),
    }
}

#[track_caller]
fn assert_overrun(fault: &Fault, line: u32, at: u64) {
    assert!(matches!(fault.kind, FaultKind::Overrun { offset, .. } if offset == at), "{fault}");
    let block = fault.block.as_ref().unwrap();
    assert_eq!((block.site.file(), block.site.line()), (file!(), line));
    assert!(!block.stack.is_empty());
}

/// Writes the byte that is `offset` past the end of `buffer`.
fn overrun(rig: &Rig, buffer: &Buffer, offset: u64, zeros: &Buffer) {
    rig.copy_bytes(span(buffer).end + offset, zeros.address(), 1);
}

/// Turns the level up, and returns some zeros.
fn set_up(rig: &Rig) -> Buffer {
    rig.alloc.set_checks(Checks::Full);
    rig.filled(KIB, 0)
}

suite! {
    fn a_new_block_is_poison(rig: &Rig) {
        set_up(rig);
        let block = rig.buffer(KIB + 4);
        assert!(block.read::<f32>(&rig.stream).unwrap().iter().all(|value| value.is_nan()));
        assert!(block.view(0..KIB).unwrap().read::<f64>(&rig.stream).unwrap().iter().all(|value| value.is_nan()));
    }

    fn an_overrun_of_a_live_block_is_reported_once(rig: &Rig) {
        let zeros = set_up(rig);
        for (len, offset) in [(1, 0), (1000, 3), (512, 0), (4 * MIB, 255)] {
            let (block, line) = (rig.filled(len, 1), line!());
            rig.alloc.verify().unwrap();
            overrun(rig, &block, offset, &zeros);
            assert_overrun(&fault(rig.alloc.verify()), line, offset);
            rig.alloc.verify().unwrap();
            assert_holds(&block, &rig.stream, 1);
        }
    }

    fn an_overrun_of_a_dropped_block_shows_at_a_later_call(rig: &Rig) {
        let zeros = set_up(rig);
        let (block, line) = (rig.buffer(100), line!());
        overrun(rig, &block, 0, &zeros);
        let address = block.address();
        drop(block);
        let next = rig.buffer(100);
        assert_eq!(next.address(), address, "a guard does not delay reuse on its stream");
        assert_overrun(&fault(next.read::<u8>(&rig.stream)), line, 0);

        let (address, line) = (raw::allocate(&rig.alloc, 100, &rig.stream).unwrap(), line!());
        rig.copy_bytes(address + 100, zeros.address(), 1);
        raw::free(address).unwrap();
        rig.alloc.trim().unwrap();
        assert_overrun(&fault(rig.alloc.allocate(1, &rig.stream)), line, 0);
    }

    fn an_overrun_in_a_graph_shows_at_each_replay(rig: &Rig) {
        let zeros = set_up(rig);
        for is_output in [false, true] {
            let mut line = 0;
            let (graph, _output) = rig.pool.capture_with(&rig.stream, CaptureOptions::default().name("step"), |_| {
                let block;
                (block, line) = (rig.filled(1000, 1), line!());
                overrun(rig, &block, 8, &zeros);
                Ok(is_output.then_some(block))
            }).unwrap();
            rig.alloc.verify().unwrap();

            graph.replay(&rig.stream).unwrap();
            let found = fault(rig.alloc.verify());
            assert_overrun(&found, line, 8);
            assert_eq!(found.graph.as_deref(), Some("step"));

            graph.replay(&rig.stream).unwrap();
            rig.stream.synchronize().unwrap();
            assert_overrun(&fault(graph.replay(&rig.stream)), line, 8);
        }
    }

    fn an_overrun_on_a_fork_or_in_a_warm_up_is_caught(rig: &Rig) {
        let (zeros, fork) = (set_up(rig), rig.new_stream());
        let (line, work) = (line!() + 2, |_: &graphpool::Capture| {
            fork.wait_for(&rig.stream)?;
            let block = rig.filled_on(&fork, 100, 1);
            rig.stream.wait_for(&fork)?;
            overrun(rig, &block, 0, &zeros);
            block.address_on(&rig.stream).map(drop)
        });
        rig.pool.capture(&rig.stream, work).unwrap().0.replay(&rig.stream).unwrap();
        assert_overrun(&fault(rig.alloc.verify()), line, 0);

        let (line, _) = (line!(), rig.pool.warm_up(&rig.stream, |_| { overrun(rig, &rig.buffer(100), 0, &zeros); Ok(()) }).unwrap());
        assert_overrun(&fault(rig.alloc.verify()), line, 0);
    }

    fn an_attached_capture_has_guards(rig: &Rig) {
        let zeros = set_up(rig);
        rig.stream.begin_capture(CaptureMode::Global).unwrap();
        let attachment = rig.pool.attach(&rig.stream).unwrap();
        let (output, line) = (rig.buffer(100), line!());
        overrun(rig, &output, 0, &zeros);
        attachment.finish(&output).unwrap();
        // SAFETY: the graph keeps its memory, and the rig its kernel.
        unsafe { rig.stream.end_capture().unwrap().launch(&rig.stream) }.unwrap();
        rig.stream.synchronize().unwrap();
        assert_overrun(&fault(rig.alloc.verify()), line, 0);
    }

    fn a_read_of_stale_scratch_shows_in_the_audit_and_on_replay(rig: &Rig) {
        set_up(rig);
        let line = line!() + 2;
        let capture = |lenient| rig.pool.capture_with(&rig.stream, CaptureOptions::default().lenient(lenient), |_| {
            let stale = rig.filled(KIB, 1).address();
            let (middle, output) = (rig.buffer(KIB), rig.buffer(KIB));
            rig.copy_bytes(middle.address(), stale, KIB);
            output.copy_from(&rig.stream, &middle).map(|()| output)
        });

        let audit = refused(capture(false));
        let [finding] = &audit.findings[..] else { panic!("{audit}") };
        let Problem::Freed { block: Some(block), .. } = &finding.problem else { panic!("{audit}") };
        assert_eq!((finding.node, finding.parameter, block.site.line()), (1, Some(1), line));

        let (graph, output) = capture(true).unwrap();
        graph.replay(&rig.stream).unwrap();
        let found = fault(output.read::<f32>(&rig.stream));
        let (FaultKind::StaleRead { into: Some(into), .. }, Some(block)) = (&found.kind, &found.block) else { panic!("{found}") };
        assert_eq!((block.site.line(), into.site.line()), (line, line + 1));
        assert!(!block.stack.is_empty());
        assert!(output.read::<f32>(&rig.stream).unwrap().iter().all(|value| value.is_nan()));
    }

    fn a_pinned_block_is_not_poisoned_until_its_graph_has_gone(rig: &Rig) {
        let _keeps_the_page = set_up(rig);
        let input = rig.filled(KIB, 7);
        let address = input.address();
        let (graph, output) = rig.pool.capture(&rig.stream, |_| {
            let output = rig.buffer(KIB);
            rig.copy_unrecorded(&output, &input);
            drop(input);
            Ok(output)
        }).unwrap();
        for _ in 0..2 {
            rig.alloc.trim().unwrap();
            graph.replay(&rig.stream).unwrap();
            assert_holds(&output, &rig.stream, 7);
        }

        let copy = rig.buffer(KIB);
        drop(graph);
        rig.alloc.trim().unwrap();
        rig.copy_bytes(copy.address(), address, KIB);
        let found = fault(rig.alloc.verify());
        assert!(matches!(found.kind, FaultKind::StaleRead { .. }) && found.block.unwrap().address == address);
    }

    fn a_persistent_block_keeps_its_contents_across_replays(rig: &Rig) {
        set_up(rig);
        let (ones, mut total) = (rig.filled(1, 1), None);
        let (graph, ()) = rig.pool.capture(&rig.stream, |_| {
            rig.mix(total.insert(rig.alloc.persistent(|| rig.buffer(KIB))), 1, &ones)
        }).unwrap();
        let total = total.unwrap();
        total.fill(&rig.stream, 0).unwrap();
        (0..3).for_each(|_| graph.replay(&rig.stream).unwrap());
        assert_holds(&total, &rig.stream, 3);
    }

    fn a_trees_copied_input_is_guarded_but_not_poisoned(rig: &Rig) {
        let (zeros, mut tree) = (set_up(rig), GraphTree::new(&rig.alloc));
        for byte in 0..4 {
            tree.step();
            let outputs = tree.run("copy", &rig.stream, [rig.filled(100, byte)], |x| Ok(vec![rig.copy_on(&rig.stream, &x[0])]));
            assert_holds(&outputs.unwrap()[0], &rig.stream, byte);
        }
        for _ in 0..3 {
            tree.step();
            tree.run("overrun", &rig.stream, [rig.buffer(100)], |x| { overrun(rig, &x[0], 0, &zeros); Ok(vec![]) }).unwrap();
            assert!(matches!(fault(rig.alloc.verify()).kind, FaultKind::Overrun { .. }));
        }
    }

    fn checks_stay_out_of_a_capture_with_no_pool(rig: &Rig) {
        set_up(rig);
        let (block, freed) = (rig.buffer(KIB), rig.buffer(KIB));
        rig.stream.begin_capture(CaptureMode::Global).unwrap();
        drop(freed);
        rig.alloc.verify().unwrap();
        let graph = rig.stream.end_capture().unwrap();
        block.fill(&rig.stream, 7).unwrap();
        // SAFETY: the graph is empty.
        unsafe { graph.launch(&rig.stream) }.unwrap();
        assert_holds(&block, &rig.stream, 7);
    }

    fn a_fork_that_was_joined_before_its_block_was_dropped_ends_well(rig: &Rig) {
        let (_, fork) = (set_up(rig), rig.new_stream());
        let (graph, ()) = rig.pool.capture(&rig.stream, |_| {
            for _ in 0..50 {
                fork.wait_for(&rig.stream)?;
                let _block = rig.filled_on(&fork, 8 * MIB, 1);
                rig.stream.wait_for(&fork)?;
            }
            rig.alloc.allocate(KIB, &fork).map(drop)
        }).unwrap();
        graph.replay(&rig.stream).unwrap();
        assert!(rig.pool.stats().reserved_bytes <= 48 * MIB as u64, "{:?}", rig.pool.stats());
    }

    fn a_fork_that_never_joins_still_fails_its_capture(rig: &Rig) {
        let (_, fork) = (set_up(rig), rig.new_stream());
        let result = rig.pool.capture(&rig.stream, |_| {
            fork.wait_for(&rig.stream)?;
            rig.alloc.allocate(KIB, &fork)?.fill(&fork, 1)
        });
        assert!(matches!(result, Err(Error::Device(error)) if error.kind() == graphpool::DeviceErrorKind::CaptureUnjoined));
    }

    fn another_streams_first_write_comes_after_the_poison(rig: &Rig) {
        let (ones, other) = (set_up(rig), rig.new_stream());
        ones.fill(&rig.stream, 1).unwrap();
        rig.stall(&rig.stream);
        let written = rig.buffer(KIB);
        written.write(&other, &[7u8; KIB]).unwrap();
        assert_holds(&written, &rig.stream, 7);

        rig.stall(&rig.stream);
        let replayed = rig.buffer(KIB);
        rig.pool.capture(&rig.stream, |_| rig.mix(&replayed, 0, &ones)).unwrap().0.replay(&other).unwrap();
        other.synchronize().unwrap();
        assert_holds(&replayed, &rig.stream, 1);
    }

    fn verify_waits_for_a_replay_that_overruns_an_outside_block(rig: &Rig) {
        let (zeros, other) = (set_up(rig), rig.new_stream());
        let (outside, line) = (rig.buffer(100), line!());
        let (graph, ()) = rig.alloc.private_pool().capture(&rig.stream, |_| {
            rig.stall(&rig.stream);
            overrun(rig, &outside, 0, &zeros);
            Ok(())
        }).unwrap();
        graph.replay(&other).unwrap();
        assert_overrun(&fault(rig.alloc.verify()), line, 0);
    }

    fn what_a_capture_holds_back_is_no_leak_and_gives_way_to_a_limit(rig: &Rig) {
        set_up(rig);
        rig.alloc.set_limit(Some(12 * MIB as u64));
        let body = |_: &graphpool::Capture| rig.alloc.leak_scope(|| (0..4).try_for_each(|_| rig.scratch(7 * MIB)));
        rig.pool.warm_up(&rig.stream, body).unwrap();
        rig.pool.capture(&rig.stream, body).unwrap();
    }

    fn old_poison_in_a_block_with_no_guard_is_no_fault(rig: &Rig) {
        let (_, fork) = (set_up(rig), rig.new_stream());
        rig.pool.capture(&rig.stream, |_| rig.scratch(KIB)).unwrap().0.replay(&rig.stream).unwrap();
        rig.stream.begin_capture(CaptureMode::ThreadLocal).unwrap();
        let attachment = rig.pool.attach(&rig.stream).unwrap();
        fork.wait_for(&rig.stream).unwrap();
        let unwritten = rig.alloc.allocate(KIB, &fork).unwrap();
        rig.stream.wait_for(&fork).unwrap();
        drop((rig.copy_on(&rig.stream, &unwritten), unwritten));
        attachment.finish(&()).unwrap();
        // SAFETY: the graph keeps its memory.
        unsafe { rig.stream.end_capture().unwrap().launch(&rig.stream) }.unwrap();
        rig.stream.synchronize().unwrap();
        rig.alloc.verify().unwrap();
    }

    fn blocks_keep_the_level_that_they_began_at(rig: &Rig) {
        let (plain, zeros) = (rig.buffer(512), set_up(rig));
        let (guarded, line) = (rig.buffer(512), line!());
        rig.alloc.set_checks(Checks::Audit);
        let before = rig.alloc.stats().allocated_bytes;
        let _later = rig.buffer(512);
        assert_eq!(rig.alloc.stats().allocated_bytes - before, 512);
        overrun(rig, &guarded, 0, &zeros);
        drop((plain, guarded));
        assert_overrun(&fault(rig.alloc.verify()), line, 0);
    }
}
