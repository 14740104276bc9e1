//! What graphs keep: when it is destroyed, and that its memory is there for whoever needs it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use graphpool::{
    Allocator, Buffer, CaptureMode, CaptureOptions, Error, Graph, GraphTree, Input, Pool, Result,
    raw,
};

use crate::rig::*;

/// Under a limit of 64 MiB there is room for one such block, and not for two.
const LARGE: usize = 40 * MIB;

/// A value whose destructor says that it has begun, and then calls `linger`.
fn slow(linger: impl FnOnce() + Send + 'static) -> (impl Send + 'static, Receiver<()>) {
    let (sender, has_begun) = channel();
    let value = on_drop(move || {
        sender.send(()).unwrap();
        linger();
    });
    (value, has_begun)
}

/// A value whose destructor fills `buffer` with `byte`, on the rig's stream.
fn fills_on_drop(rig: &Rig, buffer: &Buffer, byte: u8) -> impl Send + 'static {
    let (buffer, stream) = (buffer.clone(), rig.stream.clone());
    on_drop(move || buffer.fill(&stream, byte).unwrap())
}

/// A value whose destructor asks for `bytes`, and sends the result.
fn allocates_on_drop(rig: &Rig, bytes: usize) -> (impl Send + 'static, Receiver<Result<Buffer>>) {
    let (sender, blocks) = channel();
    let (alloc, stream) = (rig.alloc.clone(), rig.stream.clone());
    (on_drop(move || sender.send(alloc.allocate(bytes, &stream)).unwrap()), blocks)
}

/// A graph in `pool` that does nothing but keep `value`.
fn keeper(rig: &Rig, pool: &Pool, value: impl Send + 'static) -> Graph {
    let captured = pool.capture(&rig.stream, |capture| {
        capture.keep(value);
        Ok(())
    });
    captured.unwrap().0
}

/// Leaves a large block that only a dropped graph's kept value owns, by way of `depth` graphs of `alloc`.
fn drop_keepers(rig: &Rig, alloc: &Allocator, depth: usize) {
    let mut kept: Box<dyn Send> = Box::new(rig.buffer(LARGE));
    for _ in 0..depth {
        kept = Box::new(keeper(rig, &alloc.private_pool(), kept));
    }
}

suite! {
    fn a_graph_owns_what_it_keeps_until_its_last_replay_has_finished(rig: &Rig) {
        let (finaliser, table) = (Finaliser::default(), rig.buffer(4 * MIB));
        let (graph, ()) = rig.pool.capture(&rig.stream, |capture| {
            capture.keep((finaliser.clone(), table));
            rig.stall(&rig.stream);
            Ok(())
        }).unwrap();
        assert_eq!((rig.trimmed(), finaliser.others()), (4 * MIB, 1));
        graph.replay(&rig.stream).unwrap();
        drop(graph);
        // This has to grow, and so destroys what it can without waiting.
        rig.buffer(16 * MIB);
        assert_eq!(finaliser.others(), 1);
        assert_eq!((rig.trimmed(), finaliser.others()), (0, 0));

        let failed = rig.pool.capture(&rig.stream, |capture| {
            capture.keep(finaliser.clone());
            Err::<(), _>(Error::other("no"))
        });
        assert_eq!((failed.is_err(), rig.trimmed(), finaliser.others()), (true, 0, 0));
    }

    fn a_kept_owner_may_hold_its_allocators_last_handle(rig: &Rig) {
        let (finaliser, alloc) = (Finaliser::default(), graphpool::Allocator::new(&rig.device));
        let model = (finaliser.clone(), alloc.allocate(KIB, &rig.stream).unwrap(), alloc.clone());
        let graph = keeper(rig, &alloc.private_pool(), model);
        drop((graph, alloc));
        rig.alloc.trim().unwrap();
        assert_eq!(finaliser.others(), 0);
    }

    fn every_kind_of_request_finds_what_dropped_graphs_have_kept(rig: &Rig) {
        limit(rig, 64);
        let body = |_: &_| rig.scratch(LARGE);
        let dry = || CaptureOptions::default().dry_rehearsal(true);
        let requests: [&dyn Fn(Pool) -> Result<()>; 9] = [
            &|_| rig.scratch(LARGE),
            &|_| rig.alloc.allocate_growable(LARGE, LARGE, &rig.stream).map(drop),
            &|pool| pool.warm_up(&rig.stream, body),
            &|pool| pool.capture(&rig.stream, body).map(drop),
            &|pool| pool.capture(&rig.stream, |capture| rig.alloc.persistent(|| body(capture))).map(drop),
            &|pool| pool.capture_planned(&rig.stream, CaptureOptions::default(), body).map(drop),
            &|pool| pool.capture_planned(&rig.stream, dry(), body).map(drop),
            &|pool| {
                rig.stream.begin_capture(CaptureMode::ThreadLocal)?;
                let attachment = pool.attach(&rig.stream)?;
                rig.scratch(LARGE)?;
                attachment.finish(&())?;
                rig.stream.end_capture().map(drop)
            },
            &|pool| raw::Scope::open(&pool, |_| true).and_then(|_scope| rig.scratch(LARGE)),
        ];
        let other = Allocator::new(&rig.device);
        for request in requests {
            for (alloc, depth) in [(&rig.alloc, 1), (&rig.alloc, 40), (&other, 2)] {
                drop_keepers(rig, alloc, depth);
                request(rig.alloc.private_pool()).unwrap();
            }
        }
        assert_eq!(rig.alloc.stats().out_of_memory_errors, 0);
    }

    fn a_capture_finds_what_a_dropped_graph_has_kept_though_that_is_still_running(rig: &Rig) {
        limit(rig, 64);
        let (kept, other) = (rig.buffer(LARGE), rig.new_stream());
        let (graph, ()) = rig.alloc.private_pool().capture(&other, |capture| {
            capture.keep(kept);
            rig.stall(&other);
            Ok(())
        }).unwrap();
        graph.replay(&other).unwrap();
        drop(graph);
        rig.pool.capture(&rig.stream, |_| rig.scratch(LARGE)).unwrap();
    }

    fn a_trees_recording_finds_what_dropped_graphs_have_kept(rig: &Rig) {
        limit(rig, 64);
        let mut tree = GraphTree::new(&rig.alloc);
        let mut call = || {
            tree.step();
            let body = |_| rig.scratch(LARGE).map(|()| Vec::new());
            tree.run(0, &rig.stream, Vec::<Input>::new(), body).unwrap();
        };
        call();
        drop_keepers(rig, &rig.alloc, 1);
        call();
        assert_eq!((tree.stats().recordings, rig.alloc.stats().out_of_memory_errors), (1, 0));
    }

    fn a_plan_finds_what_dropped_graphs_have_kept(rig: &Rig) {
        // This needs 48 MiB with a plan, and 64 without.
        let body = |_: &_| {
            let first = rig.alloc.allocate(16 * MIB, &rig.stream)?;
            let _second = rig.alloc.allocate(16 * MIB, &rig.stream)?;
            drop(first);
            rig.scratch(32 * MIB)
        };
        let rehearsal = rig.pool.rehearse(&rig.stream, CaptureOptions::default(), body).unwrap();
        limit(rig, 60);
        for depth in [1, 3] {
            drop_keepers(rig, &rig.alloc, depth);
            let (graph, ()) = rig.pool.capture_rehearsed(&rig.stream, &rehearsal, body).unwrap();
            assert_eq!(graph.strays(), Some(0));
        }
    }

    fn a_wake_finds_what_dropped_graphs_have_kept(rig: &Rig) {
        limit(rig, 64);
        let (graph, output) = rig.pool.capture(&rig.stream, |_| Ok(rig.filled(LARGE, 7))).unwrap();
        graph.replay(&rig.stream).unwrap();
        let other = Allocator::new(&rig.device);
        for (alloc, depth) in [(&rig.alloc, 1), (&rig.alloc, 3), (&other, 3)] {
            rig.pool.sleep().unwrap();
            drop_keepers(rig, alloc, depth);
            rig.pool.wake().unwrap();
            assert_holds(&output, &rig.stream, 7);
        }
        assert_eq!(rig.alloc.stats().out_of_memory_errors, 0);
    }

    fn one_trim_of_any_kind_releases_an_output_that_a_dropped_graph_has_kept(rig: &Rig) {
        let trims: [&dyn Fn(Pool) -> Result<u64>; 3] = [
            &|pool| pool.trim(),
            &|_| rig.alloc.trim(),
            &|pool| {
                drop(pool);
                rig.alloc.trim_dropped_pools()
            },
        ];
        for trim in trims {
            let pool = rig.alloc.private_pool();
            let captured = pool.capture(&rig.stream, |_| Ok(rig.buffer(LARGE))).unwrap();
            drop(keeper(rig, &pool, keeper(rig, &pool, captured)));
            assert_eq!((trim(pool).unwrap(), rig.reserved()), (LARGE as u64, 0));
        }
    }

    fn whoever_needs_kept_memory_waits_for_the_thread_that_is_dropping_it(rig: &Rig) {
        limit(rig, 64);
        let needs: [&dyn Fn(); 4] = [
            &|| rig.scratch(LARGE).unwrap(),
            &|| drop(rig.pool.capture(&rig.stream, |_| rig.scratch(LARGE)).unwrap()),
            &|| assert_eq!(rig.trimmed(), 0),
            &|| assert!(rig.alloc.retained().unwrap().survivors.is_empty()),
        ];
        for need in needs {
            let (value, has_begun) = slow(|| std::thread::sleep(Duration::from_millis(50)));
            // Quick destructors that end meanwhile must not end the wait.
            let quick = keeper(rig, &rig.pool, ());
            drop(keeper(rig, &rig.pool, (value, rig.buffer(LARGE))));
            std::thread::scope(|threads| {
                threads.spawn(|| rig.alloc.trim().unwrap());
                has_begun.recv().unwrap();
                drop(quick);
                need();
            });
        }
    }

    fn a_destructor_that_never_ends_keeps_nobody_from_other_kept_memory(rig: &Rig) {
        limit(rig, 64);
        let (release, is_released) = channel::<()>();
        let (value, has_begun) = slow(move || _ = is_released.recv());
        drop([keeper(rig, &rig.pool, value), keeper(rig, &rig.pool, rig.buffer(LARGE))]);
        std::thread::scope(|threads| {
            let _release = release;
            threads.spawn(|| rig.alloc.trim().unwrap());
            has_begun.recv().unwrap();
            rig.buffer(LARGE);
        });
    }

    fn a_request_finds_kept_memory_while_another_thread_cleans_up(rig: &Rig) {
        limit(rig, 64);
        let is_done = AtomicBool::new(false);
        std::thread::scope(|threads| {
            threads.spawn(|| {
                while !is_done.load(Ordering::Relaxed) {
                    rig.pool.trim().unwrap();
                }
            });
            let outcome = (0..200).try_for_each(|_| {
                drop_keepers(rig, &rig.alloc, 2);
                rig.alloc.allocate(LARGE, &rig.stream).map(drop)
            });
            is_done.store(true, Ordering::Relaxed);
            outcome.unwrap();
        });
    }

    /// The stream of the last replay has joined the caller's own capture, so the end of that replay cannot be seen.
    fn a_request_finds_kept_memory_that_another_threads_capture_was_hiding(rig: &Rig) {
        limit(rig, 64);
        for is_growable in [false, true] {
            let (graph, other) = (keeper(rig, &rig.pool, rig.buffer(LARGE)), rig.new_stream());
            graph.replay(&other).unwrap();
            let (sender, is_capturing) = channel();
            std::thread::scope(|threads| {
                threads.spawn(|| {
                    let origin = rig.new_stream();
                    origin.begin_capture(CaptureMode::ThreadLocal).unwrap();
                    other.wait_for(&origin).unwrap();
                    let attachment = rig.alloc.private_pool().attach(&origin).unwrap();
                    drop(graph);
                    sender.send(()).unwrap();
                    std::thread::sleep(Duration::from_millis(50));
                    origin.wait_for(&other).unwrap();
                    origin.end_capture().unwrap();
                    attachment.finish(&()).unwrap();
                });
                is_capturing.recv().unwrap();
                if is_growable {
                    rig.alloc.allocate_growable(LARGE, LARGE, &rig.stream).unwrap();
                } else {
                    rig.buffer(LARGE);
                }
            });
        }
    }

    fn a_destructors_work_is_no_part_of_another_graph(rig: &Rig) {
        limit(rig, 64);
        let state = rig.filled(KIB, 5);
        let old = keeper(rig, &rig.pool, fills_on_drop(rig, &state, 6));
        let _most = rig.buffer(LARGE);
        let (graph, ()) = rig.pool.capture(&rig.stream, |_| {
            drop(old);
            rig.alloc.trim()?;
            out_of_memory(rig.alloc.allocate(LARGE, &rig.stream));
            out_of_memory(on_another_thread(|| rig.alloc.allocate(LARGE, &rig.stream)));
            rig.scratch(8 * MIB)
        }).unwrap();
        rig.alloc.trim().unwrap();
        assert_holds(&state, &rig.stream, 6);
        state.fill(&rig.stream, 7).unwrap();
        graph.replay(&rig.stream).unwrap();
        assert_holds(&state, &rig.stream, 7);
    }

    fn a_destructor_on_another_thread_waits_for_the_capture_of_its_stream(rig: &Rig) {
        let (state, other) = (rig.filled(KIB, 5), rig.new_stream());
        let old = keeper(rig, &rig.pool, fills_on_drop(rig, &state, 6));
        let graph = std::thread::scope(|threads| {
            let captured = rig.pool.capture(&rig.stream, |_| {
                drop(old);
                on_another_thread(|| rig.alloc.private_pool().capture(&other, |_| Ok(())))?;
                threads.spawn(|| rig.alloc.trim().unwrap());
                std::thread::sleep(Duration::from_millis(50));
                Ok(())
            });
            captured.unwrap().0
        });
        assert_holds(&state, &rig.stream, 6);
        state.fill(&rig.stream, 7).unwrap();
        graph.replay(&rig.stream).unwrap();
        assert_holds(&state, &rig.stream, 7);
    }

    fn the_values_of_attached_graphs_do_not_pile_up(rig: &Rig) {
        let finaliser = Finaliser::default();
        eventually("only the last graph's value is left", || {
            for _ in 0..10 {
                rig.stream.begin_capture(CaptureMode::ThreadLocal).unwrap();
                let attachment = rig.pool.attach(&rig.stream).unwrap();
                attachment.keep(finaliser.clone());
                attachment.finish(&()).unwrap();
                rig.stream.end_capture().unwrap();
            }
            finaliser.others() == 1
        });
    }

    fn with_room_to_spare_a_busy_graph_holds_up_no_capture_and_no_other_value(rig: &Rig) {
        let (busy, idle, other) = (Finaliser::default(), Finaliser::default(), rig.new_stream());
        let pool = rig.alloc.private_pool();
        let graphs = [keeper(rig, &pool, busy.clone()), keeper(rig, &rig.pool, idle.clone())];
        rig.stall(&other);
        graphs[0].replay(&other).unwrap();
        drop(graphs);
        rig.pool.capture(&rig.stream, |_| Ok(())).unwrap();
        assert_eq!((busy.others(), idle.others()), (1, 0));
    }

    fn a_wake_runs_destructors_once_their_memory_is_back(rig: &Rig) {
        let state = rig.filled(KIB, 5);
        let graph = keeper(rig, &rig.pool, fills_on_drop(rig, &state, 6));
        rig.alloc.sleep().unwrap();
        drop(graph);
        rig.alloc.wake().unwrap();
        assert_holds(&state, &rig.stream, 6);
    }

    fn a_destructors_block_is_no_leak_of_a_warm_up(rig: &Rig) {
        let (value, blocks) = allocates_on_drop(rig, KIB);
        let old = keeper(rig, &rig.pool, value);
        rig.pool.warm_up(&rig.stream, |_| {
            drop(old);
            rig.stream.synchronize()?;
            rig.scratch(8 * MIB)?;
            rig.scratch(16 * MIB)
        }).unwrap();
        rig.alloc.trim().unwrap();
        blocks.try_recv().unwrap().unwrap();
    }

    fn a_destructor_can_have_the_memory_that_another_graph_has_kept(rig: &Rig) {
        limit(rig, 64);
        let (value, blocks) = allocates_on_drop(rig, LARGE);
        drop([keeper(rig, &rig.pool, value), keeper(rig, &rig.pool, rig.buffer(LARGE))]);
        rig.alloc.trim().unwrap();
        blocks.try_recv().unwrap().unwrap();
    }

    fn thousands_of_destructors_that_trim_do_not_overflow_the_stack(rig: &Rig) {
        let finaliser = Finaliser::default();
        rig.pool.capture(&rig.stream, |capture| {
            for _ in 0..5_000 {
                let alloc = rig.alloc.clone();
                capture.keep((on_drop(move || _ = alloc.trim()), finaliser.clone()));
            }
            Ok(())
        }).unwrap();
        assert_eq!((rig.trimmed(), finaliser.others()), (0, 0));
    }

    fn destructors_that_panic_fail_no_call_and_lose_no_memory(rig: &Rig) {
        limit(rig, 64);
        let panics = || on_drop(|| std::panic::resume_unwind(Box::new(())));
        rig.pool.capture(&rig.stream, |capture| {
            capture.keep(panics());
            capture.keep(panics());
            Ok(())
        }).unwrap();
        drop(keeper(rig, &rig.pool, (panics(), rig.buffer(LARGE))));
        rig.buffer(LARGE);
    }

    fn no_destructor_runs_in_an_observer(rig: &Rig) {
        let (sender, trims) = channel();
        let (alloc, device) = (rig.alloc.clone(), rig.device.clone());
        let old = keeper(rig, &rig.pool, on_drop(move || sender.send(alloc.trim()).unwrap()));
        let old = std::sync::Mutex::new(Some((old, Allocator::new(&device))));
        let observer = rig.alloc.on_map_event(move |_| {
            drop(old.lock().unwrap().take());
            device.new_stream().unwrap();
        });
        rig.buffer(8 * MIB);
        drop(observer);
        assert!(trims.try_recv().is_err());
        rig.alloc.trim().unwrap();
        trims.try_recv().unwrap().unwrap();
    }
}
