//! Trees: eviction.

use graphpool::{Buffer, GraphTree, TreeOptions};

use crate::rig::*;
use crate::trees::*;

/// Warms up and records `key`, or replays it twice.
fn use_scratch<K: std::hash::Hash + Eq + std::fmt::Debug + Copy>(
    rig: &Rig,
    tree: &mut GraphTree<K>,
    key: K,
    bytes: usize,
) {
    for _ in 0..2 {
        tree.run(key, &rig.stream, None::<Buffer>, |_| rig.scratch(bytes).map(|()| vec![]))
            .unwrap();
    }
}

suite! {
    fn the_least_recently_used_graph_is_evicted(rig: &Rig) {
        let mut tree = Tree::with_options(&rig.alloc, TreeOptions::default().max_graphs(2).max_rerecordings(0));
        ["a", "b", "a", "c"].iter().for_each(|key| use_scratch(rig, &mut tree, key, KIB));
        assert_eq!((shape(&tree), tree.stats().evicted_for_graphs), ("a|c".into(), 1));
        // Being evicted does not count against a key.
        use_scratch(rig, &mut tree, "b", KIB);
        assert_eq!(shape(&tree), "b|c");
    }

    fn the_current_path_is_never_evicted_to_make_room(rig: &Rig) {
        let mut tree = Tree::with_options(&rig.alloc, TreeOptions::default().max_graphs(2));
        thrice(&mut tree, |tree, _| {
            let last = ["a", "b", "c"].iter().fold(rig.filled(KIB, 0), |x, key| next(rig, tree, key, x));
            assert_holds(&last, &rig.stream, 3);
        });
        assert_eq!((shape(&tree), tree.stats().uncaptured_for_budget), ("a|  b".into(), 2));
    }

    fn a_graph_too_large_for_the_budget_runs_uncaptured_and_evicts_nothing(rig: &Rig) {
        let mut tree = Tree::with_options(&rig.alloc, TreeOptions::default().max_bytes(10 * MIB as u64));
        use_scratch(rig, &mut tree, "small", 4 * MIB);
        (0..2).for_each(|_| use_scratch(rig, &mut tree, "large", 20 * MIB));
        assert_eq!((shape(&tree), tree.stats().uncaptured_for_budget), ("small".into(), 2));
        assert_eq!(tree.pool_stats().reserved_bytes, 4 * MIB as u64);
    }

    fn one_oversized_input_does_not_keep_smaller_ones_from_being_recorded(rig: &Rig) {
        let mut tree = Tree::with_options(&rig.alloc, TreeOptions::default().max_bytes(10 * MIB as u64));
        for size in [8 * MIB, KIB] {
            thrice(&mut tree, |tree, _| drop(next(rig, tree, "f", rig.filled(size, 1))));
        }
        assert_eq!((tree.stats().uncaptured_for_budget, tree.stats().replays), (1, 2));
    }

    fn a_path_that_never_fits_is_not_recorded_for_ever(rig: &Rig) {
        let mut tree = Tree::with_options(&rig.alloc, TreeOptions::default().max_bytes(7 * MIB as u64).max_rerecordings(2));
        for _ in 0..10 {
            let held = ["a", "b"].map(|key| tree.run(key, &rig.stream, None::<Buffer>, |_| Ok(vec![rig.filled(4 * MIB, 1)])).unwrap());
            held.iter().for_each(|output| assert_holds(&output[0], &rig.stream, 1));
            assert!(tree.stats().bytes <= 7 * MIB as u64);
        }
        assert_eq!((tree.stats().recordings, tree.stats().uncaptured_for_budget), (4, 6));
    }

    fn ten_thousand_keys_keep_to_a_budget_that_includes_the_executables(rig: &Rig) {
        let budget = 64 * MIB as u64;
        let options = TreeOptions::default().max_bytes(budget).max_graphs(usize::MAX).stacks(false);
        let mut tree = GraphTree::with_options(&rig.alloc, options);
        use_scratch(rig, &mut tree, 0, 0);
        let free = rig.device.free_bytes().unwrap();
        for key in 1..10_000 {
            use_scratch(rig, &mut tree, key, if key % 1000 == 0 { 4 * MIB } else { KIB });
            assert!(tree.stats().bytes <= budget && tree.pool_stats().reserved_bytes <= budget);
        }
        assert!(tree.stats().graphs > 50 && tree.stats().evicted_for_bytes > 9000, "{:?}", tree.stats());
        assert!(free.saturating_sub(rig.device.free_bytes().unwrap()) <= budget);
    }

    fn the_estimate_covers_what_the_driver_takes_for_graphs(rig: &Rig) {
        for (graphs, nodes) in [(1000, 1), (20, 3000)] {
            let mut tree = GraphTree::with_options(&rig.alloc, TreeOptions::default().stacks(false));
            rig.alloc.trim().unwrap();
            let (x, free) = (rig.buffer(8), rig.device.free_bytes().unwrap());
            for key in (0..2 * graphs).map(|call| call / 2) {
                tree.run(key, &rig.stream, None::<Buffer>, |_| (0..nodes).try_for_each(|_| rig.mix(&x, 1, &x)).map(|()| vec![])).unwrap();
            }
            rig.stream.synchronize().unwrap();
            let taken = free.saturating_sub(rig.device.free_bytes().unwrap());
            assert!(taken <= tree.stats().bytes, "{graphs} graphs of {nodes} nodes took {taken} bytes");
        }
    }
}
