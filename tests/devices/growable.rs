//! Buffers that grow and shrink in place.

use graphpool::history::Level;
use graphpool::report::FaultKind;
use graphpool::{
    Allocator, Buffer, CaptureMode, Checks, Error, Graph, GraphTree, GrowableBuffer, OnSleep,
    Result, raw,
};

use crate::rig::*;
use crate::story::consistent;

const GIB: usize = 1 << 30;

#[track_caller]
pub fn growable(rig: &Rig, len: usize, byte: u8) -> GrowableBuffer {
    let buffer = rig.alloc.allocate_growable(len, 16 * GIB, &rig.stream).unwrap();
    buffer.fill(&rig.stream, byte).unwrap();
    buffer
}

#[track_caller]
fn assert_shrunk<T: std::fmt::Debug>(result: Result<T>, expected: [usize; 2]) {
    match result {
        Err(Error::Shrunk { needed, len, .. }) => {
            assert_eq!([needed as usize, len as usize], expected)
        }
        other => panic!("expected a buffer to have shrunk, found {other:?}"),
    }
}

#[track_caller]
fn assert_cannot_shrink(result: Result<()>) {
    assert!(matches!(result, Err(Error::CannotShrink { .. })), "{result:?}");
}

/// A graph that copies `source`, and tells graphpool so.
fn reader(rig: &Rig, source: &Buffer) -> (Graph, Buffer) {
    rig.pool.capture(&rig.stream, |_| Ok(rig.copy_on(&rig.stream, source))).unwrap()
}

suite! {
    fn only_the_present_length_is_reserved(rig: &Rig) {
        for checks in [Checks::Audit, Checks::Full] {
            rig.alloc.set_checks(checks);
            let mut cache = growable(rig, 5, 7);
            let address = cache.address();
            for len in [64 * MIB, 66 * MIB, GIB + 1, 64 * MIB, 3 * MIB, 5] {
                cache.resize(len, &rig.stream).unwrap();
                assert_eq!((cache.address(), cache.len(), rig.alloc.stats().requested_bytes), (address, len, len as u64));
                assert!((len..=len + (len / 16).max(2 * MIB)).contains(&rig.reserved()), "{} for {len}", rig.reserved());
                assert_holds(&cache.view(0..5).unwrap(), &rig.stream, 7);
                cache.view(len - 1..len).unwrap().fill(&rig.stream, 7).unwrap();
                rig.alloc.validate().unwrap();
            }
            drop(cache);
            assert_eq!(rig.trimmed(), 0);
        }
    }

    fn a_buffer_can_be_empty_or_full_but_no_more(rig: &Rig) {
        let mut buffer = rig.alloc.allocate_growable(0, 2 * MIB, &rig.stream).unwrap();
        for len in [2 * MIB, 0, 1, 0] {
            buffer.resize(len, &rig.stream).unwrap();
            buffer.fill(&rig.stream, 7).unwrap();
            assert_eq!(buffer.read::<u8>(&rig.stream).unwrap(), vec![7; len]);
        }
        assert!(matches!(buffer.resize(2 * MIB + 1, &rig.stream), Err(Error::BeyondMaximum { .. })));
        assert!(matches!(rig.alloc.allocate_growable(2, 1, &rig.stream), Err(Error::BeyondMaximum { .. })));
        assert!(matches!(rig.alloc.allocate_growable(1, usize::MAX, &rig.stream), Err(Error::AbsurdSize { .. })));
        rig.alloc.allocate_growable(1, (1 << 48) - MIB, &rig.stream).unwrap_err();
        assert!(rig.alloc.allocate_growable(0, 0, &rig.stream).unwrap().is_empty());
    }

    fn growing_waits_for_nothing_and_shrinking_for_everything(rig: &Rig) {
        let (mut cache, others) = (growable(rig, 8 * MIB, 7), [rig.new_stream(), rig.new_stream()]);
        let (graph, by_graph) = reader(rig, &cache);
        let by_stream = rig.alloc.allocate(8 * MIB, &others[1]).unwrap();
        rig.stream.synchronize().unwrap();
        others.iter().for_each(|stream| rig.stall(stream));
        graph.replay(&others[0]).unwrap();
        by_stream.copy_from(&others[1], &cache).unwrap();
        let marker = rig.filled_on(&others[1], 1, 0);

        cache.resize(10 * MIB, &others[1]).unwrap();
        // Only a host device can show that work has not run, because a GPU's finishes by itself.
        if rig.device.is_host() {
            marker.write(&rig.stream, &[1u8]).unwrap();
            assert_holds(&marker, &rig.stream, 1);
        }
        cache.resize(1, &rig.stream).unwrap();
        assert_holds(&marker, &rig.stream, 0);
        assert_holds(&by_graph, &others[0], 7);
        assert_holds(&by_stream, &others[1], 7);
    }

    fn a_graph_or_a_view_is_refused_until_its_bytes_are_back(rig: &Rig) {
        let mut cache = growable(rig, 6 * MIB, 1);
        let (head, tail) = (cache.view(0..MIB).unwrap(), cache.view(4 * MIB..5 * MIB).unwrap());
        let [(short, of_head), (long, of_tail)] = [&head, &tail].map(|view| reader(rig, view));
        cache.resize(5 * MIB, &rig.stream).and_then(|()| long.replay(&rig.stream)).unwrap();

        cache.resize(MIB, &rig.stream).unwrap();
        assert_shrunk(long.replay(&rig.stream), [5 * MIB, MIB]);
        assert_shrunk(tail.fill(&rig.stream, 0), [5 * MIB, MIB]);
        assert_shrunk(rig.pool.capture(&rig.stream, |_| tail.address_on(&rig.stream).map(drop)), [5 * MIB, MIB]);
        short.replay(&rig.stream).unwrap();
        assert_holds(&of_head, &rig.stream, 1);

        cache.resize(40 * MIB, &rig.stream).and_then(|()| tail.fill(&rig.stream, 2)).unwrap();
        drop((cache, head, tail));
        rig.trimmed();
        long.replay(&rig.stream).unwrap();
        assert_holds(&of_tail, &rig.stream, 2);
    }

    fn a_bare_address_counts_as_a_use_of_the_whole_length(rig: &Rig) {
        let mut cache = growable(rig, 6 * MIB, 1);
        // Below the views, just after each, between them and beyond them.
        for offset in [0, 2 * KIB, 3 * KIB, 5 * KIB, 6 * KIB] {
            let (graph, _copy) = rig.pool.capture(&rig.stream, |_| {
                cache.view(KIB..2 * KIB)?.fill(&rig.stream, 1)?;
                let copy = rig.copy_on(&rig.stream, &cache.view(4 * KIB..5 * KIB)?);
                rig.copy_bytes(copy.address(), cache.address() + offset as u64, KIB);
                Ok(copy)
            }).unwrap();
            cache.resize(6 * MIB - 1, &rig.stream).unwrap();
            assert_shrunk(graph.replay(&rig.stream), [6 * MIB, 6 * MIB - 1]);
            cache.resize(6 * MIB, &rig.stream).and_then(|()| graph.replay(&rig.stream)).unwrap();
        }
    }

    fn a_shrink_waits_out_an_attached_capture_that_grows_another_buffer(rig: &Rig) {
        rig.alloc.set_checks(Checks::Full);
        let (mut shrinking, mut growing, other) = (growable(rig, 4 * MIB, 1), growable(rig, KIB, 2), rig.new_stream());
        let tail = shrinking.view(MIB..2 * MIB).unwrap();
        rig.stream.begin_capture(CaptureMode::ThreadLocal).unwrap();
        let attachment = rig.pool.attach(&rig.stream).unwrap();
        assert_cannot_shrink(shrinking.resize(MIB, &other));
        std::thread::scope(|scope| {
            let shrinker = scope.spawn(|| shrinking.resize(MIB, &other));
            eventually("the shrink begins", || tail.address_on(&other).is_err());
            growing.resize(4 * MIB, &rig.stream).and_then(|()| attachment.finish(&())).unwrap();
            rig.stream.end_capture().unwrap();
            shrinker.join().unwrap().unwrap();
        });
    }

    fn a_new_buffer_finds_what_a_dropped_graph_has_kept(rig: &Rig) {
        rig.alloc.set_limit(Some(64 * MIB as u64));
        let kept = rig.buffer(40 * MIB);
        rig.pool.capture(&rig.stream, |capture| {
            capture.keep(kept);
            rig.scratch(KIB)
        }).unwrap();
        rig.alloc.allocate_growable(40 * MIB, GIB, &rig.stream).unwrap();
    }

    fn a_capture_remembers_the_length_that_another_thread_takes_away(rig: &Rig) {
        let (mut cache, other) = (growable(rig, 6 * MIB, 1), rig.new_stream());
        let (graph, _copy) = rig.pool.capture(&rig.stream, |_| {
            let copy = rig.buffer(6 * MIB);
            rig.copy_unrecorded(&copy, &cache);
            on_another_thread(|| cache.resize(MIB, &other))?;
            Ok(copy)
        }).unwrap();
        assert_shrunk(graph.replay(&rig.stream), [6 * MIB, MIB]);
    }

    fn a_capture_can_grow_a_buffer_but_not_make_or_shrink_one(rig: &Rig) {
        for checks in [Checks::Audit, Checks::Full] {
            rig.alloc.set_checks(checks);
            let mut cache = growable(rig, KIB, 1);
            let (graph, ()) = rig.pool.capture(&rig.stream, |_| {
                assert!(matches!(cache.resize(1, &rig.stream), Err(Error::Capturing { .. })));
                assert!(matches!(rig.alloc.allocate_growable(1, 1, &rig.stream), Err(Error::Capturing { .. })));
                cache.resize(3 * MIB, &rig.stream)?;
                cache.view(KIB..2 * KIB)?.fill(&rig.stream, 1)
            }).unwrap();
            cache.view(2 * KIB..3 * MIB).unwrap().fill(&rig.stream, 1).unwrap();
            graph.replay(&rig.stream).unwrap();
            assert_holds(&cache, &rig.stream, 1);
        }
    }

    fn what_cannot_be_refused_keeps_the_buffer_from_shrinking(rig: &Rig) {
        let mut cache = growable(rig, 4 * MIB, 1);
        let lent = raw::lend(&cache.view(0..3 * MIB).unwrap(), &rig.stream).unwrap();
        assert_cannot_shrink(cache.resize(MIB, &rig.stream));
        cache.resize(3 * MIB, &rig.stream).unwrap();
        raw::free(lent).unwrap();

        rig.stream.begin_capture(CaptureMode::ThreadLocal).unwrap();
        let attachment = rig.pool.attach(&rig.stream).unwrap();
        cache.fill(&rig.stream, 2).and_then(|()| attachment.finish(&())).unwrap();
        let graph = rig.stream.end_capture().unwrap();
        assert_cannot_shrink(cache.resize(MIB, &rig.stream));
        // SAFETY: the graph only fills a live block.
        unsafe { graph.launch(&rig.stream) }.unwrap();
        assert_holds(&cache, &rig.stream, 2);
        drop(graph);
        eventually("the graph lets go", || cache.resize(MIB, &rig.stream).is_ok());
    }

    fn a_growth_that_does_not_fit_changes_nothing_and_one_that_does_takes_the_caches(rig: &Rig) {
        rig.alloc.set_limit(Some(32 * MIB as u64));
        let (mut cache, squatter) = (growable(rig, 4 * MIB, 7), rig.buffer(20 * MIB));
        let (sender, failures) = std::sync::mpsc::channel();
        let _observer = rig.alloc.on_out_of_memory(move |failed| sender.send(failed.report().request).unwrap());
        let before = (rig.reserved(), rig.alloc.stats().allocated_bytes);
        out_of_memory(cache.resize(30 * MIB, &rig.stream));
        out_of_memory(rig.alloc.allocate_growable(9 * MIB, GIB, &rig.stream));
        assert!(failures.try_iter().eq([26 * MIB as u64, 9 * MIB as u64]));
        assert_eq!((cache.len(), (rig.reserved(), rig.alloc.stats().allocated_bytes)), (4 * MIB, before));
        assert_holds(&cache, &rig.stream, 7);

        rig.stall(&rig.stream);
        drop(squatter);
        cache.resize(32 * MIB, &rig.stream).unwrap();
        drop(cache);
        rig.buffer(32 * MIB);
    }

    #[host_only = "it would take all of a GPU"]
    fn a_growth_that_the_device_refuses_halfway_gives_its_pages_back(_rig: &Rig) {
        Rig::run(graphpool::Device::host(graphpool::HostOptions::default().capacity(64 << 20)), |rig| {
            let _elsewhere = Allocator::new(&rig.device).allocate(32 * MIB, &rig.stream).unwrap();
            let mut cache = growable(rig, MIB, 7);
            out_of_memory(cache.resize(40 * MIB, &rig.stream));
            assert_eq!((cache.len(), rig.reserved()), (MIB, 2 * MIB));
        });
    }

    fn the_guard_follows_the_end(rig: &Rig) {
        rig.alloc.set_checks(Checks::Full);
        let (mut cache, source, other) = (growable(rig, 1001, 1), rig.filled(4, 2), rig.new_stream());
        let overrun = |cache: &Buffer| rig.copy_bytes(span(cache).end, source.address(), 4);
        let overruns = || match rig.alloc.verify() {
            Err(Error::Corruption(report)) => report.faults.iter().filter(|fault| matches!(fault.kind, FaultKind::Overrun { offset: 0, .. })).count(),
            result => result.map(|()| 0).unwrap(),
        };
        for len in [1002, 3 * MIB + 1, 77] {
            overrun(&cache);
            rig.stall(&rig.stream);
            cache.resize(len, &rig.stream).unwrap();
            // The poison must not land on what another stream writes.
            cache.fill(&other, 3).unwrap();
            assert_eq!(overruns(), 1);
            assert_holds(&cache, &other, 3);
            assert_eq!(overruns(), 0);
            overrun(&cache);
            assert_eq!(overruns(), 1);
        }
        cache.resize(160, &rig.stream).unwrap();
        assert!(cache.view(80..160).unwrap().read::<f32>(&rig.stream).unwrap().iter().all(|value| value.is_nan()));
    }

    fn a_sleep_keeps_or_discards_the_present_length(rig: &Rig) {
        let (mut kept, mut discarded) = (growable(rig, 5 * MIB, 7), growable(rig, MIB, 1));
        discarded.set_on_sleep(OnSleep::Discard);
        let (graph, copy) = reader(rig, &kept);
        rig.alloc.sleep().unwrap();
        assert_eq!(rig.reserved(), 0);
        for result in [kept.resize(1, &rig.stream), kept.resize(GIB, &rig.stream), rig.alloc.allocate_growable(1, 1, &rig.stream).map(drop)] {
            assert!(matches!(result, Err(Error::Asleep { .. })), "{result:?}");
        }
        rig.alloc.wake().and_then(|()| kept.resize(9 * MIB, &rig.stream)).and_then(|()| graph.replay(&rig.stream)).unwrap();
        assert_holds(&copy, &rig.stream, 7);
        discarded.resize(2 * MIB, &rig.stream).unwrap();
        assert!(matches!(discarded.read::<u8>(&rig.stream), Err(Error::Discarded { .. })));
        discarded.fill(&rig.stream, 2).unwrap();
        assert_holds(&discarded, &rig.stream, 2);
    }

    fn the_history_has_each_length(rig: &Rig) {
        for level in [Level::CallSite, Level::Stacks] {
            rig.alloc.set_history(level);
            let mut cache = growable(rig, 0, 0);
            for (len, is_paused) in [(5 * MIB, false), (9 * MIB, true), (KIB, false)] {
                if is_paused {
                    rig.alloc.pause_history();
                }
                cache.resize(len, &rig.stream).unwrap();
                rig.alloc.resume_history();
                let snapshot = consistent(rig.alloc.snapshot());
                let sizes = crate::story::sizes(&snapshot, graphpool::snapshot::Action::Alloc);
                assert_eq!(sizes.last(), Some(&(len as u64)));
            }
            drop(cache);
            rig.trimmed();
        }
    }

    fn a_tree_replays_across_growth_and_is_refused_after_a_shrink(rig: &Rig) {
        let (mut tree, mut cache) = (GraphTree::new(&rig.alloc), growable(rig, 3 * MIB, 7));
        let window = cache.view(2 * MIB..3 * MIB).unwrap();
        let mut call = || tree.run("read", &rig.stream, None::<Buffer>, |_| Ok(vec![rig.alloc.allocate(MIB, &rig.stream).and_then(|copy| copy.copy_from(&rig.stream, &window).map(|()| copy))?]));
        for step in 0..6 {
            cache.resize((3 + step) * MIB, &rig.stream).unwrap();
            assert_holds(&call().unwrap()[0], &rig.stream, 7);
        }
        cache.resize(MIB, &rig.stream).unwrap();
        assert_shrunk(call(), [3 * MIB, MIB]);
        cache.resize(3 * MIB, &rig.stream).and_then(|()| window.fill(&rig.stream, 8)).unwrap();
        assert_holds(&call().unwrap()[0], &rig.stream, 8);
        assert_eq!(tree.stats().replays, 5);
    }

    fn a_replay_on_another_thread_either_runs_or_is_refused(rig: &Rig) {
        let (mut cache, other) = (growable(rig, 4 * MIB, 7), rig.new_stream());
        let tail = cache.view(4 * MIB - KIB..4 * MIB).unwrap();
        let (graph, ()) = rig.pool.capture(&rig.stream, |_| tail.fill(&rig.stream, 1)).unwrap();
        std::thread::scope(|scope| {
            let resizer = scope.spawn(|| [MIB, 4 * MIB].repeat(100).into_iter().for_each(|len| cache.resize(len, &other).unwrap()));
            while !resizer.is_finished() {
                for result in [graph.replay(&rig.stream), tail.fill(&rig.stream, 2)] {
                    assert!(matches!(result, Ok(()) | Err(Error::Shrunk { .. })), "{result:?}");
                }
            }
        });
        rig.stream.synchronize().unwrap();
    }
}
