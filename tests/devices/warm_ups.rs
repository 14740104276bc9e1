//! Real work inside a private pool.

use graphpool::{Error, Pool};

use crate::rig::*;

suite! {
    fn a_warm_up_shares_the_scratch_of_the_pools_graphs(rig: &Rig) {
        rig.alloc.set_limit(Some(100 * MIB as u64));
        let work = |_: &_| rig.scratch(60 * MIB);
        let _first = rig.pool.capture(&rig.stream, work).unwrap();
        out_of_memory(rig.scratch(60 * MIB));
        rig.pool.warm_up(&rig.stream, work).unwrap();
        rig.pool.capture(&rig.stream, work).unwrap();
    }

    fn a_warm_up_runs_after_the_last_replay_and_before_the_next(rig: &Rig) {
        let (results, elsewhere) = ([rig.buffer(KIB), rig.buffer(KIB)], rig.new_stream());
        let work = |byte: u8| {
            let scratch = rig.filled(KIB, byte);
            rig.stall(&rig.stream);
            results[usize::from(byte)].copy_from(&rig.stream, &scratch)
        };
        let (graph, ()) = rig.pool.capture(&rig.stream, |_| work(0)).unwrap();
        graph.replay(&elsewhere).unwrap();
        rig.pool.warm_up(&rig.stream, |_| {
            assert!(matches!(graph.replay(&elsewhere), Err(Error::PoolBusy { .. })));
            work(1)
        }).unwrap();
        assert_holds(&results[0], &rig.stream, 0);
        graph.replay(&elsewhere).unwrap();
        assert_holds(&results[1], &elsewhere, 1);
    }

    fn warm_ups_and_replays_overwrite_each_others_outputs(rig: &Rig) {
        let options = graphpool::CaptureOptions::default().transient(true);
        let (graph, replayed) = rig.pool.capture_with(&rig.stream, options, |_| Ok(rig.filled(KIB, 1))).unwrap();
        graph.replay(&rig.stream).unwrap();
        let warmed = rig.pool.warm_up(&rig.stream, |_| Ok(rig.filled(KIB, 2))).unwrap();
        assert!(overwritten(replayed.read::<u8>(&rig.stream)).by.warm_up);
        assert_holds(&warmed, &rig.stream, 2);
        graph.replay(&rig.stream).unwrap();
        assert!(!overwritten(warmed.read::<u8>(&rig.stream)).by.warm_up);
    }

    fn only_its_own_stream_is_routed_and_the_innermost_wins(rig: &Rig) {
        fn nest(rig: &Rig, pools: &[Pool]) -> graphpool::Result<()> {
            pools[0].warm_up(&rig.stream, |_| {
                let _on_the_way_in = rig.buffer(20 * MIB);
                on_another_thread(|| rig.filled_on(&rig.new_stream(), KIB, 1));
                rig.alloc.persistent(|| rig.buffer(KIB));
                if pools.len() > 1 { nest(rig, &pools[1..]).and_then(|()| rig.scratch(20 * MIB)) } else { Ok(()) }
            })
        }
        let pools = [(); 3].map(|()| rig.alloc.private_pool());
        nest(rig, &pools).unwrap();
        assert_eq!(pools.each_ref().map(|pool| pool.stats().peak_reserved_bytes >> 20), [40, 40, 20]);
        assert_eq!(rig.alloc.default_pool_stats().allocations, 6);
    }

    fn it_reuses_its_blocks_and_keeps_them_mapped_until_it_has_run(rig: &Rig) {
        rig.pool.warm_up(&rig.stream, |_| {
            for _ in 0..10 {
                drop([(); 3].map(|()| rig.filled(20 * MIB, 1)));
            }
            assert_eq!(rig.trimmed(), 60 * MIB);
            rig.stall(&rig.stream);
            rig.scratch(20 * MIB)
        }).unwrap();
        assert_eq!(rig.pool.trim().unwrap(), 60 * MIB as u64);
        rig.stream.synchronize().unwrap();
    }

    fn a_block_used_on_another_stream_is_withheld(rig: &Rig) {
        let other = rig.new_stream();
        let copy = rig.alloc.allocate(KIB, &other).unwrap();
        rig.pool.warm_up(&rig.stream, |_| {
            let shared = rig.filled(KIB, 1);
            other.wait_for(&rig.stream)?;
            rig.stall(&other);
            copy.copy_from(&other, &shared)?;
            drop(shared);
            rig.scratch(KIB)
        }).unwrap();
        rig.stream.synchronize().unwrap();
        assert_holds(&copy, &other, 1);
    }
}
