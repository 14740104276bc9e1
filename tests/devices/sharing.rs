//! Several graphs in one pool, or in several.

use std::collections::HashSet;

use graphpool::{Error, GraphSet, Pool};

use crate::rig::*;

suite! {
    fn an_empty_capture_works_and_warns(rig: &Rig) {
        let capture = |bytes| rig.pool.capture(&rig.stream, |_| rig.scratch(bytes)).unwrap().0.replay(&rig.stream).unwrap();
        assert_eq!((warnings(|| capture(0)), warnings(|| capture(KIB))), (1, 0));
    }

    fn an_output_survives_its_graph_being_captured_again(rig: &Rig) {
        let outputs = [1, 2].map(|byte| {
            let (graph, output) = rig.pool.capture(&rig.stream, |_| Ok(rig.filled(KIB, byte))).unwrap();
            graph.replay(&rig.stream).unwrap();
            output
        });
        assert_holds(&outputs[0], &rig.stream, 1);
        assert_holds(&outputs[1], &rig.stream, 2);
    }

    fn chained_graphs_need_less_in_one_pool_than_in_two(rig: &Rig) {
        let reserved = |pools: [&Pool; 2]| {
            let (first, a) = pools[0].capture(&rig.stream, |_| Ok(rig.copy_on(&rig.stream, &rig.filled(KIB, 1)))).unwrap();
            let (second, b) = pools[1].capture(&rig.stream, |_| Ok(rig.copy_on(&rig.stream, &a))).unwrap();
            first.replay(&rig.stream).unwrap();
            rig.mix(&a, 2, &rig.filled(KIB, 3)).unwrap();
            second.replay(&rig.stream).unwrap();
            assert_holds(&b, &rig.stream, 5);
            rig.trimmed()
        };
        let separate = reserved([&rig.alloc.private_pool(), &rig.alloc.private_pool()]);
        assert_eq!(reserved([&rig.pool, &rig.pool]), separate - 2 * MIB);
    }

    fn graphs_in_separate_pools_do_not_wait_for_each_other(rig: &Rig) {
        let streams = [rig.new_stream(), rig.new_stream()];
        let graphs = [1, 2].map(|byte| {
            let copy = |_: &_| Ok(rig.copy_on(&rig.stream, &rig.filled(MIB, byte)));
            rig.alloc.private_pool().capture(&rig.stream, copy).unwrap()
        });
        (0..20).for_each(|round| graphs[round % 2].0.replay(&streams[round % 2]).unwrap());
        assert_holds(&graphs[0].1, &streams[0], 1);
        assert_holds(&graphs[1].1, &streams[1], 2);
    }

    fn a_pool_grows_only_by_what_its_blocks_need(rig: &Rig) {
        for (bytes, mebibytes) in [(512, 2), (MIB, 4), (MIB + 512, 4), (10 * MIB - 512, 30), (10 * MIB + 512, 32)] {
            let pool = rig.alloc.private_pool();
            let _graph = pool.capture(&rig.stream, |_| {
                drop([(); 3].map(|()| rig.filled(bytes, 1)));
                Ok(())
            }).unwrap();
            assert_eq!(pool.stats().reserved_bytes >> 20, mebibytes);
        }
    }

    fn a_free_that_is_pending_as_a_capture_begins_does_it_no_harm(rig: &Rig) {
        let (other, pending) = (rig.new_stream(), rig.buffer(2 * MIB));
        rig.stall(&other);
        pending.fill(&other, 1).unwrap();
        drop(pending);
        let options = graphpool::CaptureOptions::default().mode(graphpool::CaptureMode::Global);
        let (graph, output) = rig.pool.capture_with(&rig.stream, options, |_| Ok(rig.filled(2 * MIB, 2))).unwrap();
        graph.replay(&rig.stream).unwrap();
        assert_holds(&output, &rig.stream, 2);
    }

    fn pools_made_on_different_threads_have_different_names(rig: &Rig) {
        let make = || (0..50).map(|_| rig.alloc.private_pool().name().to_owned()).collect::<Vec<_>>();
        let names: HashSet<_> = std::thread::scope(|scope| {
            [(); 4].map(|()| scope.spawn(make)).into_iter().flat_map(|thread| thread.join().unwrap()).collect()
        });
        assert_eq!(names.len(), 200);
    }

    fn a_set_is_as_large_as_its_largest_graph(rig: &Rig) {
        let mut set = GraphSet::with_options(rig.pool.clone(), graphpool::CaptureOptions::default().stacks(false));
        let sizes = [3, 9, 1, 11, 5, 7, 2, 10, 4, 8, 6];
        for size in sizes {
            let body = |_: &_| Ok(rig.copy_on(&rig.stream, &rig.filled(2 * size * MIB, size as u8)));
            set.capture(size, &rig.stream, body).unwrap();
        }
        assert_eq!((set.keys().len(), set.pool().stats().reserved_bytes), (11, 44 * MIB as u64));
        sizes.iter().for_each(|size| assert_holds(set.replay(size, &rig.stream).unwrap(), &rig.stream, *size as u8));

        for size in 4..=11 {
            set.remove(&size).unwrap();
        }
        assert_eq!(rig.trimmed(), 12 * MIB);
    }

    fn a_set_changes_only_on_request_and_only_on_success(rig: &Rig) {
        let mut set = GraphSet::new(rig.pool.clone());
        let missing = set.replay(&"a", &rig.stream).unwrap_err();
        assert_eq!(missing.to_string(), "there is no graph for \"a\": it is not in the set\nnote: the call's work has not run");
        set.capture("a", &rig.stream, |_| Ok(rig.filled(KIB, 1))).unwrap();
        set.capture("a", &rig.stream, |_| Err(Error::other("no"))).unwrap_err();
        let first = set.replay(&"a", &rig.stream).unwrap();
        assert_holds(first, &rig.stream, 1);
        set.capture("a", &rig.stream, |_| Ok(rig.filled(KIB, 2))).unwrap();
        assert_holds(set.replay(&"a", &rig.stream).unwrap(), &rig.stream, 2);
        assert!(set.contains(&"a") && !set.contains(&"b"));
    }
}
