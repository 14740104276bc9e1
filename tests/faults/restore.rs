//! Checkpoints. A restore calls the device only to finish frees, so there are some to finish.

use graphpool::{Error, raw};

use crate::KIB;
use crate::sweep::*;

#[test]
fn a_failed_restore_changes_nothing() {
    sweep(CALLS, &[AUDIT, FULL, SEGMENTS], |run| {
        let (pool, Run { main, side, .. }) = (run.alloc.private_pool(), run);
        let capture = |tag| pool.capture(main, |_| run.filled(main, KIB, tag));
        let leave_a_pending_free = || {
            pool.warm_up(main, |_| run.filled(main, KIB, 0)?.address_on(side).map(drop)).unwrap();
            assert!(pool.stats().pending_bytes > 0);
        };
        let restore = |checkpoint| {
            run.unharmed(leave_a_pending_free);
            run.step(|| pool.restore(checkpoint))
        };

        let (trunk, features) = run.step(|| capture(1))?;
        let fork = pool.checkpoint()?;
        let (left, a) = run.step(|| capture(2))?;
        let after_left = pool.checkpoint()?;
        restore(&fork)?;
        let (right, b) = run.step(|| capture(3))?;
        assert_eq!(a.address(), b.address());
        restore(&after_left)?;
        pool.check_live([features.address(), a.address()]).unwrap();

        [&trunk, &right, &left]
            .into_iter()
            .try_for_each(|graph| run.step(|| graph.replay(main)))?;
        run.assert_holds(&features, main, 1);
        run.assert_holds(&a, main, 2);
        assert!(matches!(run.unharmed(|| b.read::<u8>(main)), Err(Error::Overwritten(_))));
        Ok(())
    });
}

#[test]
fn a_failed_restore_of_addresses_changes_nothing() {
    sweep(CALLS, &[AUDIT, SEGMENTS], |run| {
        let (pool, Run { alloc, main, side, .. }) = (run.alloc.private_pool(), run);
        let in_scope = |stream| {
            let _scope = raw::Scope::open(&pool, |_| true)?;
            raw::allocate(alloc, KIB, stream)
        };
        let first = run.step(|| in_scope(main))?;
        let checkpoint = raw::Checkpoint::take(&pool)?;
        let later = run.step(|| in_scope(side));
        run.unharmed(|| raw::free_on(first, side))?;
        let later = later?;
        let restored =
            run.step(|| checkpoint.restore(&pool)).inspect_err(|_| raw::free(later).unwrap())?;
        assert_eq!((restored.freed, restored.live), (vec![later], vec![first]));
        raw::free(first)
    });
}
