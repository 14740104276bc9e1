//! Trees: fixed, copied and written inputs.

use graphpool::{Buffer, Error, Input, TreeOptions};

use crate::rig::*;
use crate::trees::*;

/// Doubles its input in place, and adds one.
fn update<'a>(rig: &'a Rig, tree: &mut Tree, x: Input<'a>) {
    tree.run("update", &rig.stream, [x.written()], |x| {
        rig.mix(&x[0], 2, &rig.filled(1, 1)).map(|()| vec![])
    })
    .unwrap();
}

suite! {
    fn a_copied_input_can_move_and_a_fixed_one_is_recorded_again(rig: &Rig) {
        let (mut tree, inputs) = (Tree::new(&rig.alloc), [1, 2].map(|byte| rig.filled(KIB, byte)));
        for index in [0, 0, 0, 1, 1, 0] {
            assert_holds(&next(rig, &mut tree, "copied", &inputs[index]), &rig.stream, index as u8 + 2);
            assert_holds(&next(rig, &mut tree, "fixed", Input::fixed(&inputs[index])), &rig.stream, index as u8 + 2);
        }
        assert_eq!((shape(&tree), tree.stats().rerecorded_for_input), ("copied|fixed|fixed".into(), 1));
    }

    fn any_number_of_inputs_of_any_size_and_alignment_are_copied(rig: &Rig) {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut sizes: Vec<_> = (0..40).map(|_| rng.usize(1..100 * KIB) >> rng.u8(..14)).collect();
        sizes.extend([0, 15, 16, 17, MIB, MIB + 1]);
        let mut tree = Tree::new(&rig.alloc);
        // The kernel that makes these copies is loaded on first use, which must harm no capture.
        let (elsewhere, global) = (rig.new_stream(), graphpool::CaptureOptions::default().mode(graphpool::CaptureMode::Global));
        rig.pool.capture_with(&elsewhere, global, |_| {
            on_another_thread(|| thrice(&mut tree, |tree, _| {
                let bytes: Vec<Vec<u8>> = sizes.iter().map(|&size| (0..size).map(|_| rng.u8(..)).collect()).collect();
                let inputs = bytes.iter().map(|bytes| {
                    let offset = [0, 1, 8, 16][rng.usize(..4)];
                    let input = rig.buffer(offset + bytes.len()).view(offset..offset + bytes.len()).unwrap();
                    input.write(&rig.stream, bytes).map(|()| input).unwrap()
                });
                let copy = |x: Vec<Buffer>| Ok(x.iter().map(|x| rig.copy_on(&rig.stream, x)).collect());
                let outputs = tree.run("f", &rig.stream, inputs, copy).unwrap();
                assert!(outputs.iter().map(|output| output.read::<u8>(&rig.stream).unwrap()).eq(bytes));
            }));
            Ok(rig.filled_on(&elsewhere, KIB, 1))
        }).unwrap();
        assert_eq!(tree.stats().replays, 1);
    }

    fn an_input_of_another_size_gets_another_graph(rig: &Rig) {
        let mut tree = Tree::new(&rig.alloc);
        for size in [KIB, KIB, 2 * KIB, 0, KIB, 2 * KIB, 0] {
            let output = next(rig, &mut tree, "f", rig.filled(size, 1));
            assert_eq!(output.read::<u8>(&rig.stream).unwrap(), vec![2; size]);
        }
        assert_eq!((tree.stats().recordings, tree.stats().replays), (3, 3));
    }

    fn an_outside_buffer_in_place_of_an_output_makes_a_sibling(rig: &Rig) {
        let (mut tree, outside) = (Tree::new(&rig.alloc), rig.filled(KIB, 7));
        for from_outside in [false, true] {
            thrice(&mut tree, |tree, _| {
                let a = next(rig, tree, "a", rig.filled(KIB, 1));
                let b = next(rig, tree, "b", if from_outside { &outside } else { &a });
                assert_holds(&b, &rig.stream, if from_outside { 8 } else { 3 });
            });
        }
        assert_eq!((shape(&tree), tree.stats().restores), ("a|  b|  b".into(), 1));
    }

    fn a_fixed_input_needs_no_alignment(rig: &Rig) {
        let (mut tree, whole) = (Tree::new(&rig.alloc), rig.filled(KIB, 0));
        let odd = whole.view(3..10).unwrap();
        thrice(&mut tree, |tree, round| {
            odd.fill(&rig.stream, round).unwrap();
            assert_holds(&next(rig, tree, "f", Input::fixed(&odd)), &rig.stream, round + 1);
        });
        assert_eq!(tree.stats().replays, 1);
    }

    fn a_result_that_aliases_an_input_or_a_constant_is_that_very_storage(rig: &Rig) {
        let (weights, constant) = (rig.filled(KIB, 1), rig.filled(KIB, 2));
        let mut tree = Tree::new(&rig.alloc);
        thrice(&mut tree, |tree, round| {
            let copied = rig.filled(KIB, round).view(16..KIB).unwrap();
            let results = tree.run("f", &rig.stream, [Input::fixed(&weights), (&copied).into()], |x| {
                Ok(vec![x[0].clone(), constant.view(8..16)?, x[1].view(8..16)?, x[1].clone()])
            }).unwrap();
            for (result, (source, offset)) in results.iter().zip([(&weights, 0), (&constant, 8), (&copied, 8), (&copied, 0)]) {
                assert!(result.shares_block(source) && result.address() == source.address() + offset);
            }
            assert_eq!(tree.pool_stats().live_blocks, 0);
        });
        assert_eq!(tree.stats().replays, 1);
    }

    fn a_write_to_a_copied_input_runs_uncaptured_with_one_warning(rig: &Rig) {
        let (mut tree, x) = (Tree::new(&rig.alloc), rig.filled(KIB, 0));
        assert_eq!(warnings(|| thrice(&mut tree, |tree, _| update(rig, tree, (&x).into()))), 1);
        assert_holds(&x, &rig.stream, 7);
        assert_eq!((tree.stats().uncaptured_for_write, tree.stats().graphs), (3, 0));
    }

    fn a_write_to_an_input_in_place_is_captured(rig: &Rig) {
        let (mut tree, fixed) = (Tree::new(&rig.alloc), rig.filled(KIB, 0));
        thrice(&mut tree, |tree, _| {
            let output = next(rig, tree, "a", rig.filled(KIB, 1));
            update(rig, tree, (&output).into());
            update(rig, tree, Input::fixed(&fixed));
            assert_holds(&output, &rig.stream, 5);
        });
        assert_holds(&fixed, &rig.stream, 7);
        assert_eq!(tree.stats().replays, 3);

        let (_output, outside) = (next(rig, &mut tree, "a", rig.filled(KIB, 1)), rig.filled(KIB, 1));
        update(rig, &mut tree, (&outside).into());
        assert_holds(&outside, &rig.stream, 3);
        assert_eq!(tree.stats().uncaptured_for_write, 1);
    }

    fn a_copy_is_not_made_of_what_the_call_writes_to(rig: &Rig) {
        let (mut tree, x) = (Tree::new(&rig.alloc), rig.filled(KIB, 0));
        thrice(&mut tree, |tree, round| {
            let results = tree.run("f", &rig.stream, [Input::fixed(&x).written(), (&x).into()], |x| {
                rig.mix(&x[0], 1, &rig.filled(1, 1))?;
                Ok(vec![successor(rig, &x[1])?])
            }).unwrap();
            assert_holds(&results[0], &rig.stream, round + 2);
        });
    }

    fn the_last_steps_outputs_can_be_the_next_ones_inputs(rig: &Rig) {
        let mut tree = Tree::new(&rig.alloc);
        let mut state = vec![rig.filled(KIB, 0), rig.filled(KIB, 100)];
        for _ in 0..10 {
            tree.step();
            // Each result lies where the other input is copied to.
            state = tree.run("swap", &rig.stream, state, |x| {
                let [a, b] = [successor(rig, &x[0])?, successor(rig, &x[1])?];
                drop(x);
                let (low, high) = (rig.copy_on(&rig.stream, &a), rig.copy_on(&rig.stream, &b));
                Ok(vec![high, low])
            }).unwrap();
        }
        assert_holds(&state[0], &rig.stream, 10);
        assert_holds(&state[1], &rig.stream, 110);
        assert_eq!(tree.stats().replays, 8);
    }

    fn a_prompts_cache_can_be_carried_through_many_steps_in_place(rig: &Rig) {
        let mut tree = Tree::new(&rig.alloc);
        for request in 0..4 {
            tree.step();
            let cache = next(rig, &mut tree, "prefill", rig.filled(KIB, request));
            let mut expected = request + 1;
            thrice(&mut tree, |tree, _| {
                update(rig, tree, Input::fixed(&cache));
                // This knows nothing of the cache, and must still keep off it.
                next(rig, tree, "sample", rig.filled(4 * KIB, 0));
                expected = 2 * expected + 1;
                assert_holds(&cache, &rig.stream, expected);
            });
        }
        assert_eq!(shape(&tree), "update|  sample|prefill|update|  sample");
        assert_eq!(tree.stats().uncaptured_for_write, 0);
    }

    fn a_graph_that_captures_an_output_never_replays_on_another(rig: &Rig) {
        let mut tree = Tree::with_options(&rig.alloc, TreeOptions::default().max_rerecordings(2));
        let mut history = Vec::new();
        for round in 0..8 {
            tree.step();
            let output = history.push_mut(next(rig, &mut tree, "a", rig.filled(KIB, round)));
            let result = tree.run("b", &rig.stream, None::<Buffer>, |_| Ok(vec![successor(rig, output)?])).unwrap();
            assert_holds(&result[0], &rig.stream, round + 2);
        }
        overwritten(tree.run("b", &rig.stream, None::<Buffer>, |_| Ok(vec![successor(rig, &history[3])?])));
        assert_eq!((tree.stats().dropped_for_input, tree.stats().uncaptured_for_rerecording), (3, 4));
    }

    fn reloading_weights_now_and_then_never_reaches_the_limit(rig: &Rig) {
        let mut tree = Tree::with_options(&rig.alloc, TreeOptions::default().max_rerecordings(0));
        for byte in 0..3 {
            let weights = rig.filled(KIB, byte);
            (0..40).for_each(|_| assert_holds(&next(rig, &mut tree, "f", Input::fixed(&weights)), &rig.stream, byte + 1));
        }
        assert_eq!((tree.stats().recordings, tree.stats().uncaptured_for_rerecording), (3, 0));
    }

    fn a_frozen_tree_refuses_a_graph_whose_captured_buffer_has_died(rig: &Rig) {
        let (mut tree, weights) = (Tree::new(&rig.alloc), rig.filled(KIB, 1));
        let call = |tree: &mut Tree, weights: &Buffer| tree.run("f", &rig.stream, None::<Buffer>, |_| Ok(vec![successor(rig, weights)?]));
        thrice(&mut tree, |tree, _| drop(call(tree, &weights).unwrap()));
        tree.set_frozen(true);
        drop(weights);
        assert!(matches!(call(&mut tree, &rig.filled(KIB, 9)), Err(Error::NoGraph { .. })));
    }

    fn past_the_limit_a_moved_input_runs_uncaptured_with_one_warning(rig: &Rig) {
        let mut tree = Tree::with_options(&rig.alloc, TreeOptions::default().max_rerecordings(0));
        let inputs = [0, 1, 2].map(|byte| rig.filled(KIB, byte));
        let calls = || for index in [0, 0, 1, 2, 0, 1] {
            assert_holds(&next(rig, &mut tree, "f", Input::fixed(&inputs[index])), &rig.stream, index as u8 + 1);
        };
        assert_eq!(warnings(calls), 1);
        assert_eq!((tree.stats().uncaptured_for_rerecording, tree.stats().replays), (3, 1));
    }

    fn graphs_go_when_a_static_input_loses_its_last_owner(rig: &Rig) {
        for declared in [true, false] {
            let (mut tree, weights, x) = (Tree::new(&rig.alloc), rig.filled(8 * MIB, 1), rig.filled(KIB, 1));
            thrice(&mut tree, |tree, _| {
                let a = next(rig, tree, "a", &x);
                let inputs = declared.then(|| Input::fixed(&weights));
                let b = tree.run("b", &rig.stream, inputs, |_| Ok(vec![successor(rig, &weights.view(0..KIB)?)?])).unwrap();
                next(rig, tree, "c", &b[0]);
                drop(a);
            });
            drop(weights);
            tree.step();
            assert_eq!((shape(&tree), tree.stats().dropped_for_input), ("a".into(), 2));
            assert_eq!(rig.trimmed(), 4 * MIB);
        }
    }

    fn a_frozen_tree_replays_or_refuses(rig: &Rig) {
        let (mut tree, [weights, other]) = (Tree::new(&rig.alloc), [1, 2].map(|byte| rig.filled(KIB, byte)));
        thrice(&mut tree, |tree, _| drop(next(rig, tree, "f", Input::fixed(&weights))));
        tree.set_frozen(true);
        let before = tree.stats();
        for (key, input) in [("g", Input::fixed(&weights)), ("f", Input::fixed(&other)), ("f", Input::from(&other).written())] {
            let refused = tree.run(key, &rig.stream, [input], |_| -> graphpool::Result<Vec<Buffer>> { panic!("it must not run") });
            assert!(matches!(refused, Err(Error::NoGraph { .. })));
        }
        assert_eq!(tree.stats(), before);
        assert_holds(&next(rig, &mut tree, "f", Input::fixed(&weights)), &rig.stream, 2);

        drop(weights);
        tree.step();
        assert_eq!(tree.stats().graphs, 1);
        tree.set_frozen(false);
        assert_holds(&next(rig, &mut tree, "f", Input::fixed(&other)), &rig.stream, 3);
        assert_eq!((tree.stats().graphs, tree.stats().dropped_for_input), (1, 1));
    }
}
