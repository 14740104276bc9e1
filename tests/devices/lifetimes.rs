//! Memory stays while anything needs it, and no longer.

use graphpool::{Allocator, Backing, Checks, PoolOptions};

use crate::rig::*;

suite! {
    fn trim_keeps_what_a_graph_uses_and_nothing_else(rig: &Rig) {
        let capture = |size| rig.pool.capture(&rig.stream, |_| rig.scratch(size * MIB)).unwrap().0;
        let (small, large) = (capture(8), capture(24));
        assert_eq!(rig.trimmed(), 24 * MIB);
        large.replay(&rig.stream).unwrap();
        drop(large);
        assert_eq!(rig.trimmed(), 8 * MIB);
        small.replay(&rig.stream).unwrap();
        rig.stream.synchronize().unwrap();
    }

    fn trim_inside_a_capture_keeps_what_it_has_used(rig: &Rig) {
        let (graph, ()) = rig.pool.capture(&rig.stream, |_| {
            drop(rig.filled(8 * MIB, 1));
            assert_eq!(rig.trimmed(), 8 * MIB);
            Ok(())
        }).unwrap();
        graph.replay(&rig.stream).unwrap();
        rig.stream.synchronize().unwrap();
    }

    fn a_dropped_graph_keeps_its_memory_until_its_replay_ends(rig: &Rig) {
        let result = rig.buffer(8 * MIB);
        let (graph, ()) = rig.pool.capture(&rig.stream, |_| {
            rig.stall(&rig.stream);
            result.copy_from(&rig.stream, &rig.filled(8 * MIB, 1))
        }).unwrap();
        let elsewhere = rig.new_stream();
        graph.replay(&elsewhere).unwrap();
        drop(graph);
        drop(rig.filled(8 * MIB, 2));
        assert_eq!(rig.trimmed(), 8 * MIB);
        assert_holds(&result, &elsewhere, 1);
    }

    fn an_output_outlives_its_graph_and_its_pool(rig: &Rig) {
        let pool = rig.alloc.private_pool();
        let (graph, output) = pool.capture(&rig.stream, |_| {
            drop(rig.filled(8 * MIB, 1));
            Ok(rig.filled(KIB, 2))
        }).unwrap();
        drop(pool);
        graph.replay(&rig.stream).unwrap();
        drop(graph);
        assert_eq!(rig.trimmed(), 2 * MIB);
        assert_holds(&output, &rig.stream, 2);
    }

    fn a_pool_is_reusable_after_its_last_graph_in_any_drop_order(rig: &Rig) {
        for round in (0..1000).map(|round| round as u8) {
            let (graph, output) = rig.pool.capture(&rig.stream, |_| Ok(rig.filled(4 * MIB, round))).unwrap();
            graph.replay(&rig.stream).unwrap();
            assert_holds(&output, &rig.stream, round);
            if round % 2 == 0 { drop((graph, output)) } else { drop((output, graph)) }
            if round % 10 == 0 {
                assert_eq!(rig.trimmed(), 0);
            }
        }
        assert!(rig.pool.stats().peak_reserved_bytes <= 12 * MIB as u64);
    }

    fn dead_pools_give_way_to_new_ones_without_a_trim(rig: &Rig) {
        for _ in 0..100 {
            let (graph, _) = rig.alloc.private_pool().capture(&rig.stream, |_| Ok(rig.filled(4 * MIB, 1))).unwrap();
            graph.replay(&rig.stream).unwrap();
            rig.stream.synchronize().unwrap();
        }
        assert!(rig.alloc.stats().peak_reserved_bytes <= 20 * MIB as u64);
    }

    fn a_graph_keeps_the_outside_blocks_that_it_was_seen_to_use(rig: &Rig) {
        let other = Allocator::new(&rig.device);
        for owner in [&rig.alloc, &other] {
            owner.set_checks(Checks::Off);
            let weights = owner.allocate(4 * MIB, &rig.stream).unwrap();
            weights.fill(&rig.stream, 1).unwrap();
            let (graph, output) = rig.pool.capture(&rig.stream, |_| Ok(rig.copy_on(&rig.stream, &weights))).unwrap();
            let weak = weights.downgrade();
            drop(weights);
            assert!(weak.upgrade().is_none());
            owner.trim().unwrap();
            owner.allocate(4 * MIB, &rig.stream).unwrap().fill(&rig.stream, 2).unwrap();
            graph.replay(&rig.stream).unwrap();
            assert_holds(&output, &rig.stream, 1);
            assert_eq!(owner.default_pool_stats().pending_bytes, 4 * MIB as u64);

            drop(graph);
            rig.alloc.trim().unwrap();
            assert_eq!(owner.default_pool_stats().pending_bytes, 0);
        }
    }

    fn with_no_audit_a_block_freed_while_its_stream_is_capturing_is_kept(rig: &Rig) {
        rig.alloc.set_checks(Checks::Off);
        let (here, there) = (rig.buffer(KIB), rig.buffer(2 * KIB));
        let unrelated = rig.alloc.allocate(4 * KIB, &rig.new_stream()).unwrap();
        let _graph = rig.pool.capture(&rig.stream, |_| {
            drop((here, unrelated));
            on_another_thread(|| drop(there));
            Ok(())
        }).unwrap();
        rig.alloc.trim().unwrap();
        assert_eq!(rig.alloc.stats().pending_bytes, 3 * KIB as u64);
    }

    fn a_graph_keeps_an_earlier_output_that_it_reads_mapped(rig: &Rig) {
        let (first, saved) = rig.pool.capture(&rig.stream, |_| Ok(rig.filled(4 * MIB, 1))).unwrap();
        let (second, copy) = rig.pool.capture(&rig.stream, |_| Ok(rig.copy_on(&rig.stream, &saved))).unwrap();
        first.replay(&rig.stream).unwrap();
        drop((first, saved));
        assert_eq!(rig.trimmed(), 8 * MIB);
        second.replay(&rig.stream).unwrap();
        assert_holds(&copy, &rig.stream, 1);
    }

    fn blocks_born_in_a_capture_can_be_used_unrecorded_on_their_own_stream(rig: &Rig) {
        let (result, elsewhere) = (rig.buffer(2 * MIB), rig.new_stream());
        for persistent in [true, false] {
            let mut block = None;
            let (graph, ()) = rig.pool.capture(&rig.stream, |capture| {
                let make = || rig.filled(2 * MIB, 1);
                block = Some(if persistent { rig.alloc.persistent(make) } else { make() });
                capture.claim(&block.as_ref().filter(|_| !persistent));
                Ok(())
            }).unwrap();
            graph.replay(&elsewhere).unwrap();
            elsewhere.synchronize().unwrap();
            drop(graph);

            result.fill(&rig.stream, 0).unwrap();
            rig.stall(&rig.stream);
            rig.copy_unrecorded(&result, &block.take().unwrap());
            rig.pool.trim().unwrap();
            assert_eq!(rig.trimmed(), 2 * MIB);
            assert_holds(&result, &rig.stream, 1);
        }
    }

    fn another_pools_output_freed_in_a_capture_on_its_stream_is_pinned(rig: &Rig) {
        let other = rig.alloc.private_pool();
        let (first, output) = other.capture(&rig.stream, |_| Ok(rig.filled(2 * MIB, 1))).unwrap();
        first.replay(&rig.stream).unwrap();
        let (second, copy) = rig.pool.capture(&rig.stream, |_| {
            let copy = rig.buffer(2 * MIB);
            rig.copy_unrecorded(&copy, &{ output });
            Ok(copy)
        }).unwrap();
        drop((first, other));
        assert_eq!(rig.trimmed(), 4 * MIB);
        second.replay(&rig.stream).unwrap();
        assert_holds(&copy, &rig.stream, 1);
    }

    fn a_pool_of_segments_goes_back_only_after_its_last_block(rig: &Rig) {
        let pool = rig.alloc.private_pool_with(PoolOptions::default().backing(Backing::Segments));
        let block = pool.warm_up(&rig.stream, |_| {
            rig.scratch(4 * MIB)?;
            Ok(rig.filled(6 * MIB, 1))
        }).unwrap();
        // Two segments, where the default pool extends one range.
        assert_eq!(pool.stats().reserved_bytes, 10 * MIB as u64);
        drop(pool);
        assert_eq!(rig.trimmed(), 6 * MIB);
        assert_holds(&block, &rig.stream, 1);
    }

    fn an_allocator_returns_its_memory_when_the_last_of_anything_goes(rig: &Rig) {
        for last in 0..4 {
            let alloc = Allocator::new(&rig.device);
            let pool = alloc.private_pool();
            let (graph, output) = pool.capture(&rig.stream, |_| alloc.allocate(256 * MIB, &rig.stream)).unwrap();
            graph.replay(&rig.stream).unwrap();
            let mut owners: Vec<Box<dyn Send>> = vec![Box::new(alloc), Box::new(pool), Box::new(graph), Box::new(output)];
            let last = owners.swap_remove(last);
            drop(owners);
            let free = rig.device.free_bytes().unwrap();
            on_another_thread(|| drop(last));
            assert!(rig.device.free_bytes().unwrap() >= free + 256 * MIB as u64);
        }
    }
}
