//! Growth, frees across streams, the retry under a limit, trims, and an allocator's end.

use graphpool::{Allocator, Error, Result, raw};

use crate::sweep::*;
use crate::{KIB, MIB};

#[test]
fn growing_freeing_and_trimming() {
    sweep(CALLS, &[AUDIT, FULL, SEGMENTS], |run| {
        let Run { alloc, main, side, .. } = run;
        let source = run.step(|| run.filled(main, 5 * MIB, 1))?;
        let copy = run.step(|| alloc.allocate(KIB, side))?;
        run.step(|| side.wait_for(main))?;
        run.step(|| copy.copy_from(side, &source.view(0..KIB)?))?;
        drop(source);
        let twin = run.step(|| run.filled(main, 5 * MIB, 2))?;

        let address = run.step(|| raw::allocate(alloc, KIB, main))?;
        run.step(|| raw::free_on(address, side))?;
        let passing = run.step(|| alloc.device().new_stream())?;
        run.step(|| run.filled(&passing, KIB, 3))?;
        drop(passing);
        run.step(|| alloc.trim())?;
        run.step(|| alloc.verify())?;
        assert_eq!(run.step(|| copy.read::<u8>(side))?, [1; KIB]);
        run.assert_holds(&twin, main, 2);
        Ok(())
    });
}

/// Passes on any error but running out of memory.
pub fn runs_out<T>(result: Result<T>) -> Result<()> {
    match result {
        Err(Error::OutOfMemory(_)) => Ok(()),
        result => result.map(|_| panic!("the limit was not kept")),
    }
}

#[test]
fn making_room_under_a_limit() {
    sweep(CALLS, &[AUDIT, FULL, SEGMENTS], |run| {
        let Run { alloc, main, side, .. } = run;
        run.set_limit(10);
        run.step(|| run.filled(main, 7 * MIB, 1)?.view(0..1)?.fill(side, 1))?;
        let moved = run.step(|| run.filled(side, 7 * MIB, 2))?;
        // Nothing more can be mapped, so this borrows a hole.
        let borrowed = run.step(|| run.filled(side, KIB, 3))?;
        run.step(|| runs_out(alloc.allocate(3 * MIB, main)))?;
        run.assert_holds(&moved, side, 2);
        run.assert_holds(&borrowed, side, 3);
        assert!(alloc.stats().peak_reserved_bytes <= 10 * MIB as u64);
        Ok(())
    });
}

/// What a drop has failed to release goes at the next trim of any allocator on the device.
#[test]
fn the_end_of_an_allocator() {
    sweep(CALLS, &[AUDIT, FULL], |run| {
        let brief = || {
            let alloc = Allocator::new(run.alloc.device());
            alloc.set_checks(run.alloc.checks());
            let block = alloc.allocate(3 * MIB, &run.main)?;
            block.view(0..1)?.fill(&run.side, 1)?;
            drop(alloc);
            Ok(block)
        };
        // The driver's books are of one allocator, so they cannot balance until the other has gone.
        let settled = || {
            let result = brief().map(drop);
            run.unharmed(|| run.alloc.trim()).unwrap();
            result
        };
        run.step(settled)
    });
}
