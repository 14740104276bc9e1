//! What a tree does for itself: copying inputs back, and not recording what will not repay the cost.

use std::process::Command;

use graphpool::{Buffer, Device, Error, GraphTree, HostOptions, Input, TreeOptions};

use crate::rig::*;
use crate::trees::{Tree, next};

/// The first argument of the suite's own program, when it is to run a tree with no `tracing` subscriber.
pub const CHILD: &str = "--tree-with-no-subscriber";

pub fn child() {
    Rig::run(Device::host(HostOptions::default()), |rig| {
        let mut tree = Tree::new(&rig.alloc);
        for call in 0..9 {
            tree.step();
            tree.run("counter", &rig.stream, None::<Buffer>, |_| Ok(vec![rig.filled(1, call)]))
                .unwrap();
        }
    });
}

fn call_with_key(rig: &Rig, tree: &mut GraphTree<u32>, key: u32) {
    tree.step();
    let results =
        tree.run(key, &rig.stream, None::<Buffer>, |_| Ok(vec![rig.filled(8, key as u8)]));
    assert_holds(&results.unwrap()[0], &rig.stream, key as u8);
}

suite! {
    fn a_write_to_a_copied_input_reaches_the_original(rig: &Rig) {
        for is_bare in [false, true] {
            let mut tree = Tree::new(&rig.alloc);
            for step in 1..=12 {
                let (cache, token) = (rig.filled(8, 0), rig.filled(4, step));
                tree.step();
                tree.run("append", &rig.stream, [cache.view(4..8).unwrap(), token], |x| {
                    if is_bare { rig.copy_unrecorded(&x[0], &x[1]) } else { x[0].copy_from(&rig.stream, &x[1])? }
                    Ok(vec![])
                }).unwrap();
                assert_eq!(cache.read::<u8>(&rig.stream).unwrap(), [0, 0, 0, 0, step, step, step, step]);
            }
            assert_eq!(tree.stats().replays, 10);
        }
    }

    fn inputs_that_share_bytes_still_share_them_in_the_graph(rig: &Rig) {
        for (second, replays) in [(0..8, 6), (4..8, 0)] {
            let mut tree = Tree::new(&rig.alloc);
            for step in 1..=8 {
                let block = rig.filled(8, 0);
                let inputs = [block.clone(), block.view(second.clone()).unwrap(), rig.filled(8, step)];
                tree.step();
                let results = tree.run("f", &rig.stream, inputs, |x| {
                    x[0].copy_from(&rig.stream, &x[2]).map(|()| vec![rig.copy_on(&rig.stream, &x[1])])
                }).unwrap();
                [&results[0], &block].iter().for_each(|buffer| assert_holds(buffer, &rig.stream, step));
            }
            assert_eq!(tree.stats().replays, replays);
        }
    }

    fn writing_an_input_directly_and_reading_its_copy_is_an_error_once(rig: &Rig) {
        let (mut tree, state, one) = (Tree::new(&rig.alloc), rig.filled(8, 0), rig.filled(1, 1));
        let mut errors = 0;
        for step in 1..=9 {
            tree.step();
            let body = |x: Vec<Buffer>| rig.mix(&state, 1, &one).map(|()| vec![rig.copy_on(&rig.stream, &x[0])]);
            match tree.run("f", &rig.stream, [&state], body) {
                Err(Error::InputUsedTwice { index: 0, .. }) => errors += 1,
                results => assert_holds(&results.unwrap()[0], &rig.stream, step),
            }
            assert_holds(&state, &rig.stream, step);
        }
        assert_eq!((errors, tree.stats().replays), (1, 6));
    }

    fn a_result_that_is_an_input_is_valid_when_the_call_returns(rig: &Rig) {
        let (mut tree, mut carried) = (Tree::new(&rig.alloc), rig.filled(KIB, 0));
        for step in 1..=12 {
            tree.step();
            let body = |x: Vec<Buffer>| Ok(vec![crate::trees::successor(rig, &x[0])?, x[0].clone()]);
            let mut results = tree.run("f", &rig.stream, [Input::from(&carried)], body).unwrap();
            assert_holds(&results[1], &rig.stream, step - 1);
            assert_holds(&results[0], &rig.stream, step);
            carried = results.swap_remove(0);
        }
        assert!(tree.stats().replays >= 8, "{:?}", tree.stats());
    }

    fn an_input_that_moves_among_a_parents_outputs_is_copied(rig: &Rig) {
        let mut tree = Tree::new(&rig.alloc);
        for step in 0..100 {
            tree.step();
            let experts = |_| Ok((0..20).map(|byte| rig.filled(KIB, byte)).collect());
            let outputs = tree.run("experts", &rig.stream, None::<Buffer>, experts).unwrap();
            let chosen = step % 20;
            assert_holds(&next(rig, &mut tree, "use", &outputs[usize::from(chosen)]), &rig.stream, chosen + 1);
        }
        let stats = tree.stats();
        assert!(stats.recordings <= 5 && stats.uncaptured_for_rerecording == 0, "{stats:?}");
    }

    fn keys_that_rarely_recur_stop_being_recorded_and_a_hot_one_still_is(rig: &Rig) {
        let mut tree = GraphTree::new(&rig.alloc);
        (0..2000).for_each(|call| call_with_key(rig, &mut tree, call / 2));
        let before = tree.stats();
        assert!(before.recordings <= 512 && before.uncaptured_for_cost >= 700, "{before:?}");
        (0..100).for_each(|_| call_with_key(rig, &mut tree, 5000));
        assert!(tree.stats().replays - before.replays >= 80, "{:?}", tree.stats());
    }

    fn with_little_credit_few_recordings_are_wasted(rig: &Rig) {
        let mut tree = GraphTree::with_options(&rig.alloc, TreeOptions::default().credit(8).default_credit(99));
        for request in 0..60 {
            let cache = rig.buffer(8);
            for position in 0..32 {
                tree.step();
                let append = |_| cache.fill(&rig.stream, position).map(|()| Vec::new());
                tree.run(position, &rig.stream, None::<Buffer>, append).unwrap();
                assert_holds(&cache, &rig.stream, position);
            }
            let stats = tree.stats();
            assert!(stats.recordings <= 9 + request / 4 && stats.replays == 0, "{stats:?}");
        }
    }

    fn with_little_credit_replays_earn_a_graph_for_every_key(rig: &Rig) {
        let mut tree = GraphTree::with_options(&rig.alloc, TreeOptions::default().credit(8));
        (0..40 * 16).for_each(|call| call_with_key(rig, &mut tree, call % 40));
        assert_eq!(tree.stats().graphs, 40, "{:?}", tree.stats());
    }

    fn a_warm_up_loop_records_beyond_the_credit(rig: &Rig) {
        let mut tree = GraphTree::with_options(&rig.alloc, TreeOptions::default().credit(0));
        (0..90).for_each(|call| call_with_key(rig, &mut tree, call / 3));
        tree.set_frozen(true);
        (0..30).for_each(|key| call_with_key(rig, &mut tree, key));
    }

    fn an_excluded_key_loses_its_graphs_and_runs_uncaptured(rig: &Rig) {
        let mut tree = GraphTree::new(&rig.alloc);
        (0..8).for_each(|call| call_with_key(rig, &mut tree, call % 2));
        tree.exclude(&0, "it talks to the host");
        (0..8).for_each(|call| call_with_key(rig, &mut tree, call % 2));
        let stats = tree.stats();
        assert_eq!((stats.graphs, stats.uncaptured_on_request, stats.replays), (1, 4, 8));
        tree.set_frozen(true);
        let refused = tree.run(0, &rig.stream, None::<Buffer>, Ok).unwrap_err();
        assert!(refused.to_string().contains("cannot be captured"), "{refused}");
    }

    fn a_first_run_can_be_repeated(rig: &Rig) {
        let mut tree = GraphTree::with_options(&rig.alloc, TreeOptions::default().first_run_outside(true));
        call_with_key(rig, &mut tree, 0);
        tree.repeat_first_run(&0);
        (0..4).for_each(|_| call_with_key(rig, &mut tree, 0));
        let stats = tree.stats();
        assert_eq!((stats.uncaptured_for_first_run, stats.warm_ups, stats.replays), (2, 1, 1));
    }

    fn a_closure_may_fill_its_cache_again_once_that_has_been_dropped(rig: &Rig) {
        let mut tree = GraphTree::with_options(&rig.alloc, TreeOptions::default().first_run_outside(true));
        for request in 0..3 {
            let mut cache = None;
            for _ in 0..6 {
                let use_cache = |_| cache.get_or_insert_with(|| rig.buffer(8)).fill(&rig.stream, request).map(|()| Vec::new());
                tree.run(0, &rig.stream, None::<Buffer>, use_cache).unwrap();
                assert_holds(cache.as_ref().unwrap(), &rig.stream, request);
            }
        }
        assert_eq!((tree.stats().uncaptured_for_first_run, tree.stats().replays), (3, 11));
    }

    fn the_budget_counts_host_memory(rig: &Rig) {
        let budget = 3 * MIB as u64;
        let mut tree = GraphTree::with_options(&rig.alloc, TreeOptions::default().max_bytes(budget));
        for call in 0..200 {
            call_with_key(rig, &mut tree, call / 4);
            assert!(tree.stats().bytes <= budget);
        }
        let stats = tree.stats();
        assert!(stats.host_bytes > 500 * stats.graphs && stats.bytes > 2 * MIB as u64 + stats.host_bytes, "{stats:?}");
    }

    #[host_only = "the child process uses the host device"]
    fn with_no_subscriber_the_reason_reaches_standard_error_once(_rig: &Rig) {
        let output = Command::new(std::env::current_exe().unwrap()).arg(CHILD).output().unwrap();
        let text = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success() && text.matches("runs uncaptured").count() == 1, "{text}");
        assert!(text.contains("\"counter\"") && text.contains(file!()), "{text}");
    }
}
