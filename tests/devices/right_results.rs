//! The safe API gives the bytes that a caller expects, or an error.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use graphpool::{Buffer, CaptureMode, Error, GraphSet, OnSleep, Result, Stream};

use crate::rig::*;

/// A set whose one graph copies `input`.
fn echo(rig: &Rig, input: &Buffer) -> GraphSet<u8, Buffer> {
    let mut set = GraphSet::new(rig.alloc.private_pool());
    set.capture(0, &rig.stream, |_| Ok(rig.copy_on(&rig.stream, input))).unwrap();
    set
}

fn discardable(rig: &Rig) -> Buffer {
    let buffer = rig.filled(4 * KIB, 7);
    buffer.set_on_sleep(OnSleep::Discard);
    buffer
}

fn nap(rig: &Rig) {
    rig.alloc.sleep().unwrap();
    rig.alloc.wake().unwrap();
}

suite! {
    fn a_read_never_gets_what_another_thread_has_replayed(rig: &Rig) {
        let (mut set, other) = (GraphSet::new(rig.alloc.private_pool()), rig.new_stream());
        for key in [10, 11] {
            set.capture(key, &rig.stream, |_| Ok(rig.filled(512, key))).unwrap();
        }
        let (copy, third) = (rig.buffer(512), rig.new_stream());
        type Read<'a> = &'a dyn Fn(&Buffer, &Stream) -> Result<Vec<u8>>;
        let reads: [Read; 3] = [
            &|output, stream| output.read(stream),
            &|output, stream| rig.alloc.copy_out(output, stream)?.read(stream),
            &|output, stream| copy.copy_from(stream, output).and_then(|()| copy.read(stream)),
        ];
        let is_over = AtomicBool::new(false);
        let wrong = std::thread::scope(|scope| {
            scope.spawn(|| while !is_over.load(Relaxed) {
                set.replay(&11, &other).and_then(|_| other.synchronize()).unwrap();
            });
            let results = (0..6000).map(|round| {
                reads[round % 3](set.replay(&10, &rig.stream)?, [&rig.stream, &third][round % 2])
            });
            let is_wrong = |result: &Result<Vec<u8>>| match result {
                Ok(bytes) => bytes[..] != [10; 512],
                Err(error) => !matches!(error, Error::Overwritten(_)),
            };
            let wrong = results.filter(is_wrong).count();
            is_over.store(true, Relaxed);
            wrong
        });
        assert_eq!(wrong, 0);
    }

    fn a_clone_or_view_belongs_to_the_replay_that_wrote_it(rig: &Rig) {
        let input = rig.filled(8, 1);
        let (graph, output) = rig.pool.capture(&rig.stream, |_| Ok(rig.copy_on(&rig.stream, &input))).unwrap();
        let before_any_replay = output.clone();
        graph.replay(&rig.stream).unwrap();
        let kept = [output.clone(), output.view(0..4).unwrap(), output.downgrade().upgrade().unwrap()];
        kept.iter().for_each(|kept| assert_holds(kept, &rig.stream, 1));

        input.fill(&rig.stream, 2).unwrap();
        graph.replay(&rig.stream).unwrap();
        for kept in kept {
            overwritten(kept.clone().read::<u8>(&rig.stream));
            overwritten(rig.alloc.copy_out(&kept, &rig.stream));
            overwritten(kept.address_on(&rig.stream));
        }
        [&output, &before_any_replay, &output.clone()].iter().for_each(|now| assert_holds(now, &rig.stream, 2));
    }

    fn a_graph_that_reads_a_kept_result_does_not_get_a_later_one(rig: &Rig) {
        let input = rig.filled(8, 1);
        let first = echo(rig, &input);
        let output = first.replay(&0, &rig.stream).unwrap();
        let (of_kept, of_latest) = (echo(rig, &output.clone()), echo(rig, output));
        assert_holds(of_kept.replay(&0, &rig.stream).unwrap(), &rig.stream, 1);

        input.fill(&rig.stream, 2).unwrap();
        first.replay(&0, &rig.stream).unwrap();
        overwritten(of_kept.replay(&0, &rig.stream));
        assert_holds(of_latest.replay(&0, &rig.stream).unwrap(), &rig.stream, 2);
    }

    fn a_graph_does_not_read_discarded_bytes(rig: &Rig) {
        type Body = fn(&Rig, &Buffer, &Buffer) -> Result<()>;
        let readers: [Body; 4] = [
            |rig, weights, output| output.copy_from(&rig.stream, weights),
            |rig, weights, output| rig.mix(output, 0, weights),
            |rig, weights, output| {
                rig.copy_unrecorded(output, weights);
                Ok(())
            },
            |rig, weights, output| weights.view(0..8)?.fill(&rig.stream, 7).and_then(|()| output.copy_from(&rig.stream, weights)),
        ];
        for (reader, is_owned) in readers.into_iter().flat_map(|reader| [(reader, true), (reader, false)]) {
            let weights = discardable(rig);
            let (graph, output) = rig.pool.capture(&rig.stream, |_| {
                let output = rig.filled(4 * KIB, 0);
                reader(rig, &weights, &output).map(|()| output)
            }).unwrap();
            let weights = is_owned.then_some(weights);
            graph.replay(&rig.stream).unwrap();
            nap(rig);
            assert!(matches!(graph.replay(&rig.stream), Err(Error::Discarded { .. })));
            if let Some(weights) = weights {
                weights.fill(&rig.stream, 7).unwrap();
                graph.replay(&rig.stream).unwrap();
                assert_holds(&output, &rig.stream, 7);
            }
        }
    }

    fn a_graph_that_writes_all_of_a_discarded_block_makes_it_usable(rig: &Rig) {
        let weights = discardable(rig);
        let (graph, ()) = rig.pool.capture(&rig.stream, |_| weights.fill(&rig.stream, 8)).unwrap();
        nap(rig);
        graph.replay(&rig.stream).unwrap();
        assert_holds(&weights, &rig.stream, 8);
    }

    fn a_persistent_block_is_unwritten_until_the_graph_that_fills_it_has_run(rig: &Rig) {
        let mut table = None;
        let (filler, ()) = rig.pool.capture(&rig.stream, |_| {
            table = Some(rig.alloc.persistent(|| rig.filled(KIB, 5)));
            Ok(())
        }).unwrap();
        let table = table.unwrap();
        let reader = echo(rig, &table);
        assert!(matches!(reader.replay(&0, &rig.stream), Err(Error::Unwritten { .. })));
        assert!(matches!(table.read::<u8>(&rig.stream), Err(Error::Unwritten { .. })));
        filler.replay(&rig.stream).unwrap();
        assert_holds(reader.replay(&0, &rig.stream).unwrap(), &rig.stream, 5);
    }

    fn a_capture_with_no_pool_cannot_allocate(rig: &Rig) {
        let fork = rig.new_stream();
        for has_cache in [false, true] {
            if has_cache {
                drop((rig.buffer(KIB), rig.alloc.allocate(KIB, &fork)));
            }
            rig.stream.begin_capture(CaptureMode::ThreadLocal).unwrap();
            fork.wait_for(&rig.stream).unwrap();
            let results = [&rig.stream, &fork].map(|stream| rig.alloc.allocate(KIB, stream));
            rig.stream.wait_for(&fork).unwrap();
            rig.stream.end_capture().unwrap();
            for result in results {
                assert!(matches!(&result, Err(error @ Error::NoPool) if error.to_string().contains("Pool::attach")), "{result:?}");
            }
        }
    }

    fn freeing_an_older_block_hides_no_leak(rig: &Rig) {
        for (old, new) in [(MIB, MIB), (8 * MIB, KIB)] {
            let (older, mut kept) = (rig.buffer(old), None);
            let result = rig.alloc.leak_scope(|| {
                drop(older);
                kept = Some(rig.buffer(new));
                Ok(())
            });
            assert!(matches!(&result, Err(Error::Retained(report)) if report.survivors.len() == 1), "{result:?}");
            let only_frees = || {
                drop(kept);
                rig.scratch(MIB)
            };
            rig.alloc.leak_scope(only_frees).unwrap();
        }
    }
}
