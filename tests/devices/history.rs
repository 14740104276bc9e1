//! What snapshots say, at each level of history.

use std::hint::black_box;

use graphpool::history::{HistoryOptions, Level, SnapshotOptions};
use graphpool::snapshot::{Action, Block, BlockState, Missing, Snapshot};
use graphpool::{Allocator, Backing, Buffer, Checks, GraphTree, PoolOptions, raw};

use crate::rig::*;
use crate::story::*;

const MAKING_LINE: u32 = line!() + 4;

#[inline(never)]
fn making(rig: &Rig, bytes: usize) -> Buffer {
    black_box(rig.alloc.allocate(bytes, &rig.stream)).unwrap()
}

#[inline(never)]
fn losing(buffer: Buffer) {
    drop(buffer);
    black_box(());
}

fn block_of(snapshot: &Snapshot, buffer: &Buffer) -> Block {
    *snapshot.blocks().find(|(_, block)| block.address == buffer.address()).unwrap().1
}

suite! {
    fn a_live_block_keeps_its_stack_through_splits_merges_and_a_full_ring(rig: &Rig) {
        rig.alloc.set_history(HistoryOptions::new(Level::Stacks).events(50));
        let before: Vec<_> = (1..40).map(|size| rig.buffer(size * 700)).collect();
        let kept = making(rig, 311 * 411);
        drop(before);
        (1..1000).for_each(|size| drop([rig.buffer(size * 3000), rig.buffer(size)]));

        let snapshot = consistent(rig.alloc.snapshot());
        let block = block_of(&snapshot, &kept);
        assert_eq!((block.requested, block.state), (311 * 411, BlockState::Live));
        assert_eq!(line_in(&snapshot, block.stack, file!()), Some(MAKING_LINE));
        assert!(mentions(&snapshot, block.stack, "a_live_block_keeps_its_stack"));
    }

    fn the_last_event_after_a_trim_gives_memory_back(rig: &Rig) {
        for (backing, first, last) in [
            (Backing::Virtual, Action::SegmentMap, Action::SegmentUnmap),
            (Backing::Segments, Action::SegmentAlloc, Action::SegmentFree),
        ] {
            let alloc = Allocator::with_backing(&rig.device, backing);
            alloc.set_checks(Checks::Audit);
            alloc.set_history(Level::Stacks);
            raw::free(raw::allocate(&alloc, 3 * MIB + 1, &rig.stream).unwrap()).unwrap();
            alloc.trim().unwrap();
            let snapshot = consistent(alloc.snapshot());
            let found: Vec<_> = snapshot.events.iter().map(|event| (event.action, event.size as usize)).collect();
            let block = [Action::Alloc, Action::FreeRequested, Action::FreeCompleted].map(|action| (action, 3 * MIB + 1));
            assert_eq!(found, [&[(first, 4 * MIB)], &block[..], &[(last, 4 * MIB)]].concat());
            assert_eq!(snapshot.missing, Missing::default());
        }
    }

    fn each_level_knows_more_of_a_freed_block(rig: &Rig) {
        for level in [Level::Off, Level::CallSite, Level::Stacks] {
            rig.alloc.set_history(level);
            let live = making(rig, 100);
            losing(making(rig, 200));
            let snapshot = rig.alloc.snapshot();
            let line = |stack| line_in(&snapshot, stack, file!());
            assert_eq!(line(block_of(&snapshot, &live).stack), Some(MAKING_LINE));
            let last = |action| events(&snapshot, action).pop().map(|event| event.stack);
            assert_eq!(last(Action::Alloc).and_then(line), (level != Level::Off).then_some(MAKING_LINE));
            let has_free_site = last(Action::FreeRequested).is_some_and(|stack| mentions(&snapshot, stack, "losing"));
            assert_eq!(has_free_site, level == Level::Stacks);
        }
    }

    fn changing_the_level_keeps_the_events_and_returns_the_old_settings(rig: &Rig) {
        let stacks = HistoryOptions::new(Level::Stacks).events(77);
        assert_eq!(rig.alloc.set_history(stacks), HistoryOptions::default());
        let first = making(rig, 1);
        assert_eq!(rig.alloc.set_history(Level::CallSite), stacks);
        losing(making(rig, 2));
        assert_eq!(rig.alloc.set_history(stacks).level, Level::CallSite);
        losing(making(rig, 3));

        let snapshot = consistent(rig.alloc.snapshot());
        let allocations = events(&snapshot, Action::Alloc).into_iter();
        let innermost: Vec<_> = allocations.clone().map(|event| snapshot.stacks.frame_ids(event.stack)[0]).collect();
        assert_eq!(innermost, [innermost[0]; 3], "one line is one frame, with a stack or without");
        let found: Vec<_> = allocations.map(|event| (event.size, mentions(&snapshot, event.stack, "changing_the_level"))).collect();
        assert_eq!(found, [(1, true), (2, false), (3, true)]);

        rig.alloc.set_history(Level::Off);
        let snapshot = rig.alloc.snapshot();
        assert!(snapshot.events.is_empty() && mentions(&snapshot, block_of(&snapshot, &first).stack, "making"));
        rig.alloc.set_history(stacks);
        drop(first);
        assert!(consistent(rig.alloc.snapshot()).missing.began_mid_run);
    }

    fn skipped_actions_are_absent_and_every_event_has_its_note(rig: &Rig) {
        rig.alloc.set_history(Level::CallSite);
        for (bytes, note) in [(1, "forward"), (2, "backward"), (3, "")] {
            rig.alloc.set_history_note(note);
            drop(rig.buffer(bytes));
        }
        let snapshot = rig.alloc.snapshot_with(SnapshotOptions::default().free_requests(false));
        let found: Vec<_> = snapshot.events.iter().map(|event| (event.action, snapshot.note(event))).collect();
        let blocks = [Some("forward"), Some("backward"), None].map(|note| [(Action::Alloc, note), (Action::FreeCompleted, note)]);
        assert_eq!(found, [&[(Action::SegmentMap, Some("forward"))], blocks.as_flattened()].concat());
        assert_eq!(snapshot.missing.skipped, 3);
    }

    fn a_full_ring_keeps_the_newest_events_of_all_streams_in_order(rig: &Rig) {
        rig.alloc.set_history(HistoryOptions::new(Level::CallSite).events(900));
        let streams = [rig.new_stream(), rig.new_stream(), rig.new_stream()];
        let _anchors = streams.each_ref().map(|stream| rig.alloc.allocate(1, stream).unwrap());
        (1..=5000).for_each(|bytes| drop(rig.alloc.allocate(bytes, &streams[bytes * bytes / 1001 % 3])));
        let snapshot = consistent(rig.alloc.snapshot());
        assert_eq!(sizes(&snapshot, Action::Alloc), Vec::from_iter(4701..=5000));
        assert_eq!((snapshot.events.len(), snapshot.missing.overwritten), (900, 6 + 15_000 - 900));
    }

    fn a_pause_leaves_out_only_the_blocks_that_came_and_went_in_it(rig: &Rig) {
        rig.alloc.set_history(Level::CallSite);
        let early = rig.buffer(1);
        rig.alloc.pause_history();
        drop((early, rig.buffer(2), rig.buffer(5 * MIB)));
        let survivor = rig.buffer(3);
        rig.alloc.resume_history();
        drop((rig.buffer(4), survivor));

        let snapshot = consistent(rig.alloc.snapshot());
        assert_eq!(sizes(&snapshot, Action::Alloc), [1, 3, 4]);
        let Missing { gaps, skipped, bridged, .. } = snapshot.missing;
        assert_eq!((gaps, skipped, bridged), (1, 6, 1));
    }

    fn a_free_completes_when_the_other_stream_has_passed(rig: &Rig) {
        rig.alloc.set_history(Level::CallSite);
        let shared = rig.buffer(1000);
        shared.address_on(&rig.new_stream()).unwrap();
        drop(shared);
        let snapshot = consistent(rig.alloc.snapshot());
        assert_eq!(snapshot.segments[0].blocks[0].state, BlockState::Pending);
        assert_eq!(snapshot.events.last().unwrap().action, Action::FreeRequested);

        rig.trimmed();
        let snapshot = consistent(rig.alloc.snapshot());
        assert_eq!(sizes(&snapshot, Action::FreeCompleted), [1000]);
    }

    fn a_snapshot_tells_which_blocks_a_graph_pins(rig: &Rig) {
        let (input, _other) = (rig.buffer(512), rig.buffer(512));
        let _graph = rig.alloc.private_pool().capture(&rig.stream, |_| input.fill(&rig.stream, 0)).unwrap();
        let address = input.address();
        drop(input);
        let mut file = Vec::new();
        rig.alloc.snapshot().write(graphpool::snapshot::Format::Pickle, &mut file).unwrap();
        let snapshot = Snapshot::read(&file[..]).unwrap();
        let pinned = snapshot.blocks().filter(|(_, block)| block.pinned).map(|(_, block)| (block.address, block.state));
        assert_eq!(pinned.collect::<Vec<_>>(), [(address, BlockState::Pending)]);
    }

    fn a_snapshot_is_marked_in_the_next(rig: &Rig) {
        rig.alloc.set_history(Level::CallSite);
        let _live = rig.buffer(1000);
        assert_eq!(sizes(&rig.alloc.snapshot(), Action::Snapshot), [0; 0]);
        assert_eq!(sizes(&rig.alloc.snapshot(), Action::Snapshot), [1024]);
    }

    fn a_snapshot_in_a_capture_names_the_pool_and_leaves_the_capture_intact(rig: &Rig) {
        let pool = rig.alloc.private_pool_with(PoolOptions::default().name("decode"));
        let (graph, output) = pool.capture(&rig.stream, |_| {
            let output = making(rig, 512);
            output.fill(&rig.stream, 7)?;
            let snapshot = rig.alloc.snapshot();
            let (segment, block) = snapshot.blocks().next().unwrap();
            assert_eq!(snapshot.pool(segment.pool).unwrap().name.as_deref(), Some("decode"));
            assert!(mentions(&snapshot, block.stack, "making"), "a capture's stack is used");
            assert_eq!(segment.blocks[1].state, BlockState::GraphHeld);
            Ok(output)
        }).unwrap();
        graph.replay(&rig.stream).unwrap();
        assert_holds(&output, &rig.stream, 7);
    }

    fn a_trees_replays_add_events_only_when_they_are_verified(rig: &Rig) {
        rig.alloc.set_history(Level::CallSite);
        let mut tree = GraphTree::new(&rig.alloc);
        let counts = [(); 6].map(|()| {
            tree.step();
            let _outputs = tree.run(0, &rig.stream, [] as [&Buffer; 0], |_| Ok(vec![rig.filled(512, 1)])).unwrap();
            events(&consistent(rig.alloc.snapshot()), Action::Alloc).len()
        });
        assert_eq!(counts, [1, 2, 3, 4, 4, 5]);
    }

    fn many_events_share_their_frames(rig: &Rig) {
        #[inline(never)]
        fn nested(rig: &Rig, depth: usize) {
            if depth == 0 { losing(making(rig, 512)) } else { nested(rig, depth - 1) }
            black_box(());
        }
        rig.alloc.set_history(Level::Stacks);
        (0..10_000).for_each(|call| nested(rig, call % 20));
        let snapshot = rig.alloc.snapshot_with(SnapshotOptions::default().symbols(false));
        let stacks: std::collections::HashSet<_> = snapshot.events.iter().map(|event| event.stack).collect();
        assert!(snapshot.events.len() > 30_000 && (40..45).contains(&stacks.len()), "{}", stacks.len());
    }

    #[host_only = "it needs addr2line, which the machine with the GPU may lack"]
    fn frames_without_symbols_can_be_resolved_offline(rig: &Rig) {
        rig.alloc.set_history(Level::Stacks);
        losing(making(rig, 512));
        let snapshot = rig.alloc.snapshot_with(SnapshotOptions::default().symbols(false));
        let program = std::env::current_exe().unwrap();
        let frames = snapshot.stacks.frames(events(&snapshot, Action::Alloc)[0].stack);
        let ours = frames.filter(|frame| frame.file.as_deref() == program.to_str());
        let mut addr2line = std::process::Command::new("addr2line");
        addr2line.arg("-ie").arg(&program).args(ours.map(|frame| &frame.function));
        let lines = String::from_utf8(addr2line.output().unwrap().stdout).unwrap();
        assert!(lines.contains(&format!("{}:{MAKING_LINE}", file!())), "{lines}");
    }

    fn a_users_trait_on_the_allocator_keeps_its_frame(rig: &Rig) {
        trait Zeros {
            fn zeros(&self, rig: &Rig) -> Buffer;
        }
        impl Zeros for Allocator {
            #[inline(never)]
            fn zeros(&self, rig: &Rig) -> Buffer {
                black_box(making(rig, 512))
            }
        }
        rig.alloc.set_history(Level::Stacks);
        let buffer = rig.alloc.zeros(rig);
        let snapshot = rig.alloc.snapshot();
        assert!(mentions(&snapshot, block_of(&snapshot, &buffer).stack, "Zeros>::zeros"));
    }
}
