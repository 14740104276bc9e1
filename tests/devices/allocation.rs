//! Buffers, addresses and statistics, outside any capture.

use graphpool::{Allocator, Backing, raw};

use crate::rig::*;

suite! {
    fn a_hole_is_used_before_the_end_that_can_grow(rig: &Rig) {
        let [hole, _wall, end] = [12, 2, 8].map(|size| rig.buffer(size * MIB));
        drop((hole, end));
        let _both = [6, 16].map(|size| rig.buffer(size * MIB));
        assert_eq!(rig.reserved(), (12 + 2 + 16) * MIB);
    }

    fn blocks_are_aligned_and_keep_their_bytes(rig: &Rig) {
        let sizes = [1, 511, 512, 513, MIB, MIB + 1, 33 * MIB];
        let buffers: Vec<_> = (1..).zip(sizes).map(|(byte, size)| rig.filled(size, byte)).collect();
        for ((byte, size), buffer) in (1..).zip(sizes).zip(&buffers) {
            assert_eq!((buffer.address() % 512, buffer.len()), (0, size));
            assert_holds(buffer, &rig.stream, byte);
        }
    }

    fn zero_bytes_take_no_block(rig: &Rig) {
        let empty = rig.filled(0, 1);
        assert_eq!((empty.address(), empty.read::<u32>(&rig.stream).unwrap()), (0, vec![]));
        assert_eq!(raw::allocate(&rig.alloc, 0, &rig.stream).unwrap(), 0);
        raw::free(0).unwrap();
        assert_eq!(rig.alloc.stats(), Default::default());
    }

    fn only_what_is_missing_is_backed(rig: &Rig) {
        drop(rig.buffer(3 * MIB));
        assert_eq!(rig.reserved(), 4 * MIB);
        drop(rig.buffer(101 * MIB));
        assert_eq!(rig.reserved(), 102 * MIB);
    }

    fn a_hole_left_by_trim_is_backed_again(rig: &Rig) {
        let [low, middle, high] = [1, 2, 3].map(|byte| rig.filled(8 * MIB, byte));
        let hole = middle.address();
        drop(middle);
        assert_eq!(rig.alloc.trim().unwrap(), 8 * MIB as u64);
        let again = rig.filled(8 * MIB, 4);
        assert_eq!(again.address(), hole);
        for (buffer, byte) in [(&low, 1), (&again, 4), (&high, 3)] {
            assert_holds(buffer, &rig.stream, byte);
        }
    }

    fn the_driver_sees_memory_come_and_go(rig: &Rig) {
        drop(rig.buffer(512 * MIB));
        let free = rig.device.free_bytes().unwrap();
        rig.alloc.trim().unwrap();
        assert!(rig.device.free_bytes().unwrap() >= free + 512 * MIB as u64);
    }

    fn segments_are_released_only_whole(rig: &Rig) {
        let alloc = Allocator::with_backing(&rig.device, Backing::Segments);
        alloc.set_checks(rig.alloc.checks());
        drop(alloc.allocate(64 * MIB, &rig.stream).unwrap());
        let part = alloc.allocate(2 * MIB, &rig.stream).unwrap();
        part.fill(&rig.stream, 5).unwrap();
        // Virtual memory would extend the free 62 MiB instead.
        drop(alloc.allocate(64 * MIB, &rig.stream).unwrap());
        assert_eq!(alloc.stats().reserved_bytes, 128 * MIB as u64);
        assert_eq!(alloc.trim().unwrap(), 64 * MIB as u64);
        assert_holds(&part, &rig.stream, 5);
        drop(part);
        assert_eq!(alloc.trim().unwrap(), 64 * MIB as u64);
    }

    fn a_block_lives_until_its_last_clone_goes(rig: &Rig) {
        let first = rig.buffer(KIB);
        let (second, weak) = (first.clone(), first.downgrade());
        drop(first);
        let third = weak.upgrade().unwrap();
        assert_eq!(span(&third), span(&second));
        drop(second);
        assert_eq!(rig.alloc.stats().live_blocks, 1);
        drop(third);
        assert_eq!(rig.alloc.stats().live_blocks, 0);
    }

    fn address_reuse_does_not_revive_a_weak_buffer(rig: &Rig) {
        let buffer = rig.buffer(KIB);
        let (weak, address) = (buffer.downgrade(), buffer.address());
        drop(buffer);
        let successor = rig.buffer(KIB);
        assert_eq!(successor.address(), address);
        assert!(weak.upgrade().is_none());
        drop(successor);
        // Nor does a new lane, in the place of the one that this trim closes.
        rig.alloc.trim().unwrap();
        let _successor = rig.buffer(KIB);
        assert!(weak.upgrade().is_none());
    }

    fn a_view_owns_the_whole_block_and_covers_a_part(rig: &Rig) {
        let whole = rig.filled(8, 1);
        let (middle, weak) = (whole.view(2..6).unwrap(), whole.downgrade());
        middle.view(1..3).unwrap().fill(&rig.stream, 2).unwrap();
        assert!(middle.shares_block(&whole) && !middle.shares_block(&rig.buffer(8)));
        drop(whole);
        assert_eq!(weak.upgrade().unwrap().read::<u8>(&rig.stream).unwrap(), [1, 1, 1, 2, 2, 1, 1, 1]);
        assert_eq!(span(&middle.downgrade().upgrade().unwrap()), span(&middle));
    }

    fn ten_thousand_random_steps_change_no_live_buffer(rig: &Rig) {
        let (mut rng, mut live) = (fastrand::Rng::with_seed(1), Vec::new());
        for step in 0..10_000u32 {
            match rng.u8(..100) {
                0 => _ = rig.alloc.trim().unwrap(),
                1..48 if !live.is_empty() => {
                    let (buffer, tag) = live.swap_remove(rng.usize(..live.len()));
                    assert_holds(&buffer, &rig.stream, tag);
                }
                _ => live.push((rig.filled(rng.usize(1..2 * MIB) >> rng.u8(..12), step as u8), step as u8)),
            }
        }
        live.iter().for_each(|(buffer, tag)| assert_holds(buffer, &rig.stream, *tag));
    }

    fn an_address_alone_finds_its_allocator_from_any_thread(rig: &Rig) {
        let other = Allocator::new(&rig.device);
        let addresses = [&rig.alloc, &other].map(|alloc| raw::allocate(alloc, KIB, &rig.stream).unwrap());
        on_another_thread(|| raw::free(addresses[1])).unwrap();
        assert_eq!((rig.alloc.stats().live_blocks, other.stats().live_blocks), (1, 0));
        on_another_thread(|| raw::free_on(addresses[0], &rig.stream)).unwrap();
    }

    fn statistics_count_every_pool(rig: &Rig) {
        let kept = rig.buffer(1000);
        drop(rig.buffer(3 * MIB));
        let (_graph, _output) = rig.pool.capture(&rig.stream, |_| Ok(rig.filled(1, 0))).unwrap();

        let [all, default, private] = [rig.alloc.stats(), rig.alloc.default_pool_stats(), rig.pool.stats()];
        assert_eq!((default.requested_bytes, default.allocated_bytes), (1000, 1024));
        assert_eq!((default.allocations, default.frees, default.live_blocks), (2, 1, 1));
        assert_eq!((private.requested_bytes, private.allocated_bytes, private.captures), (1, 512, 1));
        assert_eq!((all.requested_bytes, all.allocated_bytes, all.live_blocks), (1001, 1536, 2));
        assert_eq!(all.reserved_bytes, default.reserved_bytes + private.reserved_bytes);
        assert_eq!(all.peak_requested_bytes, 3 * MIB as u64 + 1000);

        drop(kept);
        rig.alloc.reset_peaks();
        assert_eq!(rig.alloc.stats().peak_requested_bytes, 1);
    }

    fn a_peak_is_not_the_sum_of_its_streams_peaks(rig: &Rig) {
        let other = rig.new_stream();
        drop(rig.buffer(6 * KIB));
        drop(rig.alloc.allocate(5 * KIB, &other).unwrap());
        assert_eq!(rig.alloc.stats().peak_requested_bytes, 6 * KIB as u64);
        // Each stream stays below its own peak, and together they pass the device's.
        let _both = (rig.buffer(4 * KIB), rig.alloc.allocate(4 * KIB, &other).unwrap());
        assert_eq!(rig.alloc.stats().peak_requested_bytes, 8 * KIB as u64);
    }

    fn threads_keep_their_bytes_while_another_trims(rig: &Rig) {
        std::thread::scope(|scope| {
            let worker = |thread: u8| move || {
                let stream = if thread.is_multiple_of(2) { rig.new_stream() } else { rig.stream.clone() };
                let mut rng = fastrand::Rng::with_seed(thread.into());
                let mut held = Vec::new();
                for _ in 0..200 {
                    let size = 1 << rng.u32(4..22);
                    held.push(rig.filled_on(&stream, rng.usize(size..2 * size), thread));
                    if held.len() > 8 {
                        assert_holds(&held.swap_remove(rng.usize(..held.len())), &stream, thread);
                    }
                }
            };
            let workers: Vec<_> = (1..=6).map(|thread| scope.spawn(worker(thread))).collect();
            while !workers.iter().all(|worker| worker.is_finished()) {
                rig.alloc.trim().unwrap();
            }
        });
        assert_eq!(rig.alloc.stats().allocations, 1200);
    }
}
