//! Sleeping and waking, which a failure can leave half done.

use graphpool::{Error, OnSleep, Pool, Result};

use crate::allocation::runs_out;
use crate::sweep::*;
use crate::{KIB, MIB};

fn nap(run: &Run, sleep: fn(&Pool) -> Result<u64>, wake: fn(&Pool) -> Result<()>) -> Result<()> {
    let (pool, Run { alloc, main, side, .. }) = (run.alloc.private_pool(), run);
    alloc.set_limit(None);
    let (input, cache, graph, output) = run.unharmed(|| {
        let (input, cache) = (run.filled(main, KIB, 1)?, run.filled(main, 3 * MIB, 2)?);
        let (graph, output) = pool.capture(main, |_| run.chain(&input))?;
        side.wait_for(main)?;
        graph.replay(side).map(|()| (input, cache, graph, output))
    })?;
    cache.set_on_sleep(OnSleep::Discard);
    let is_intact_or_refused = || {
        for (buffer, stream) in [(&input, main), (&output, side)] {
            match buffer.read::<u8>(stream) {
                Err(Error::Asleep { .. }) => {}
                bytes => assert_eq!(bytes.unwrap(), [1; KIB]),
            }
        }
    };

    run.step_with(|| sleep(&pool), is_intact_or_refused)?;
    assert_eq!(pool.stats().reserved_bytes, 0);
    assert!(matches!(run.unharmed(|| graph.replay(main)), Err(Error::Asleep { .. })));
    run.set_limit(2);
    run.step(|| runs_out(wake(&pool)))?;
    alloc.set_limit(None);
    run.step_with(|| wake(&pool), is_intact_or_refused)?;

    run.assert_holds(&input, main, 1);
    run.assert_holds(&output, main, 1);
    run.step(|| input.fill(main, 3))?;
    run.step(|| graph.replay(main))?;
    run.assert_holds(&output, main, 3);
    Ok(())
}

#[test]
fn one_pool() {
    sweep(CALLS, &[AUDIT, FULL], |run| nap(run, Pool::sleep, Pool::wake));
}

#[test]
fn a_whole_allocator() {
    sweep(CALLS, &[AUDIT, FULL], |run| {
        nap(run, |pool| pool.allocator().sleep(), |pool| pool.allocator().wake())
    });
}
