//! Stream order inside a capture.

use std::collections::HashSet;

use graphpool::CaptureOptions;

use crate::rig::*;

suite! {
    fn a_block_used_on_a_fork_is_reused_only_after_the_join(rig: &Rig) {
        let fork = rig.new_stream();
        let (graph, copy) = rig.pool.capture(&rig.stream, |_| {
            let shared = rig.filled(4 * MIB, 1);
            fork.wait_for(&rig.stream)?;
            rig.stall(&fork);
            let (copy, freed) = (rig.copy_on(&fork, &shared), span(&shared));
            drop(shared);
            let early = rig.filled(4 * MIB, 2);
            assert!(!overlap(&span(&early), &freed));
            rig.stream.wait_for(&fork)?;
            assert_eq!(span(&rig.filled(4 * MIB, 3)), freed);
            Ok(copy)
        }).unwrap();
        graph.replay(&rig.stream).unwrap();
        assert_holds(&copy, &rig.stream, 1);
    }

    fn a_fork_reuses_what_was_freed_before_it_and_not_after(rig: &Rig) {
        let fork = rig.new_stream();
        rig.pool.capture(&rig.stream, |_| {
            let before = span(&rig.filled(2 * MIB, 1));
            fork.wait_for(&rig.stream)?;
            let first = rig.filled_on(&fork, 2 * MIB, 2);
            assert_eq!(span(&first), before);
            let after = span(&rig.filled(2 * MIB, 3));
            let second = rig.filled_on(&fork, 2 * MIB, 4);
            assert!(!overlap(&span(&second), &after));
            // On its own branch it is free at once.
            assert_eq!(span(&rig.filled(2 * MIB, 5)), after);
            rig.stream.wait_for(&fork)
        }).unwrap();
    }

    fn a_fork_that_shows_up_late_avoids_what_was_freed_since_it_began(rig: &Rig) {
        let fork = rig.new_stream();
        rig.pool.capture(&rig.stream, |_| {
            fork.wait_for(&rig.stream)?;
            let freed = span(&rig.filled(2 * MIB, 1));
            assert!(!overlap(&span(&rig.filled_on(&fork, 2 * MIB, 2)), &freed));
            rig.stream.wait_for(&fork)
        }).unwrap();
    }

    fn only_the_last_of_several_joins_releases_a_block(rig: &Rig) {
        let forks = [(); 3].map(|()| rig.new_stream());
        rig.pool.capture(&rig.stream, |_| {
            let shared = rig.filled(2 * MIB, 1);
            for fork in &forks {
                fork.wait_for(&rig.stream)?;
                shared.fill(fork, 1)?;
            }
            let (freed, mut held) = (span(&shared), Vec::new());
            drop(shared);
            for fork in &forks {
                held.push(rig.filled(2 * MIB, 2));
                rig.stream.wait_for(fork)?;
            }
            assert!(held.iter().all(|early| !overlap(&span(early), &freed)));
            assert_eq!(span(&rig.buffer(2 * MIB)), freed);
            Ok(())
        }).unwrap();
    }

    fn a_join_through_a_third_stream_counts(rig: &Rig) {
        let (fork, relay) = (rig.new_stream(), rig.new_stream());
        rig.pool.capture(&rig.stream, |_| {
            fork.wait_for(&rig.stream)?;
            let freed = span(&rig.filled_on(&fork, 2 * MIB, 1));
            relay.wait_for(&fork)?;
            rig.spin(&relay, 1);
            rig.stream.wait_for(&relay)?;
            assert_eq!(span(&rig.buffer(2 * MIB)), freed);
            Ok(())
        }).unwrap();
    }

    fn a_thousand_forks_need_one_block_if_each_joins(rig: &Rig) {
        for (join, blocks) in [(true, 1), (false, 1000)] {
            let (fork, mut addresses) = (rig.new_stream(), HashSet::new());
            rig.pool.capture_with(&rig.stream, CaptureOptions::default().stacks(false), |_| {
                for _ in 0..1000 {
                    let block = rig.filled(KIB, 1);
                    addresses.insert(block.address());
                    fork.wait_for(&rig.stream)?;
                    block.fill(&fork, 2)?;
                    if join {
                        rig.stream.wait_for(&fork)?;
                    }
                }
                rig.stream.wait_for(&fork)
            }).unwrap();
            assert_eq!(addresses.len(), blocks);
        }
    }

    fn what_a_capture_withheld_is_free_for_the_next(rig: &Rig) {
        let fork = rig.new_stream();
        let _first = rig.pool.capture(&rig.stream, |_| {
            fork.wait_for(&rig.stream)?;
            drop(rig.filled_on(&fork, 4 * MIB, 1));
            drop(rig.filled(4 * MIB, 2));
            rig.stream.wait_for(&fork)
        }).unwrap();
        rig.pool.capture(&rig.stream, |_| Ok(rig.filled(8 * MIB, 3))).unwrap();
        assert_eq!(rig.pool.stats().reserved_bytes, 8 * MIB as u64);
    }

    fn branches_can_be_driven_by_threads_of_their_own(rig: &Rig) {
        let forks = [(); 3].map(|()| rig.new_stream());
        let (graph, outputs) = rig.pool.capture(&rig.stream, |_| {
            forks.iter().try_for_each(|fork| fork.wait_for(&rig.stream))?;
            let chain = |byte, fork| (0..50).fold(rig.filled_on(fork, 64 * KIB, byte), |last, _| rig.copy_on(fork, &last));
            let outputs: Vec<_> = std::thread::scope(|scope| {
                let threads: Vec<_> = (1..).zip(&forks).map(|(byte, fork)| scope.spawn(move || chain(byte, fork))).collect();
                threads.into_iter().map(|thread| thread.join().unwrap()).collect()
            });
            forks.iter().try_for_each(|fork| rig.stream.wait_for(fork))?;
            Ok(outputs)
        }).unwrap();
        graph.replay(&rig.stream).unwrap();
        (1..).zip(&outputs).for_each(|(byte, output)| assert_holds(output, &rig.stream, byte));
    }
}
