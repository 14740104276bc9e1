//! Capturing closures and replaying them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;

use graphpool::{
    Backing, CaptureMode, CaptureOptions, Checks, DeviceErrorKind, Error, Pool, PoolOptions,
    Result, Stream,
};

use crate::rig::*;

/// Captures a chain of copies through scratch blocks of `bytes`, and checks a replay.
fn round_trip(rig: &Rig, pool: &Pool, stream: &Stream, options: CaptureOptions, bytes: usize) {
    let input = rig.alloc.allocate(bytes, stream).unwrap();
    let chain = |_: &_| Ok((0..10).fold(input.clone(), |last, _| rig.copy_on(stream, &last)));
    let (graph, output) = pool.capture_with(stream, options, chain).unwrap();
    for byte in [3, 4] {
        input.fill(stream, byte).unwrap();
        graph.replay(stream).unwrap();
        assert_holds(&output, stream, byte);
    }
}

fn assert_ready_for_another_capture(rig: &Rig) {
    assert!(!rig.stream.is_capturing().unwrap());
    assert_eq!(rig.trimmed(), 0);
    round_trip(rig, &rig.pool, &rig.stream, CaptureOptions::default(), KIB);
}

suite! {
    fn a_replay_reads_new_inputs_in_every_mode_and_backing(rig: &Rig) {
        for mode in [CaptureMode::Global, CaptureMode::ThreadLocal, CaptureMode::Relaxed] {
            for backing in [Backing::Virtual, Backing::Segments] {
                let pool = rig.alloc.private_pool_with(PoolOptions::default().backing(backing));
                round_trip(rig, &pool, &rig.stream, CaptureOptions::default().mode(mode), 4 * MIB);
                assert_eq!(pool.stats().peak_reserved_bytes, 8 * MIB as u64);
            }
        }
    }

    fn the_per_thread_stream_can_be_captured(rig: &Rig) {
        round_trip(rig, &rig.pool, &rig.device.per_thread_stream(), CaptureOptions::default(), KIB);
    }

    fn a_capture_executes_nothing(rig: &Rig) {
        let state = rig.filled(KIB, 1);
        let (graph, ()) = rig.pool.capture(&rig.stream, |_| state.fill(&rig.stream, 2)).unwrap();
        assert_holds(&state, &rig.stream, 1);
        graph.replay(&rig.stream).unwrap();
        assert_holds(&state, &rig.stream, 2);
    }

    fn a_replay_never_touches_other_work(rig: &Rig) {
        let (graph, ()) = rig.pool.capture(&rig.stream, |_| rig.scratch(4 * MIB)).unwrap();
        let later = rig.filled(4 * MIB, 2);
        graph.replay(&rig.stream).unwrap();
        assert_holds(&later, &rig.stream, 2);
    }

    fn a_pool_is_as_large_as_its_largest_graph_on_any_streams(rig: &Rig) {
        for sizes in [[2, 4, 8, 16], [16, 8, 4, 2], [4, 16, 2, 8]] {
            let pool = rig.alloc.private_pool();
            let _graphs = sizes.map(|size| {
                let stream = rig.new_stream();
                pool.capture(&stream, |_| rig.alloc.allocate(size * MIB, &stream)?.fill(&stream, 1)).unwrap()
            });
            assert_eq!(pool.stats().reserved_bytes, 16 * MIB as u64);
        }
    }

    fn only_the_capturing_stream_is_routed_on_whichever_thread(rig: &Rig) {
        let (other, mut outside) = (rig.new_stream(), None);
        let (graph, output) = rig.pool.capture(&rig.stream, |_| {
            outside = Some(rig.filled_on(&other, KIB, 1));
            Ok(on_another_thread(|| rig.filled(KIB, 2)))
        }).unwrap();
        rig.pool.check_live([output.address()]).unwrap();
        assert_eq!(rig.alloc.default_pool_stats().live_blocks, 1);
        graph.replay(&rig.stream).unwrap();
        assert_holds(&output, &rig.stream, 2);
    }

    fn two_captures_run_at_once_on_two_threads(rig: &Rig) {
        let both = Barrier::new(2);
        let run = |byte: u8| {
            let (pool, stream) = (rig.alloc.private_pool(), rig.new_stream());
            let (graph, output) = pool.capture(&stream, |_| {
                both.wait();
                let output = rig.copy_on(&stream, &rig.filled_on(&stream, 3 * MIB, byte));
                both.wait();
                Ok(output)
            }).unwrap();
            assert_eq!(pool.stats().allocations, 2);
            graph.replay(&stream).unwrap();
            assert_holds(&output, &stream, byte);
        };
        std::thread::scope(|scope| {
            scope.spawn(|| run(1));
            run(2);
        });
    }

    fn slow_paths_and_drops_never_invalidate_a_global_capture(rig: &Rig) {
        let segments = PoolOptions::default().backing(Backing::Segments);
        let litter = || {
            let (pool, stream) = (rig.alloc.private_pool_with(segments.clone()), rig.new_stream());
            let (graph, output) = pool.capture(&stream, |_| Ok(rig.filled_on(&stream, KIB, 1))).unwrap();
            graph.replay(&stream).unwrap();
            let pending = rig.filled_on(&stream, 2 * MIB, 1);
            pending.address_on(&rig.stream).unwrap();
            (graph, output, pending, stream)
        };
        let churn = |litter| {
            drop(litter);
            let grow = || drop(rig.filled_on(&rig.new_stream(), 6 * MIB, 1));
            grow();
            // What the capturing thread frees waits for the audit, if there is to be one.
            on_another_thread(grow);
            assert!(rig.alloc.trim().unwrap() >= 6 * MIB as u64);
        };
        for checks in [Checks::Off, Checks::Audit, Checks::Full] {
            rig.alloc.set_checks(checks);
            let (here, there) = (litter(), litter());
            let options = CaptureOptions::default().mode(CaptureMode::Global);
            let (graph, output) = rig.pool.capture_with(&rig.stream, options, |_| {
                let output = rig.filled(KIB, 7);
                churn(here);
                on_another_thread(|| churn(there));
                Ok(output)
            }).unwrap();
            graph.replay(&rig.stream).unwrap();
            assert_holds(&output, &rig.stream, 7);
        }
    }

    fn captures_succeed_while_another_thread_frees_and_trims(rig: &Rig) {
        let streams = [rig.stream.clone(), rig.device.per_thread_stream()];
        std::thread::scope(|scope| {
            let captures = scope.spawn(|| {
                for stream in streams.iter().cycle().take(100) {
                    round_trip(rig, &rig.pool, stream, CaptureOptions::default().mode(CaptureMode::Global), 2 * KIB);
                }
            });
            let own = rig.new_stream();
            while !captures.is_finished() {
                drop(rig.filled_on(&own, KIB, 1));
                rig.alloc.trim().unwrap();
            }
        });
    }

    fn replays_on_different_streams_take_turns(rig: &Rig) {
        // Both graphs pass their byte through the same scratch block, the first one slowly.
        let results = [rig.buffer(KIB), rig.buffer(KIB)];
        let [slow, fast] = [1, 2].map(|byte| {
            rig.pool.capture(&rig.stream, |_| {
                let scratch = rig.filled(KIB, byte);
                if byte == 1 {
                    rig.stall(&rig.stream);
                }
                results[usize::from(byte) - 1].copy_from(&rig.stream, &scratch)
            }).unwrap().0
        });
        let (first, second) = (rig.new_stream(), rig.new_stream());
        slow.replay(&first).unwrap();
        fast.replay(&second).unwrap();
        assert_holds(&results[1], &second, 2);
        assert_holds(&results[0], &second, 1);
    }

    fn a_replay_waits_for_the_readers_of_what_it_overwrites(rig: &Rig) {
        let (input, reader) = (rig.filled(KIB, 1), rig.new_stream());
        let (graph, output) = rig.pool.capture(&rig.stream, |_| Ok(rig.copy_on(&rig.stream, &input))).unwrap();
        graph.replay(&rig.stream).unwrap();
        reader.wait_for(&rig.stream).unwrap();
        rig.stall(&reader);
        let copy = rig.copy_on(&reader, &output);

        input.fill(&rig.stream, 2).unwrap();
        graph.replay(&rig.stream).unwrap();
        assert_holds(&output, &rig.stream, 2);
        assert_holds(&copy, &reader, 1);
    }

    fn a_graph_can_consume_an_earlier_graphs_output(rig: &Rig) {
        let (forward, saved) = rig.pool.capture(&rig.stream, |_| Ok(rig.filled(KIB, 1))).unwrap();
        let address = saved.address();
        let (backward, (gradient, reused)) = rig.pool.capture(&rig.stream, |_| {
            let gradient = rig.copy_on(&rig.stream, &saved);
            drop(saved);
            Ok((gradient, rig.filled(KIB, 2)))
        }).unwrap();
        assert_eq!(reused.address(), address);
        forward.replay(&rig.stream).unwrap();
        backward.replay(&rig.stream).unwrap();
        assert_holds(&gradient, &rig.stream, 1);
    }

    fn a_persistent_block_comes_from_the_default_pool(rig: &Rig) {
        let mut workspace = None;
        let (graph, _output) = rig.pool.capture(&rig.stream, |_| {
            workspace = Some(rig.alloc.persistent(|| rig.filled(4 * MIB, 1)));
            let panicked = catch_unwind(AssertUnwindSafe(|| rig.alloc.persistent(|| std::panic::resume_unwind(Box::new(())))));
            assert!(panicked.is_err());
            Ok(rig.filled(KIB, 2))
        }).unwrap();
        assert_eq!(rig.alloc.default_pool_stats().requested_bytes, 4 * MIB as u64);
        assert_eq!(rig.pool.stats().requested_bytes, KIB as u64);
        graph.replay(&rig.stream).unwrap();
        assert_holds(workspace.as_ref().unwrap(), &rig.stream, 1);

        workspace = None;
        assert_eq!((workspace.is_none(), rig.trimmed()), (true, 6 * MIB));
        graph.replay(&rig.stream).unwrap();
        rig.stream.synchronize().unwrap();
    }

    fn an_error_rolls_the_capture_back(rig: &Rig) {
        let result: Result<(_, ())> = rig.pool.capture(&rig.stream, |_| {
            let _scratch = rig.filled(4 * MIB, 1);
            Err(Error::other("the model gave up"))
        });
        assert_eq!(result.unwrap_err().to_string(), "the model gave up");
        assert_ready_for_another_capture(rig);
    }

    fn a_panic_rolls_the_capture_back_forks_and_all(rig: &Rig) {
        let fork = rig.new_stream();
        let panicked = catch_unwind(AssertUnwindSafe(|| rig.pool.capture::<()>(&rig.stream, |_| {
            fork.wait_for(&rig.stream)?;
            let _scratch = (rig.filled(4 * MIB, 1), rig.filled_on(&fork, KIB, 1));
            std::panic::resume_unwind(Box::new(()))
        })));
        assert!(panicked.is_err());
        assert!(!fork.is_capturing().unwrap());
        assert_ready_for_another_capture(rig);
    }

    fn rollback_keeps_a_block_that_someone_still_owns(rig: &Rig) {
        let mut stash = None;
        let failed: Result<(_, ())> = rig.pool.capture(&rig.stream, |_| {
            stash = Some(rig.buffer(KIB));
            Err(Error::other("no"))
        });
        assert!(failed.is_err());
        let stash = stash.unwrap();
        assert_eq!(rig.trimmed(), 2 * MIB);
        rig.pool.check_live([stash.address()]).unwrap();
        drop(stash);
        assert_ready_for_another_capture(rig);
    }

    fn an_invalidated_capture_is_reported_and_rolled_back(rig: &Rig) {
        let outside = rig.new_stream();
        let error = rig.pool.capture(&rig.stream, |_| {
            let output = rig.filled(KIB, 1);
            assert!(rig.stream.wait_for(&outside).is_err());
            assert!(matches!(rig.alloc.allocate(KIB, &rig.stream), Err(Error::CaptureInvalidated)));
            Ok(output)
        }).unwrap_err();
        assert!(matches!(error, Error::CaptureInvalidated), "{error}");
        assert_ready_for_another_capture(rig);
    }

    fn a_fork_that_never_joins_is_reported_and_rolled_back(rig: &Rig) {
        let fork = rig.new_stream();
        let error = rig.pool.capture(&rig.stream, |_| {
            fork.wait_for(&rig.stream)?;
            Ok(rig.filled_on(&fork, KIB, 1))
        }).unwrap_err();
        assert!(matches!(&error, Error::Device(error) if error.kind() == DeviceErrorKind::CaptureUnjoined), "{error}");
        assert_ready_for_another_capture(rig);
    }
}
