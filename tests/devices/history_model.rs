//! A snapshot is consistent whatever the program does, and whatever the history is told meanwhile.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use graphpool::history::{HistoryOptions, Level, SnapshotOptions};
use graphpool::snapshot::{BlockState, Snapshot};
use graphpool::{Allocator, Buffer, GraphTree};

use crate::rig::*;
use crate::story::consistent;

fn snapshot(alloc: &Allocator) -> Snapshot {
    consistent(alloc.snapshot_with(SnapshotOptions::default().symbols(false)))
}

/// Does something to the history, and leaves it on.
fn meddle(alloc: &Allocator, random: &mut fastrand::Rng) {
    let level = [Level::CallSite, Level::Stacks][random.usize(..2)];
    let events = [20, 100_000, 100_000][random.usize(..3)];
    let options = HistoryOptions::new(level).events(events);
    match random.u8(..12) {
        0..3 => alloc.pause_history(),
        3..7 => alloc.resume_history(),
        7 => _ = alloc.set_history(options),
        8 => _ = alloc.set_history(options.max_bytes(random.usize(..400_000))),
        9 => _ = alloc.set_history(alloc.set_history(Level::Off)),
        _ => _ = snapshot(alloc),
    }
}

fn random_program(rig: &Rig, random: &mut fastrand::Rng, meddles: bool) {
    let (streams, mut tree) = ([rig.stream.clone(), rig.new_stream()], GraphTree::new(&rig.alloc));
    let (mut live, mut graphs, mut checkpoints) = (Vec::<Buffer>::new(), Vec::new(), Vec::new());
    for _ in 0..150 {
        let (bytes, stream) = (1 << random.u8(..22), &streams[random.usize(..2)]);
        let some = random.usize(..live.len().max(1));
        let body = |inputs: &[Buffer]| {
            // An input may have been overwritten, which is refused and changes nothing.
            inputs.iter().for_each(|input| _ = input.address_on(&rig.stream));
            rig.scratch(bytes).map(|()| vec![rig.filled(bytes, 1)])
        };
        let input = live.get(some..=some).unwrap_or_default().to_vec();
        match random.u8(..16) {
            0..3 => live.push(rig.alloc.allocate(bytes, stream).unwrap()),
            3..6 if !live.is_empty() => drop(live.swap_remove(some)),
            6 => input.iter().for_each(|buffer| _ = buffer.address_on(stream)),
            7 => _ = rig.trimmed(),
            8 => {
                let (graph, outputs) = rig.pool.capture(&rig.stream, |_| body(&input)).unwrap();
                _ = graph.replay(&rig.stream);
                graphs.push(graph);
                live.extend(outputs);
                checkpoints.push(rig.pool.checkpoint().unwrap());
            }
            9 => graphs.truncate(graphs.len() / 2),
            10 => {
                random.choice(&checkpoints).into_iter().for_each(|to| rig.pool.restore(to).unwrap())
            }
            11 | 12 => {
                let key = random.u8(..2);
                let body = |_| rig.scratch(512 << key).map(|()| vec![rig.filled(MIB << key, 1)]);
                let run = tree.run(key, &rig.stream, [] as [&Buffer; 0], body);
                live.extend(run.unwrap());
            }
            13 => tree.step(),
            _ if meddles => meddle(&rig.alloc, random),
            _ => {}
        }
        rig.alloc.validate().unwrap();
    }
    let (snapshot, stats) = (snapshot(&rig.alloc), rig.alloc.stats());
    let bytes = |state| -> u64 {
        snapshot
            .blocks()
            .filter(|(_, block)| block.state == state)
            .map(|(_, block)| block.size)
            .sum()
    };
    let reserved = snapshot.segments.iter().map(|segment| segment.size).sum();
    assert_eq!(
        (bytes(BlockState::Live), bytes(BlockState::Pending), reserved),
        (stats.allocated_bytes, stats.pending_bytes, stats.reserved_bytes)
    );
}

suite! {
    fn random_programs_tell_a_consistent_story(rig: &Rig) {
        rig.for_each_case(60, proptest::num::u64::ANY, |rig, seed| {
            rig.alloc.set_history(Level::CallSite);
            random_program(rig, &mut fastrand::Rng::with_seed(seed), seed % 4 > 0);
            rig.trimmed();
            snapshot(&rig.alloc);
        });
    }

    fn snapshots_are_consistent_while_threads_allocate(rig: &Rig) {
        rig.alloc.set_history(Level::CallSite);
        let is_over = &AtomicBool::new(false);
        std::thread::scope(|scope| {
            let threads = [0, 1, 2].map(|seed| scope.spawn(move || {
                let mut random = fastrand::Rng::with_seed(seed);
                for _ in 0..20 {
                    let (stream, mut live) = (rig.new_stream(), [const { None }; 8]);
                    for _ in 0..300 {
                        live[random.usize(..8)] = Some(rig.alloc.allocate(1 << random.u8(..22), &stream).unwrap());
                    }
                    rig.trimmed();
                }
            }));
            scope.spawn(|| {
                let results = threads.map(|thread| thread.join());
                is_over.store(true, Relaxed);
                assert!(results.iter().all(Result::is_ok));
            });
            let mut random = fastrand::Rng::with_seed(3);
            while !is_over.load(Relaxed) {
                meddle(&rig.alloc, &mut random);
                snapshot(&rig.alloc);
            }
        });
    }
}
