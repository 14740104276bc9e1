//! Planned captures and estimates.

use graphpool::{
    Backing, Buffer, Capture, CaptureOptions, Checks, Error, GraphSet, GraphTree, PoolOptions,
    Result,
};

use crate::rig::*;

fn named(name: impl ToString) -> CaptureOptions {
    CaptureOptions::default().name(name.to_string())
}

/// At most 6 units are live, but an allocator that cannot see ahead needs 8. Returns a small `byte`.
fn awkward(rig: &Rig, unit: usize, byte: u8) -> Result<Buffer> {
    let (first, second) = (rig.filled(2 * unit, 0), rig.filled(2 * unit, byte));
    drop(first);
    let third = rig.filled(4 * unit, 0);
    third.view(0..KIB)?.copy_from(&rig.stream, &second.view(0..KIB)?)?;
    drop(second);
    Ok(rig.copy_on(&rig.stream, &third.view(0..KIB)?))
}

fn reserved(rig: &Rig) -> usize {
    rig.pool.stats().reserved_bytes as usize
}

suite! {
    fn a_plan_is_never_larger_than_no_plan(rig: &Rig) {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..if rig.device.is_host() { 150 } else { 10 } {
            let unit = [2 * MIB, 300 * KIB][random.usize(..2)];
            let steps: Vec<_> = (0..30).map(|_| (random.usize(..8), random.usize(1..10) * unit)).collect();
            let body = |_: &_| {
                let mut blocks = [const { None }; 8];
                for &(index, bytes) in &steps {
                    blocks[index] = Some(rig.alloc.allocate(bytes, &rig.stream)?);
                }
                Ok(())
            };
            let [plain, planned] = [(); 2].map(|()| rig.alloc.private_pool());
            let _plain = plain.capture(&rig.stream, body).unwrap();
            let without = plain.stats().reserved_bytes;
            let _planned = planned.capture_planned(&rig.stream, CaptureOptions::default(), body).unwrap();
            assert!(planned.stats().reserved_bytes <= without, "{steps:?}");
        }
    }

    fn a_plan_needs_only_what_is_live_and_the_device_agrees(rig: &Rig) {
        drop(rig.pool.capture(&rig.stream, |_| awkward(rig, 64 * MIB, 7)).map(|_| assert_eq!(reserved(rig), 514 * MIB)));
        rig.alloc.trim().unwrap();

        let (before, mut phases) = (rig.device.free_bytes().unwrap(), Vec::new());
        let (graph, output) = rig.pool.capture_planned(&rig.stream, named("a"), |capture| {
            phases.push((capture.is_rehearsal(), capture.is_warm_up()));
            awkward(rig, 64 * MIB, 7)
        }).unwrap();
        assert_eq!((phases, graph.strays()), (vec![(true, true), (false, false), (false, false)], Some(0)));
        assert!(reserved(rig) <= 386 * MIB);
        assert_eq!(before - rig.device.free_bytes().unwrap(), reserved(rig) as u64 + graph.driver_bytes().unwrap());
        graph.replay(&rig.stream).unwrap();
        assert_holds(&output, &rig.stream, 7);
    }

    /// Graphs that share a pool reserve only what the largest needs, in any order and with or without plans.
    fn the_order_of_captures_makes_no_difference(rig: &Rig) {
        let mut shuffled: Vec<usize> = (1..=64).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut shuffled);
        let orders = [(1..=64).collect(), (1..=64).rev().collect(), shuffled];
        for (order, planned) in orders.iter().flat_map(|order| [(order, true), (order, false)]) {
            let pool = rig.alloc.private_pool();
            let capture = |&n: &usize| {
                let body = |_: &_| rig.buffer(n * 8 * MIB).view(0..1)?.fill(&rig.stream, 1);
                if planned { pool.capture_planned(&rig.stream, named(n), body) } else { pool.capture(&rig.stream, body) }
            };
            let _graphs: Vec<_> = order.iter().map(capture).collect::<Result<_>>().unwrap();
            assert_eq!(pool.stats().reserved_bytes, 512 * MIB as u64);
        }
    }

    fn graphs_with_held_outputs_replay_in_any_order(rig: &Rig) {
        for checks in [Checks::Audit, Checks::Full] {
            rig.alloc.set_checks(checks);
            let capture = |(unit, byte)| rig.pool.capture_planned(&rig.stream, named(byte), |_| awkward(rig, unit, byte)).unwrap();
            let graphs = [(MIB, 0), (4 * MIB, 1), (4 * KIB, 2), (2 * MIB, 3)].map(capture);
            for index in [2, 0, 3, 1, 0, 1, 3, 2, 1] {
                graphs[index].0.replay(&rig.stream).unwrap();
            }
            for (byte, (graph, output)) in graphs.iter().enumerate() {
                assert_eq!(graph.strays(), Some(0));
                assert_holds(output, &rig.stream, byte as u8);
            }
        }
    }

    fn a_large_output_overlays_its_own_scratch(rig: &Rig) {
        let body = |scratch: usize| move |_: &Capture| rig.scratch(scratch).map(|()| rig.filled(32 * MIB, 1));
        let _first = rig.pool.capture_planned(&rig.stream, named(1), body(64 * MIB)).unwrap();
        assert_eq!(reserved(rig), 64 * MIB);
        let _second = rig.pool.capture_planned(&rig.stream, named(2), body(32 * MIB)).unwrap();
        assert_eq!(reserved(rig), 96 * MIB);
    }

    /// A freed block that a forked stream has used is safe to reuse only after that stream has joined.
    fn a_block_is_reused_across_forks_only_if_they_join(rig: &Rig) {
        let fork = rig.new_stream();
        for (joins, blocks) in [(true, 1), (false, 1000)] {
            let (pool, mut addresses, mut runs) = (rig.alloc.private_pool(), std::collections::HashSet::new(), 0);
            let (graph, ()) = pool.capture_planned(&rig.stream, named(joins), |_| {
                (runs, addresses) = (runs + 1, Default::default());
                for _ in 0..1000 {
                    let block = rig.filled(8 * KIB, 1);
                    addresses.insert(block.address());
                    fork.wait_for(&rig.stream)?;
                    block.fill(&fork, 2)?;
                    if joins {
                        rig.stream.wait_for(&fork)?;
                    }
                }
                rig.stream.wait_for(&fork)
            }).unwrap();
            assert_eq!((runs, graph.strays(), addresses.len()), (4, Some(0), blocks));
        }
    }

    fn branches_that_never_meet_each_reuse_their_own_blocks(rig: &Rig) {
        let fork = rig.new_stream();
        let (graph, outputs) = rig.pool.capture_planned(&rig.stream, named("two"), |_| {
            fork.wait_for(&rig.stream)?;
            let (streams, mut chains) = ([&rig.stream, &fork], [None, None]);
            for step in 0..40 {
                let (stream, chain) = (streams[step % 2], &mut chains[step % 2]);
                let next = chain.as_ref().map(|last| rig.copy_on(stream, last));
                *chain = Some(next.unwrap_or_else(|| rig.filled_on(stream, 2 * MIB, step as u8)));
            }
            rig.stream.wait_for(&fork)?;
            Ok(chains)
        }).unwrap();
        assert_eq!((graph.strays(), rig.reserved()), (Some(0), 8 * MIB));
        graph.replay(&rig.stream).unwrap();
        outputs.iter().zip(0..).for_each(|(output, byte)| assert_holds(output.as_ref().unwrap(), &rig.stream, byte));
    }

    fn a_capture_that_strays_is_right_and_is_counted(rig: &Rig) {
        let (graph, (kept, output)) = rig.pool.capture_planned(&rig.stream, named("a"), |capture| {
            let kept = Some(rig.filled(4 * MIB, 3)).filter(|_| !capture.is_rehearsal());
            Ok((kept, awkward(rig, 2 * MIB, 7)?))
        }).unwrap();
        graph.replay(&rig.stream).unwrap();
        assert_holds(&kept.unwrap(), &rig.stream, 3);
        assert_holds(&output, &rig.stream, 7);
        let stats = rig.pool.stats();
        assert!(stats.strays > 0 && (graph.strays(), stats.planned_captures, stats.captures) == (Some(stats.strays), 1, 1), "{stats:?}");
    }

    /// A server can give its cache all that the estimate leaves under the limit, and still capture every graph.
    fn an_estimate_is_exact_and_leaves_the_rest_for_a_cache(rig: &Rig) {
        for transient in [false, true] {
            let pool = rig.alloc.private_pool();
            let _earlier = pool.capture(&rig.stream, |_| awkward(rig, MIB, 1)).unwrap();
            let sizes: Vec<usize> = (1..=50).map(|n| (n * 37 % 50 + 1) * 100 * KIB).collect();
            let body = |size| move |_: &Capture| Ok((awkward(rig, size, 1)?, rig.filled(size, 2)));
            let rehearse = |&size| pool.rehearse(&rig.stream, named(size).transient(transient), body(size)).unwrap();
            let rehearsals: Vec<_> = sizes.iter().map(rehearse).collect();
            let estimate = pool.estimate(&rehearsals).unwrap();

            rig.alloc.set_limit(Some(estimate.reserved_bytes + 64 * MIB as u64));
            let _cache = rig.buffer(64 * MIB);
            let capture = |(&size, rehearsal)| pool.capture_rehearsed(&rig.stream, rehearsal, body(size)).unwrap();
            let graphs: Vec<_> = sizes.iter().zip(&rehearsals).map(capture).collect();
            assert_eq!((pool.stats().reserved_bytes, pool.stats().strays), (estimate.reserved_bytes, 0));
            assert_eq!((pool.shares(), estimate.shares.len()), (estimate.shares.clone(), 51));
            assert!(estimate.shares[1..].iter().zip(&sizes).all(|(share, &size)| share.bytes >= 6 * size as u64 && share.exclusive_bytes < share.bytes));
            assert!(graphs.iter().all(|(graph, _)| graph.driver_bytes().is_some()));
            rig.alloc.set_limit(None);
        }
    }

    fn a_released_output_is_planned_over(rig: &Rig) {
        let (forward, saved) = rig.pool.capture_planned(&rig.stream, named("forward"), |_| Ok(rig.filled(32 * MIB, 7))).unwrap();
        forward.replay(&rig.stream).unwrap();
        let mut saved = Some(saved);
        let (backward, output) = rig.pool.capture_planned(&rig.stream, named("backward"), |capture| {
            let output = rig.copy_on(&rig.stream, &saved.as_ref().unwrap().view(0..KIB)?);
            capture.release(&mut saved);
            rig.scratch(32 * MIB).map(|()| output)
        }).unwrap();
        assert_eq!((saved.is_none(), backward.strays(), reserved(rig)), (true, Some(0), 34 * MIB));
        forward.replay(&rig.stream).unwrap();
        backward.replay(&rig.stream).unwrap();
        assert_holds(&output, &rig.stream, 7);
    }

    fn gradients_take_the_place_of_the_activations_that_they_release(rig: &Rig) {
        let (forward, saved) = rig.pool.capture_planned(&rig.stream, named("forward"), |_| Ok([7; 8].map(|byte| rig.filled(4 * MIB, byte)))).unwrap();
        let mut saved = saved.map(Some);
        let mut backward = |capture: &Capture| {
            let layer = |saved: &mut Option<Buffer>| {
                let gradient = rig.copy_on(&rig.stream, saved.as_ref().unwrap());
                capture.release(saved);
                gradient
            };
            Ok(saved.iter_mut().rev().map(layer).collect::<Vec<_>>())
        };
        let rehearsal = rig.pool.rehearse(&rig.stream, named("backward").dry_rehearsal(true), &mut backward).unwrap();
        let estimate = rig.pool.estimate([&rehearsal]).unwrap();
        let (backward, gradients) = rig.pool.capture_rehearsed(&rig.stream, &rehearsal, backward).unwrap();
        assert_eq!((reserved(rig), estimate.reserved_bytes, rig.pool.shares()), (36 * MIB, 36 * MIB as u64, estimate.shares));

        // The activations have no blocks left, and a sleep must keep them all the same.
        forward.replay(&rig.stream).unwrap();
        rig.pool.sleep().unwrap();
        assert!(matches!(rig.pool.estimate([]), Err(Error::Asleep { .. })));
        rig.pool.wake().unwrap();
        backward.replay(&rig.stream).unwrap();
        gradients.iter().for_each(|gradient| assert_holds(gradient, &rig.stream, 7));
    }

    fn a_plan_keeps_off_a_transient_input(rig: &Rig) {
        let (first, input) = rig.pool.capture_planned(&rig.stream, named(1).transient(true), |_| Ok(rig.filled(4 * MIB, 7))).unwrap();
        first.replay(&rig.stream).unwrap();
        let body = |_: &Capture| input.address_on(&rig.stream).map(|_| rig.copy_on(&rig.stream, &input));
        let (second, output) = rig.pool.capture_planned(&rig.stream, named(2).transient(true), body).unwrap();
        second.replay(&rig.stream).unwrap();
        assert_holds(&output, &rig.stream, 7);
        assert_eq!((second.strays(), reserved(rig)), (Some(0), 8 * MIB));
    }

    fn a_tree_and_a_set_are_planned_too(rig: &Rig) {
        let mut tree = GraphTree::new(&rig.alloc);
        for _ in 0..3 {
            tree.step();
            let saved = tree.run("forward", &rig.stream, [] as [Buffer; 0], |_| Ok(vec![rig.filled(16 * MIB, 7)])).unwrap();
            let outputs = tree.run("backward", &rig.stream, saved, |saved| {
                drop(saved);
                Ok(vec![awkward(rig, 4 * MIB, 9)?])
            });
            assert_holds(&outputs.unwrap()[0], &rig.stream, 9);
        }
        let stats = tree.pool_stats();
        assert!((stats.planned_captures, stats.strays) == (2, 0) && stats.reserved_bytes <= 26 * MIB as u64, "{stats:?}");

        let mut set = GraphSet::new(rig.pool.clone());
        [1, 4, 2].into_iter().for_each(|unit| set.capture_planned(unit, &rig.stream, |_| awkward(rig, unit * MIB, 1)).unwrap());
        assert!(reserved(rig) <= 26 * MIB);
    }

    fn a_failed_rehearsal_or_plan_leaves_the_pool_ready(rig: &Rig) {
        let mut stash = None;
        leak(rig.pool.capture_planned(&rig.stream, named("leaks"), |_| {
            stash = Some(rig.buffer(KIB));
            Ok(())
        }));
        drop(stash);
        let rehearsal = rig.pool.rehearse(&rig.stream, named("large"), |_| rig.scratch(32 * MIB)).unwrap();
        rig.alloc.set_limit(Some(16 * MIB as u64));
        out_of_memory(rig.pool.capture_rehearsed(&rig.stream, &rehearsal, |_| rig.scratch(32 * MIB)));
        let (graph, ()) = rig.pool.capture_rehearsed(&rig.stream, &rehearsal, |_| rig.scratch(8 * MIB)).unwrap();
        assert_eq!(graph.strays(), Some(1));
    }

    /// Only segments can be exported to another process. Only virtual memory can be planned or put to sleep.
    fn backing_decides_what_can_be_exported_planned_or_put_to_sleep(rig: &Rig) {
        let (_graph, output) = rig.pool.capture(&rig.stream, |_| Ok(rig.filled(KIB, 1))).unwrap();
        assert!(matches!(output.export(), Err(Error::WrongBacking { needs: Backing::Segments, .. })));

        let pool = rig.alloc.private_pool_with(PoolOptions::default().backing(Backing::Segments));
        let (graph, [a, b]) = pool.capture_planned(&rig.stream, named("a"), |_| Ok([1, 2].map(|byte| rig.filled(KIB, byte)))).unwrap();
        let [first, second] = [a.export().unwrap(), b.view(8..16).unwrap().export().unwrap()];
        assert_eq!((first.offset, second.offset, graph.strays()), (0, KIB as u64 + 8, None));
        assert_ne!(first.segment, [0; 64]);
        assert!(matches!(pool.estimate([]), Err(Error::WrongBacking { needs: Backing::Virtual, .. })));
        assert!(matches!(pool.sleep(), Err(Error::WrongBacking { .. })) && !pool.is_asleep());
    }

    /// Under a tight limit, the pages of scattered holes are mapped again as one range, and their live
    /// neighbours keep their bytes.
    fn free_pages_between_live_blocks_serve_a_larger_request(rig: &Rig) {
        let sizes: Vec<usize> = (0..60).map(|n| (5 + n * 7 % 23) * MIB + n * KIB).collect();
        rig.alloc.set_limit(Some((sizes.iter().sum::<usize>() + 2 * MIB) as u64));
        let blocks: Vec<_> = sizes.iter().map(|&size| rig.buffer(size)).collect();
        let kept: Vec<_> = blocks.into_iter().step_by(2).collect();
        kept.iter().for_each(|block| block.view(0..KIB).unwrap().fill(&rig.stream, 7).unwrap());

        let freed: usize = sizes.iter().skip(1).step_by(2).sum();
        let _large = rig.buffer(freed * 3 / 4);
        kept.iter().for_each(|block| assert_holds(&block.view(0..KIB).unwrap(), &rig.stream, 7));
    }

    /// The limit has room for the larger block alone, so the memory of the dropped graph must be reused.
    fn a_pool_grows_into_the_block_that_no_graph_refers_to(rig: &Rig) {
        rig.alloc.set_limit(Some(70 * MIB as u64));
        drop(rig.pool.capture(&rig.stream, |_| rig.scratch(60 * MIB)).unwrap());
        rig.pool.capture_planned(&rig.stream, named("a"), |_| rig.scratch(60 * MIB).and_then(|()| rig.scratch(70 * MIB))).unwrap();
    }
}
