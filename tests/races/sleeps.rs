//! A sleep against work that has not seen it begin.

use graphpool::{Checks, Error};

use crate::replays::relay;
use crate::rig::*;

#[test]
fn a_sleep_against_a_replay() {
    race(&["refused", "replayed"], |rig, _| {
        let pool = rig.alloc.private_pool();
        let (graph, result) = relay(&rig, &pool, 1);
        let sleeper = rig.spawn(move |_| pool.sleep().unwrap());
        let replayed = graph.replay(&rig.side);
        sleeper.join().unwrap();
        assert!(matches!(replayed, Ok(()) | Err(Error::Asleep { .. })), "{replayed:?}");
        assert_holds(&result, &rig.side, replayed.is_ok().into());
        replayed.map_or("refused", |()| "replayed")
    });
}

/// At the full level, allocating queues kernels: for the new block, and for those that have been freed.
#[test]
fn a_sleep_against_a_guarded_allocation() {
    race(&["refused", "allocated"], |rig, number| {
        rig.alloc.set_checks(Checks::Full);
        let (kept, freed) = (rig.filled(&rig.main, 1), rig.filled(&rig.main, 2));
        if number.is_multiple_of(2) {
            // This one is checked on the allocator's own stream, when a request finds no room.
            freed.address_on(&rig.side).unwrap();
        }
        rig.main.synchronize().unwrap();
        let sleeper = rig.spawn(|rig| rig.alloc.sleep().unwrap());
        drop(freed);
        let bytes = if number.is_multiple_of(2) { 2 << 20 } else { BYTES };
        let allocated = rig.alloc.allocate(bytes, &rig.main);
        sleeper.join().unwrap();
        assert!(matches!(allocated, Ok(_) | Err(Error::Asleep { .. })), "{allocated:?}");

        rig.main.synchronize().unwrap();
        rig.alloc.wake().and_then(|()| rig.alloc.verify()).unwrap();
        assert_holds(&kept, &rig.main, 1);
        allocated.map_or("refused", |_| "allocated")
    });
}
