//! Trees: paths, branches and outputs.

use std::cell::Cell;

use graphpool::{Buffer, Error, GraphTree, Input, Result, TreeOptions};

use crate::rig::*;

pub type Tree = GraphTree<&'static str>;

/// A new block that holds one more than `x`, made by way of some scratch.
pub fn successor(rig: &Rig, x: &Buffer) -> Result<Buffer> {
    let y = rig.filled(x.len(), 1);
    rig.scratch(x.len())?;
    rig.mix(&y, 1, x).map(|()| y)
}

/// Calls [`successor`] through `tree`.
pub fn next<'a>(
    rig: &'a Rig,
    tree: &mut Tree,
    key: &'static str,
    x: impl Into<Input<'a>>,
) -> Buffer {
    tree.run(key, &rig.stream, [x], |x| Ok(vec![successor(rig, &x[0])?])).unwrap().remove(0)
}

/// Runs `body` as three steps, which warm up, record and replay.
pub fn thrice(tree: &mut Tree, mut body: impl FnMut(&mut Tree, u8)) {
    for round in 0..3 {
        tree.step();
        body(tree, round);
    }
}

/// The keys, indented as the tree prints them.
pub fn shape<K>(tree: &GraphTree<K>) -> String {
    let text = tree.to_string().replace('"', "");
    text.lines()
        .skip(1)
        .map(|line| line[2..].split(':').next().unwrap())
        .collect::<Vec<_>>()
        .join("|")
}

fn pair(rig: &Rig, tree: &mut Tree, x: &Buffer) -> Vec<Buffer> {
    tree.run("pair", &rig.stream, [x], |x| Ok(vec![successor(rig, &x[0])?, successor(rig, &x[0])?]))
        .unwrap()
}

suite! {
    fn a_key_runs_its_closure_less_and_less_and_its_work_every_time(rig: &Rig) {
        let (mut tree, runs) = (GraphTree::new(&rig.alloc), Cell::new(0));
        let (total, one) = (rig.filled(KIB, 0), rig.filled(KIB, 1));
        for key in [8; 10].into_iter().chain([16; 3]) {
            tree.run(key, &rig.stream, [Input::fixed(&total).written()], |x| {
                runs.set(runs.get() + 1);
                rig.mix(&x[0], 1, &one).map(|()| vec![])
            }).unwrap();
        }
        assert_holds(&total, &rig.stream, 13);
        let stats = tree.stats();
        assert_eq!((runs.get(), stats.warm_ups, stats.recordings, stats.replays, stats.verifications), (9, 2, 2, 9, 5));
        assert_eq!(shape(&tree), "8|16");
    }

    fn chained_calls_form_a_path_and_dead_outputs_end_it(rig: &Rig) {
        let mut tree = Tree::new(&rig.alloc);
        for round in 0..4 {
            let a = next(rig, &mut tree, "a", rig.filled(KIB, round));
            let b = next(rig, &mut tree, "b", &a);
            assert_holds(&next(rig, &mut tree, "c", &b), &rig.stream, round + 3);
            drop((a, b));
            assert_holds(&next(rig, &mut tree, "d", rig.filled(KIB, round)), &rig.stream, round + 1);
        }
        assert_eq!((shape(&tree), tree.stats().replays), ("a|  b|    c|d".into(), 8));
    }

    fn a_new_branch_restores_the_pool_to_warm_up_and_to_record(rig: &Rig) {
        let mut tree = Tree::new(&rig.alloc);
        for branch in ["left", "right"] {
            thrice(&mut tree, |tree, round| {
                let trunk = next(rig, tree, "trunk", rig.filled(KIB, round));
                assert_holds(&next(rig, tree, branch, &trunk), &rig.stream, round + 2);
                assert_holds(&trunk, &rig.stream, round + 1);
            });
        }
        assert_eq!((shape(&tree), tree.stats().restores), ("trunk|  left|  right".into(), 2));
    }

    fn two_branches_need_the_larger_and_not_the_sum(rig: &Rig) {
        let (mut tree, mut kept) = (Tree::new(&rig.alloc), Vec::new());
        for (branch, size) in [("left", 20), ("right", 30)] {
            thrice(&mut tree, |tree, _| {
                let trunk = tree.run("trunk", &rig.stream, None::<Buffer>, |_| Ok(vec![rig.filled(4 * MIB, 1)])).unwrap();
                kept.push(tree.run(branch, &rig.stream, &trunk, |_| Ok(vec![rig.filled(size * MIB, 2)])).unwrap());
            });
        }
        assert_eq!(tree.pool_stats().peak_reserved_bytes, 34 * MIB as u64);
    }

    fn only_warm_ups_and_recordings_have_live_blocks(rig: &Rig) {
        thrice(&mut Tree::new(&rig.alloc), |tree, round| {
            let output = next(rig, tree, "f", rig.filled(KIB, 1));
            assert_eq!(tree.pool_stats().live_blocks, u64::from(round < 2));
            let weak = output.downgrade();
            drop(output);
            assert_eq!((tree.pool_stats().live_blocks, weak.upgrade().is_some()), (0, false));
        });
    }

    fn a_restore_reclaims_the_outputs_that_have_died(rig: &Rig) {
        let mut tree = Tree::new(&rig.alloc);
        thrice(&mut tree, |tree, _| drop(pair(rig, tree, &rig.filled(KIB, 1))));
        for _ in 0..2 {
            let survivor = pair(rig, &mut tree, &rig.filled(KIB, 1)).remove(1);
            let output = next(rig, &mut tree, "consume", survivor);
            assert_eq!(tree.pool_stats().live_blocks, 1);
            assert_holds(&output, &rig.stream, 3);
        }
        assert_eq!((tree.stats().restores, tree.stats().recordings), (2, 2));
    }

    fn aliases_are_one_storage_on_every_run(rig: &Rig) {
        thrice(&mut Tree::new(&rig.alloc), |tree, _| {
            let first = tree.run("first", &rig.stream, None::<Buffer>, |_| {
                let block = rig.filled(KIB, 1);
                Ok(vec![block.view(8..16)?, block.clone(), rig.buffer(0), block.view(0..0)?])
            }).unwrap();
            let second = tree.run("second", &rig.stream, [&first[1]], |x| {
                let block = successor(rig, &x[0])?;
                Ok(vec![x[0].view(4..8)?, block.clone(), block])
            }).unwrap();
            let shared = |with: &Buffer| first.iter().chain(&second).map(|x| u8::from(x.shares_block(with))).collect::<Vec<_>>();
            assert_eq!((shared(&first[0]), shared(&second[1])), (vec![1, 1, 0, 1, 1, 0, 0], vec![0, 0, 0, 0, 0, 1, 1]));
            assert_eq!((first[0].address() - first[1].address(), second[0].len()), (8, 4));

            let (weak, empty_view, childs_view) = (first[1].downgrade(), first[3].clone(), second[0].clone());
            drop((first, second, childs_view));
            assert_holds(&weak.upgrade().unwrap(), &rig.stream, 1);
            drop(empty_view);
            assert_eq!((weak.upgrade().is_some(), tree.pool_stats().live_blocks), (false, 0));
        });
    }

    fn a_clone_or_a_view_alone_keeps_an_output_from_later_graphs(rig: &Rig) {
        let handles: [fn(&Buffer) -> Buffer; 2] = [Buffer::clone, |output| output.view(8..16).unwrap()];
        for handle in handles {
            let (mut tree, x) = (Tree::new(&rig.alloc), rig.filled(KIB, 1));
            thrice(&mut tree, |tree, _| drop(next(rig, tree, "f", &x)));
            thrice(&mut tree, |tree, _| {
                let kept = handle(&next(rig, tree, "f", &x));
                let later = tree.run("g", &rig.stream, None::<Buffer>, |_| Ok(vec![rig.filled(KIB, 9)])).unwrap();
                assert!(!overlap(&span(&kept), &span(&later[0])));
                assert_holds(&kept, &rig.stream, 2);
            });
            assert_eq!(shape(&tree), "f|  g");
        }
    }

    fn aliases_survive_a_restore_as_one_block(rig: &Rig) {
        let mut tree = Tree::new(&rig.alloc);
        let twins = |tree: &mut Tree| tree.run("twins", &rig.stream, None::<Buffer>, |_| {
            let (dead, kept) = (rig.filled(KIB, 1), rig.filled(KIB, 2));
            Ok(vec![dead.clone(), dead, kept.clone(), kept])
        }).unwrap();
        thrice(&mut tree, |tree, _| drop(twins(tree)));
        let mut kept = twins(&mut tree).split_off(2);
        drop(next(rig, &mut tree, "new", &kept[0]));
        for live in [1, 1] {
            assert_eq!(tree.pool_stats().live_blocks, live);
            assert_holds(&kept.pop().unwrap(), &rig.stream, 2);
        }
        assert_eq!(tree.pool_stats().live_blocks, 0);
    }

    fn an_output_of_an_earlier_step_is_an_error_once_overwritten(rig: &Rig) {
        let (mut tree, x) = (Tree::new(&rig.alloc), rig.filled(KIB, 1));
        let mut last = next(rig, &mut tree, "f", &x);
        for run in 2..=100 {
            tree.step();
            let copy = rig.alloc.copy_out(&last, &rig.stream).unwrap();
            let stale = std::mem::replace(&mut last, next(rig, &mut tree, "f", &x));
            let report = overwritten(stale.read::<u8>(&rig.stream));
            assert_eq!((report.written, report.by.number, &*report.by.graph), (run - 1, run, "\"f\""));
            overwritten(tree.run("g", &rig.stream, [stale], |_| panic!("it must not run")));
            assert_holds(&copy, &rig.stream, 2);
            assert_holds(&last, &rig.stream, 2);
        }
    }

    fn backward_reuses_the_outputs_that_it_is_given(rig: &Rig) {
        let backward = |tree: &mut Tree, saved: Input<'_>| {
            let stream = &rig.stream;
            tree.run("backward", stream, [saved], |mut x| {
                let gradient = successor(rig, &x.remove(0))?;
                Ok(vec![successor(rig, &gradient)?])
            }).unwrap().remove(0)
        };
        let forward = |tree: &mut Tree| tree.run("forward", &rig.stream, None::<Buffer>, |_| Ok(vec![rig.filled(KIB, 1)])).unwrap().remove(0);
        let mut tree = Tree::new(&rig.alloc);
        thrice(&mut tree, |tree, _| {
            let saved = forward(tree);
            let freed = saved.address();
            let result = backward(tree, saved.into());
            assert_eq!(result.address(), freed);
            assert_holds(&result, &rig.stream, 3);
        });

        // Any other handle keeps the block alive, and then the tree has to branch.
        thrice(&mut tree, |tree, _| {
            let saved = forward(tree);
            let kept = saved.view(0..8).unwrap();
            assert_holds(&backward(tree, saved.into()), &rig.stream, 3);
            assert_holds(&kept, &rig.stream, 1);
        });
        assert_eq!((shape(&tree), tree.stats().rerecorded_for_output), ("forward|  backward|  backward".into(), 1));
    }

    fn an_output_that_lives_longer_than_recorded_is_never_corrupted(rig: &Rig) {
        for (limit, rerecorded, uncaptured) in [(1, 1, 0), (0, 0, 3)] {
            let mut tree = Tree::with_options(&rig.alloc, TreeOptions::default().max_rerecordings(limit));
            for keep in [false, true] {
                thrice(&mut tree, |tree, _| {
                    let mut outputs = pair(rig, tree, &rig.filled(KIB, 1));
                    outputs.truncate(if keep { 2 } else { 1 });
                    let both = tree.run("both", &rig.stream, [&outputs[0]], |_| Ok(vec![rig.filled(KIB, 8), rig.filled(KIB, 9)])).unwrap();
                    assert_holds(&both[1], &rig.stream, 9);
                    outputs.iter().for_each(|output| assert_holds(output, &rig.stream, 2));
                });
            }
            assert_eq!((tree.stats().rerecorded_for_output, tree.stats().uncaptured_for_rerecording), (rerecorded, uncaptured));
        }
    }

    fn holding_outputs_with_no_steps_never_records_and_warns_once(rig: &Rig) {
        let (mut tree, x) = (Tree::with_options(&rig.alloc, TreeOptions::default().max_path(4)), rig.filled(KIB, 1));
        let mut held = Vec::new();
        assert_eq!(warnings(|| held.extend((0..10).map(|_| next(rig, &mut tree, "f", &x)))), 1);
        held.iter().for_each(|output| assert_holds(output, &rig.stream, 2));
        assert_eq!((tree.stats().recordings, tree.stats().uncaptured_for_path), (0, 6));
        thrice(&mut tree, |tree, _| held.push(next(rig, tree, "f", &x)));
        assert_eq!((tree.stats().recordings, tree.stats().replays), (1, 2));
    }

    fn two_forwards_and_a_backward_are_one_path(rig: &Rig) {
        for uncaptured in [false, true] {
            let mut tree = Tree::new(&rig.alloc);
            for _ in 0..4 {
                let saved = [1, 5].map(|byte| next(rig, &mut tree, "forward", rig.filled(KIB, byte)));
                let backward = |x: Vec<Buffer>| {
                    let sum = successor(rig, &x[0])?;
                    rig.mix(&sum, 1, &x[1]).map(|()| vec![sum])
                };
                let sum = if uncaptured { backward(saved.into()) } else { tree.run("backward", &rig.stream, saved, backward) };
                assert_holds(&sum.unwrap()[0], &rig.stream, 9);
            }
            assert_eq!(shape(&tree), if uncaptured { "forward|  forward" } else { "forward|  forward|    backward" });
        }
    }

    fn calls_can_come_from_any_stream(rig: &Rig) {
        let mut tree = Tree::new(&rig.alloc);
        for round in 0..4 {
            let stream = rig.new_stream();
            let output = tree.run("slow", &stream, [rig.filled_on(&stream, KIB, round)], |x| {
                rig.stall(&stream);
                Ok(vec![rig.copy_on(&stream, &x[0])])
            }).unwrap();
            assert_holds(&rig.copy_on(&stream, &output[0]), &stream, round);
        }
        assert_eq!(tree.pool_stats().peak_reserved_bytes, 2 * MIB as u64);
        let legacy = rig.device.legacy_stream();
        assert!(matches!(tree.run("new", &legacy, None::<Buffer>, |_| Ok(vec![])), Err(Error::LegacyStreamCapture)));
    }

    fn a_call_runs_after_the_last_whatever_the_tree_decides(rig: &Rig) {
        let other = rig.new_stream();
        for (max_graphs, new_step) in [(9, false), (9, true), (1, false)] {
            thrice(&mut Tree::with_options(&rig.alloc, TreeOptions::default().max_graphs(max_graphs)), |tree, round| {
                let first = tree.run("first", &rig.stream, [rig.filled(KIB, round)], |x| {
                    rig.stall(&rig.stream);
                    Ok(vec![successor(rig, &x[0])?])
                }).unwrap();
                if new_step {
                    tree.step();
                }
                let second = tree.run("second", &other, first, |x| Ok(vec![rig.copy_on(&other, &x[0])])).unwrap();
                assert_holds(&second[0], &other, round + 1);
            });
        }
    }

    fn one_trees_outputs_can_be_fixed_inputs_of_another(rig: &Rig) {
        let (mut producer, mut consumer) = (Tree::new(&rig.alloc), Tree::new(&rig.alloc));
        for (round, after) in (0..).zip(["a", "a", "b", "b", "b", "c", "c", "c"]) {
            producer.step();
            let output = next(rig, &mut producer, "f", rig.filled(KIB, round));
            if round < 2 {
                assert_holds(&next(rig, &mut consumer, "g", Input::fixed(&output)), &rig.stream, round + 2);
            }
            assert_holds(&next(rig, &mut producer, after, &output), &rig.stream, round + 2);
        }
    }

    fn a_result_from_outside_the_pool_is_never_shared_between_calls(rig: &Rig) {
        let (mut tree, other) = (Tree::new(&rig.alloc), rig.new_stream());
        let results = [1, 2, 3, 4, 5].map(|byte| tree.run("f", &rig.stream, [rig.filled(KIB, byte)], |x| {
            let result = rig.alloc.allocate(KIB, &other)?;
            result.copy_from(&rig.stream, &x[0]).map(|()| vec![result])
        }).unwrap());
        (1..).zip(&results).for_each(|(byte, result)| assert_holds(&result[0], &rig.stream, byte));
    }

    fn a_failed_call_leaves_the_path_intact(rig: &Rig) {
        thrice(&mut Tree::new(&rig.alloc), |tree, round| {
            let trunk = next(rig, tree, "trunk", rig.filled(KIB, 1));
            let mut stash = None;
            let failed = tree.run("leaf", &rig.stream, [&trunk], |x| {
                stash = Some(successor(rig, &x[0])?);
                Ok(vec![])
            });
            if round < 2 {
                assert!(leak(failed).unaccounted[0].stack.iter().any(|frame| frame.function.contains("successor")));
            }
            drop(stash);
            assert_holds(&next(rig, tree, "leaf", &trunk), &rig.stream, 3);
        });
    }

    fn clearing_or_dropping_a_tree_gives_its_memory_back(rig: &Rig) {
        let mut tree = Tree::with_options(&rig.alloc, TreeOptions::default().name("model"));
        let mut last = None;
        thrice(&mut tree, |tree, _| {
            let a = next(rig, tree, "a", rig.filled(KIB, 1));
            last = Some(next(rig, tree, "b", &a));
        });
        let text = tree.to_string();
        assert!(text.starts_with("tree \"model\": graphs 2, 2.3 MiB\n"), "{text}");
        assert!(text.ends_with("\n  \"a\": writes 3.0 KiB, replays 1\n    \"b\": writes 2.0 KiB, replays 1 <- last call"), "{text}");

        tree.clear();
        assert_eq!((rig.trimmed(), tree.stats().graphs, tree.stats().bytes), (2 * MIB, 0, 0));
        assert_holds(&last.take().unwrap(), &rig.stream, 3);
        assert_eq!(rig.trimmed(), 0);
        thrice(&mut tree, |tree, _| drop(next(rig, tree, "a", rig.filled(KIB, 1))));
        assert_eq!((shape(&tree), tree.stats().warm_ups), ("a".into(), 3));
    }
}
