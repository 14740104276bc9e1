//! Checkpoint and restore.

use graphpool::history::{HistoryOptions, Level};
use graphpool::{Buffer, Checks, Claims, Error, Graph, raw};

use crate::rig::*;

fn capture(rig: &Rig, sizes: &[usize], byte: u8) -> (Graph, Vec<Buffer>) {
    rig.pool
        .capture(&rig.stream, |_| Ok(sizes.iter().map(|&size| rig.filled(size, byte)).collect()))
        .unwrap()
}

#[track_caller]
fn assert_live(rig: &Rig, buffers: &[Buffer]) {
    rig.pool.check_live(buffers.iter().map(Buffer::address)).unwrap();
    assert_eq!(
        rig.pool.stats().requested_bytes,
        buffers.iter().map(|buffer| buffer.len() as u64).sum::<u64>()
    );
}

suite! {
    fn restoring_at_once_changes_nothing(rig: &Rig) {
        let (_graph, outputs) = capture(rig, &[100, 3 * MIB + 1, 700], 1);
        let before = rig.alloc.stats();
        rig.pool.restore(&rig.pool.checkpoint().unwrap()).unwrap();
        assert_eq!(rig.alloc.stats(), before);
        assert_live(rig, &outputs);
    }

    fn any_layout_survives_a_round_trip(rig: &Rig) {
        let empty = rig.pool.checkpoint().unwrap();
        for kept in [&[5][..], &[5, 8], &[5, 6], &[0, 10]] {
            let (_graph, all) = capture(rig, &[512; 11], 1);
            let addresses: Vec<_> = all.iter().map(Buffer::address).collect();
            let outputs: Vec<_> = kept.iter().map(|&index| all[index].clone()).collect();
            drop(all);
            let full = rig.pool.checkpoint().unwrap();
            rig.pool.restore(&empty).unwrap();
            assert_live(rig, &[]);
            rig.pool.restore(&full).unwrap();
            assert_live(rig, &outputs);

            // The holes between them are free, and nothing else is.
            let (_filler, holes) = capture(rig, &vec![512; 11 - kept.len()], 2);
            let mut found: Vec<_> = holes.iter().chain(&outputs).map(Buffer::address).collect();
            found.sort_unstable();
            assert_eq!(found, addresses);
        }
    }

    fn later_outputs_become_transient_and_free_nothing_when_dropped(rig: &Rig) {
        let (_trunk, kept) = capture(rig, &[KIB], 1);
        let fork = rig.pool.checkpoint().unwrap();
        let (left, stale) = capture(rig, &[KIB], 2);
        rig.pool.restore(&fork).unwrap();
        assert_live(rig, &kept);

        let (right, fresh) = capture(rig, &[KIB], 3);
        assert_eq!(fresh[0].address(), stale[0].address());
        left.replay(&rig.stream).unwrap();
        assert_holds(&stale[0], &rig.stream, 2);
        right.replay(&rig.stream).unwrap();
        overwritten(stale[0].read::<u8>(&rig.stream));
        drop(stale);
        assert_live(rig, &[kept, fresh].concat());
    }

    fn the_dead_are_reclaimed_and_the_living_keep_their_size_and_stack(rig: &Rig) {
        let empty = rig.pool.checkpoint().unwrap();
        let (_graph, mut outputs) = capture(rig, &[100, 200, 300], 1);
        let (full, before) = (rig.pool.checkpoint().unwrap(), leak(rig.pool.check_live([])).unaccounted);
        rig.pool.restore(&empty).unwrap();
        let (twin, dead) = (outputs[1].clone(), outputs.remove(0).address());
        rig.pool.restore(&full).unwrap();

        assert_eq!(leak(rig.pool.check_live([])).unaccounted, before[..2]);
        assert!(!before[0].stack.is_empty());
        assert_eq!(capture(rig, &[100], 2).1[0].address(), dead);
        outputs.remove(0);
        assert_eq!(rig.pool.stats().live_blocks, 2);
        drop(twin);
        assert_live(rig, &outputs);
        drop(outputs);
        rig.pool.restore(&full).unwrap();
        assert_live(rig, &[]);
    }

    fn memory_that_the_pool_has_gained_since_is_free(rig: &Rig) {
        let (_small, kept) = capture(rig, &[2 * MIB], 1);
        let checkpoint = rig.pool.checkpoint().unwrap();
        let _large = capture(rig, &[40 * MIB], 2);
        rig.pool.restore(&checkpoint).unwrap();
        assert_live(rig, &kept);
        capture(rig, &[40 * MIB], 3);
        assert_eq!(rig.reserved(), 42 * MIB);
    }

    fn a_conflict_with_an_owned_block_changes_nothing(rig: &Rig) {
        let empty = rig.pool.checkpoint().unwrap();
        let (_graph, outputs) = capture(rig, &[KIB; 3], 1);
        let full = rig.pool.checkpoint().unwrap();
        rig.pool.restore(&empty).unwrap();
        let mut address = 0;
        let (_other, (movable, _)) = rig.pool.capture(&rig.stream, |_| {
            let movable = rig.buffer(KIB);
            address = raw::allocate(&rig.alloc, KIB, &rig.stream)?;
            Ok((movable, Claims::from_iter([address])))
        }).unwrap();

        let before = rig.alloc.stats();
        assert!(matches!(rig.pool.restore(&full), Err(Error::RestoreConflict { address: at, .. }) if at == address));
        assert_eq!(rig.alloc.stats(), before);
        rig.pool.check_live([movable.address(), address]).unwrap();
        assert_eq!(capture(rig, &[KIB], 2).1[0].address(), outputs[2].address());

        raw::free(address).unwrap();
        rig.pool.restore(&full).unwrap();
        assert_live(rig, &outputs);
    }

    fn a_block_that_is_nobodys_output_fails_the_restore(rig: &Rig) {
        let (empty, mut stash) = (rig.pool.checkpoint().unwrap(), Vec::new());
        let (_graph, outputs) = capture(rig, &[KIB], 1);
        leak(rig.pool.capture(&rig.stream, |_| {
            stash.push(rig.buffer(KIB));
            Ok(())
        }));
        assert_eq!(leak(rig.pool.restore(&empty)).unaccounted[0].address, stash[0].address());
        assert_live(rig, &[outputs, stash].concat());
    }

    fn a_checkpoint_is_for_one_pool_at_rest(rig: &Rig) {
        let checkpoint = rig.pool.checkpoint().unwrap();
        assert!(matches!(rig.alloc.private_pool().restore(&checkpoint), Err(Error::ForeignCheckpoint)));
        rig.pool.capture(&rig.stream, |_| {
            assert!(matches!(rig.pool.restore(&checkpoint), Err(Error::PoolBusy { .. })));
            assert!(matches!(rig.pool.checkpoint(), Err(Error::PoolBusy { .. })));
            Ok(())
        }).unwrap();
    }

    fn a_dead_output_that_another_pools_graph_pins_makes_way(rig: &Rig) {
        let empty = rig.pool.checkpoint().unwrap();
        let (_graph, outputs) = capture(rig, &[KIB], 1);
        let address = outputs[0].address();
        let other = rig.alloc.private_pool();
        let _reader = other.capture(&rig.stream, |_| Ok(rig.copy_on(&rig.stream, &outputs[0]))).unwrap();
        drop(outputs);
        assert_live(rig, &[]);
        assert_eq!(format!("{:?}", rig.pool.checkpoint().unwrap()), "Checkpoint { blocks: 0 }");
        assert_eq!(rig.pool.stats().pending_bytes, KIB as u64);

        rig.pool.restore(&empty).unwrap();
        assert_eq!(rig.pool.stats().pending_bytes, 0);
        assert_eq!(capture(rig, &[KIB], 2).1[0].address(), address);
    }

    fn the_history_shows_a_restore_as_frees_and_allocations(rig: &Rig) {
        use graphpool::snapshot::Action::{Alloc, FreeCompleted, FreeRequested};

        rig.alloc.set_history(HistoryOptions::new(Level::CallSite));
        let empty = rig.pool.checkpoint().unwrap();
        let (_graph, mut outputs) = capture(rig, &[100, 200], 1);
        let (full, other) = (rig.pool.checkpoint().unwrap(), rig.alloc.private_pool());
        let _reader = other.capture(&rig.stream, |_| Ok(rig.copy_on(&rig.stream, &outputs[1]))).unwrap();
        let (pinned, owned) = (outputs.pop().unwrap().address(), outputs[0].address());
        rig.pool.restore(&empty).unwrap();
        rig.pool.restore(&full).unwrap();

        let events = rig.alloc.snapshot().events;
        let actions = |address| -> Vec<_> {
            let of_block = events.iter().filter(|event| event.address == address && event.size <= 200);
            of_block.map(|event| event.action).collect()
        };
        assert_eq!(actions(owned), [Alloc, FreeRequested, FreeCompleted, Alloc]);
        assert_eq!(actions(pinned), [Alloc, FreeRequested, FreeCompleted]);
    }

    fn a_round_trip_leaves_nothing_for_a_leak_scope(rig: &Rig) {
        let empty = rig.pool.checkpoint().unwrap();
        let _held = capture(rig, &[KIB], 1);
        let full = rig.pool.checkpoint().unwrap();
        rig.alloc.leak_scope(|| rig.pool.restore(&empty).and_then(|()| rig.pool.restore(&full))).unwrap();
    }

    fn a_revived_address_keeps_its_site_and_its_guard(rig: &Rig) {
        rig.alloc.set_checks(Checks::Full);
        let (_graph, _) = rig.pool.capture(&rig.stream, |_| {
            Ok(Claims::from_iter([raw::allocate(&rig.alloc, KIB, &rig.stream)?]))
        }).unwrap();
        let state = || (leak(rig.pool.check_live([])).unaccounted, rig.pool.stats().allocated_bytes);
        let (before, checkpoint) = (state(), raw::Checkpoint::take(&rig.pool).unwrap());
        let address = before.0[0].address;
        assert!(before.1 > KIB as u64);
        raw::free(address).unwrap();
        checkpoint.restore(&rig.pool).unwrap();
        assert_eq!(state(), before);

        // It is an address like any other, so the next checkpoint has it too.
        let again = raw::Checkpoint::take(&rig.pool).unwrap();
        assert_eq!(format!("{again:?}"), "Checkpoint { addresses: 1 }");
        raw::free(address).unwrap();
        assert_eq!(again.restore(&rig.pool).unwrap().live, [address]);
        raw::free(address).unwrap();
    }
}
