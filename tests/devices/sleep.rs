//! Sleep and wake.

use graphpool::snapshot::Snapshot;
use graphpool::{
    Allocator, Buffer, CaptureOptions, Checks, Device, Error, GraphTree, HostOptions, OnSleep,
    Result,
};

use crate::rig::*;

#[track_caller]
fn assert_asleep<T: std::fmt::Debug>(result: Result<T>) {
    assert!(matches!(result, Err(Error::Asleep { .. })), "{result:?}");
}

#[track_caller]
fn assert_discarded<T: std::fmt::Debug>(result: Result<T>) {
    assert!(matches!(result, Err(Error::Discarded { .. })), "{result:?}");
}

fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

/// Enough for several threads and their staging buffers, with holes and odd ends.
struct Patchwork {
    blocks: Vec<Buffer>,
    noise: Vec<u8>,
}

impl Patchwork {
    fn new(rig: &Rig) -> Self {
        let sizes = [100 * MIB + 3, 5, 3 * MIB - 1, 700 * KIB, 45 * MIB + 777];
        let with_holes = sizes.map(|len| (rig.buffer(len), rig.buffer(len.min(2 * MIB))));
        let this =
            Self { blocks: with_holes.map(|(kept, _)| kept).into(), noise: noise(101 * MIB) };
        this.write(rig, 0);
        this
    }

    fn contents(&self, turn: usize) -> impl Iterator<Item = (&Buffer, &[u8])> {
        let blocks = self.blocks.iter().enumerate();
        blocks.map(move |(index, block)| (block, &self.noise[10 * turn + index..][..block.len()]))
    }

    fn write(&self, rig: &Rig, turn: usize) {
        self.contents(turn).for_each(|(block, bytes)| block.write(&rig.stream, bytes).unwrap());
    }

    #[track_caller]
    fn assert_intact(&self, rig: &Rig, turn: usize) {
        assert!(
            self.contents(turn)
                .all(|(block, bytes)| block.read::<u8>(&rig.stream).unwrap() == bytes)
        );
    }
}

suite! {
    fn a_wake_releases_the_host_copy_unless_that_is_kept(rig: &Rig) {
        let patchwork = Patchwork::new(rig);
        let on_host = || rig.alloc.stats().host_copy_bytes;
        let live = rig.alloc.stats().allocated_bytes;
        for (turn, keep) in [false, true, true, false].into_iter().enumerate() {
            rig.alloc.keep_host_copies(keep);
            assert_eq!(on_host() > 0, turn == 2);
            patchwork.write(rig, turn);
            rig.alloc.sleep().unwrap();
            assert!((live..live + MIB as u64).contains(&on_host()), "{}", on_host());
            rig.alloc.wake().unwrap();
            assert_eq!(on_host() > 0, keep);
            patchwork.assert_intact(rig, turn);
        }
    }

    fn a_kept_host_copy_follows_the_blocks_and_goes_with_them(rig: &Rig) {
        rig.alloc.keep_host_copies(true);
        let mut blocks = Vec::new();
        for (tag, len) in [(1, KIB), (2, 900 * KIB), (3, 40 * MIB)] {
            blocks.push((rig.filled(len, tag), tag));
            rig.alloc.sleep().and_then(|_| rig.alloc.wake()).unwrap();
            blocks.iter().for_each(|(block, tag)| assert_holds(block, &rig.stream, *tag));
        }
        rig.alloc.sleep().unwrap();
        rig.alloc.keep_host_copies(false);
        rig.alloc.keep_host_copies(true);
        rig.alloc.wake().unwrap();
        assert_holds(&blocks[2].0, &rig.stream, 3);
        drop(blocks);
        assert_eq!((rig.trimmed(), rig.alloc.stats().host_copy_bytes), (0, 0));
        assert!(rig.device.host_control().is_none_or(|host| host.pinnable_bytes() == u64::MAX));
    }

    #[host_only = "a GPU's host cannot be made to refuse"]
    fn a_host_that_will_not_pin_loses_nothing(_rig: &Rig) {
        for pinnable in [0, 70 << 20] {
            Rig::run(Device::host(HostOptions::default().pinnable(pinnable)), |rig| {
                let patchwork = Patchwork::new(rig);
                rig.alloc.keep_host_copies(true);
                rig.alloc.sleep().and_then(|_| rig.alloc.wake()).unwrap();
                patchwork.assert_intact(rig, 0);
            });
        }
    }

    #[host_only = "no GPU has more memory than any host"]
    fn a_sleep_that_the_host_has_no_room_for_is_refused_at_once(_rig: &Rig) {
        Rig::run(Device::host(HostOptions::default().capacity(1 << 44)), |rig| {
            let (small, vast) = (rig.filled(KIB, 7), rig.buffer(1 << 42));
            assert!(matches!(rig.alloc.sleep(), Err(Error::HostOutOfMemory)));
            assert_eq!(rig.alloc.stats().host_copy_bytes, 0);
            assert_holds(&rig.copy_on(&rig.stream, &small), &rig.stream, 7);
            vast.set_on_sleep(OnSleep::Discard);
            rig.alloc.sleep().and_then(|_| rig.alloc.wake()).unwrap();
            assert_holds(&small, &rig.stream, 7);
        });
    }

    #[host_only = "only a host device's calls can be made to fail"]
    fn a_failure_on_any_copying_thread_loses_nothing(rig: &Rig) {
        let (patchwork, host) = (Patchwork::new(rig), rig.device.host_control().unwrap());
        rig.alloc.trim().unwrap();
        for call in [40, 90] {
            host.fail_calls(call..call + 1);
            rig.alloc.sleep().unwrap_err();
            rig.alloc.sleep().unwrap();
            host.fail_calls(call..call + 1);
            rig.alloc.wake().unwrap_err();
            rig.alloc.wake().unwrap();
            patchwork.assert_intact(rig, 0);
        }
    }

    fn a_snapshot_shows_what_is_asleep(rig: &Rig) {
        let _awake = rig.buffer(KIB);
        let _asleep = rig.pool.capture(&rig.stream, |_| Ok(rig.filled(4 * MIB, 7))).unwrap();
        let asleep = |snapshot: &Snapshot| {
            let segments = snapshot.segments.iter().filter(|segment| segment.asleep);
            segments.map(|segment| segment.size as usize).collect::<Vec<_>>()
        };
        rig.pool.sleep().unwrap();
        let folder = tempfile::tempdir().unwrap();
        for path in ["asleep.pickle", "asleep.json"].map(|name| folder.path().join(name)) {
            rig.alloc.snapshot().save(&path).unwrap();
            assert_eq!(asleep(&Snapshot::open(&path).unwrap()), [4 * MIB]);
        }
        rig.pool.wake().unwrap();
        assert!(asleep(&rig.alloc.snapshot()).is_empty());
    }

    /// Sleep gives all memory back to the device and refuses every use. Waking restores the kept bytes
    /// at the same addresses.
    fn a_graph_replays_the_same_after_its_allocator_has_slept(rig: &Rig) {
        for checks in [Checks::Audit, Checks::Full] {
            rig.alloc.set_checks(checks);
            let [kept, discarded] = [35 * MIB + 5, 64 * MIB].map(|len| rig.buffer(len));
            kept.write(&rig.stream, &noise(kept.len())).unwrap();
            discarded.set_on_sleep(OnSleep::Discard);
            let (graph, output) = rig.pool.capture(&rig.stream, |_| {
                let staged = discarded.view(0..kept.len())?;
                staged.copy_from(&rig.stream, &kept).map(|()| rig.copy_on(&rig.stream, &staged))
            }).unwrap();
            graph.replay(&rig.stream).unwrap();
            let (expected, reserved) = (output.read::<u8>(&rig.stream).unwrap(), rig.trimmed() as u64);

            let before = rig.device.free_bytes().unwrap();
            assert_eq!(rig.alloc.sleep().unwrap(), reserved);
            assert_eq!(rig.device.free_bytes().unwrap() - before, reserved);
            assert_eq!((rig.trimmed(), rig.alloc.stats().sleeping_bytes, rig.alloc.sleep().unwrap()), (0, reserved, 0));
            assert_asleep(graph.replay(&rig.stream));
            assert_asleep(kept.read::<u8>(&rig.stream));
            assert_asleep(rig.alloc.allocate(1, &rig.new_stream()));
            assert_asleep(rig.pool.capture(&rig.stream, |_| Ok(())));
            rig.alloc.verify().unwrap();

            rig.alloc.wake().unwrap();
            assert_eq!((rig.reserved() as u64, rig.alloc.stats().sleeping_bytes), (reserved, 0));
            assert!(kept.read::<u8>(&rig.stream).unwrap() == expected && output.read::<u8>(&rig.stream).unwrap() == expected);
            assert_discarded(discarded.read::<u8>(&rig.stream));
            output.fill(&rig.stream, 0).unwrap();
            graph.replay(&rig.stream).unwrap();
            assert!(output.read::<u8>(&rig.stream).unwrap() == expected);
        }
    }

    fn a_discarded_block_is_an_error_until_it_is_written(rig: &Rig) {
        let [whole, part, declared] = [(); 3].map(|()| rig.filled(KIB, 1));
        let (first, output) = rig.pool.capture(&rig.stream, |_| Ok(rig.filled(KIB, 2))).unwrap();
        let (second, copy) = rig.pool.capture(&rig.stream, |_| Ok(rig.copy_on(&rig.stream, &output))).unwrap();
        first.replay(&rig.stream).unwrap();
        [&whole, &part, &declared, &output].iter().for_each(|block| block.set_on_sleep(OnSleep::Discard));
        rig.alloc.sleep().and_then(|_| rig.alloc.wake()).unwrap();

        assert_discarded(whole.copy_from(&rig.stream, &part));
        whole.fill(&rig.stream, 3).unwrap();
        assert_holds(&whole, &rig.stream, 3);
        part.view(0..8).unwrap().fill(&rig.stream, 3).unwrap();
        assert_discarded(part.address_on(&rig.stream));
        declared.mark_written();
        declared.address_on(&rig.stream).unwrap();
        assert_discarded(output.read::<u8>(&rig.stream));
        assert_discarded(second.replay(&rig.stream));
        first.replay(&rig.stream).and_then(|()| second.replay(&rig.stream)).unwrap();
        assert_holds(&copy, &rig.stream, 2);

        let address = part.address();
        drop(part);
        assert_eq!(rig.buffer(KIB).address_on(&rig.stream).unwrap(), address, "the next block there is not marked");
    }

    fn sleep_waits_for_a_graph_that_only_pins_the_pool(rig: &Rig) {
        let (other, elsewhere, ones) = (Allocator::new(&rig.device), rig.new_stream(), rig.filled(1, 1));
        let total = rig.filled(4 * MIB, 0);
        let (graph, ()) = other.private_pool().capture(&rig.stream, |_| {
            rig.stall(&rig.stream);
            rig.mix(&total, 1, &ones)
        }).unwrap();
        rig.stream.synchronize().unwrap();
        graph.replay(&elsewhere).unwrap();
        rig.alloc.sleep().unwrap();
        assert_asleep(graph.replay(&elsewhere));
        rig.alloc.wake().unwrap();
        assert_holds(&total, &rig.stream, 1);
    }

    fn one_pool_sleeps_while_the_others_work(rig: &Rig) {
        let options = CaptureOptions::default().transient(true);
        let (graph, output) = rig.pool.capture_with(&rig.stream, options, |_| Ok(rig.filled(8 * MIB, 7))).unwrap();
        rig.stall(&rig.stream);
        graph.replay(&rig.stream).unwrap();
        assert_eq!((rig.pool.sleep().unwrap(), rig.pool.is_asleep()), (8 * MIB as u64, true));
        let (awake, theirs) = rig.alloc.private_pool().capture(&rig.stream, |_| Ok(rig.filled(KIB, 1))).unwrap();
        awake.replay(&rig.stream).unwrap();
        assert_holds(&rig.copy_on(&rig.stream, &theirs), &rig.stream, 1);
        rig.pool.wake().and_then(|()| rig.pool.wake()).unwrap();
        assert_holds(&output, &rig.stream, 7);
    }

    fn a_wake_that_runs_out_of_memory_can_be_tried_again(rig: &Rig) {
        let (graph, output) = rig.pool.capture(&rig.stream, |_| Ok(rig.filled(40 * MIB, 7))).unwrap();
        graph.replay(&rig.stream).unwrap();
        rig.pool.sleep().unwrap();
        rig.alloc.set_limit(Some(64 * MIB as u64));
        let squatter = rig.buffer(32 * MIB);
        let report = out_of_memory(rig.pool.wake());
        assert_eq!((report.request, report.sleeping, rig.pool.stats().reserved_bytes), (40 * MIB as u64, 40 * MIB as u64, 0));
        assert_asleep(output.read::<u8>(&rig.stream));
        drop(squatter);
        rig.pool.wake().unwrap();
        assert_holds(&output, &rig.stream, 7);
    }

    fn what_is_dropped_asleep_is_gone_for_good(rig: &Rig) {
        rig.alloc.set_checks(Checks::Full);
        let (kept, dropped, pool) = (rig.filled(KIB, 7), rig.filled(8 * MIB, 1), rig.alloc.private_pool());
        let captured = pool.capture(&rig.stream, |_| Ok(rig.copy_on(&rig.stream, &dropped))).unwrap();
        rig.alloc.sleep().unwrap();
        drop((dropped, captured, pool));
        rig.alloc.wake().unwrap();
        assert_eq!((rig.trimmed(), rig.alloc.stats().sleeping_bytes), (2 * MIB, 0));
        assert_holds(&kept, &rig.stream, 7);

        let never_woken = Allocator::new(&rig.device);
        let _block = never_woken.allocate(KIB, &rig.stream).unwrap();
        never_woken.sleep().unwrap();
    }

    fn a_pool_cannot_sleep_in_its_own_capture(rig: &Rig) {
        let outside = rig.filled(KIB, 7);
        rig.pool.capture(&rig.stream, |_| {
            assert!(matches!(rig.pool.sleep(), Err(Error::PoolBusy { .. })));
            assert!(matches!(rig.alloc.sleep(), Err(Error::PoolBusy { .. })));
            Ok(rig.copy_on(&rig.stream, &outside))
        }).unwrap();
        assert_holds(&rig.copy_on(&rig.stream, &outside), &rig.stream, 7);
    }

    fn a_copy_on_another_thread_is_either_made_or_refused(rig: &Rig) {
        let (block, other) = (rig.filled(4, 0), rig.new_stream());
        std::thread::scope(|scope| {
            let sleeper = scope.spawn(|| (0..100).for_each(|_| rig.alloc.sleep().and_then(|_| rig.alloc.wake()).unwrap()));
            while !sleeper.is_finished() {
                block.write(&other, &[7u8; 4]).unwrap_or_else(|error| assert_asleep(Err::<(), _>(error)));
            }
        });
    }

    fn a_discarded_input_stops_its_reader_only_until_it_is_written(rig: &Rig) {
        let _stays_awake = rig.alloc.private_pool_with(graphpool::PoolOptions::default().backing(graphpool::Backing::Segments));
        let (first, output) = rig.pool.capture(&rig.stream, |_| Ok(rig.filled(KIB, 2))).unwrap();
        let (second, _copy) = rig.pool.capture(&rig.stream, |_| Ok(rig.copy_on(&rig.stream, &output))).unwrap();
        let (mut tree, weights) = (GraphTree::new(&rig.alloc), rig.filled(KIB, 1));
        let mut call = || tree.run("f", &rig.stream, [graphpool::Input::fixed(&weights)], |x| rig.copy_on(&rig.stream, &x[0]).address_on(&rig.stream).map(|_| vec![]));
        (0..3).for_each(|_| drop(call().unwrap()));
        first.replay(&rig.stream).unwrap();
        [&output, &weights].iter().for_each(|block| block.set_on_sleep(OnSleep::Discard));
        rig.alloc.sleep().and_then(|_| rig.alloc.wake()).unwrap();

        drop(output);
        assert_discarded(second.replay(&rig.stream));
        first.replay(&rig.stream).and_then(|()| second.replay(&rig.stream)).unwrap();
        assert_discarded(call());
        weights.fill(&rig.stream, 1).and_then(|()| call()).unwrap();
    }

    fn a_tree_can_sleep_in_the_middle_of_a_step(rig: &Rig) {
        let mut tree = GraphTree::new(&rig.alloc);
        let copy = |x: Vec<Buffer>| Ok(vec![rig.copy_on(&rig.stream, &x[0])]);
        for byte in 0..4 {
            tree.step();
            let hidden = tree.run("a", &rig.stream, [rig.filled(KIB, byte)], copy).unwrap();
            tree.sleep().unwrap();
            assert_asleep(tree.run("b", &rig.stream, &hidden, copy));
            tree.wake().unwrap();
            assert_holds(&tree.run("b", &rig.stream, &hidden, copy).unwrap()[0], &rig.stream, byte);
        }
        assert_eq!(tree.stats().replays, 4);
    }
}
