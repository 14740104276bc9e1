//! Captures, warm-ups, plans, sets, and a capture that the caller manages.

use std::cell::RefCell;

use graphpool::{CaptureMode, CaptureOptions, GraphSet, Result};

use crate::KIB;
use crate::sweep::*;

#[test]
fn a_forked_capture_and_its_replays() {
    sweep(ALL, &[OFF, AUDIT, FULL, SEGMENTS], |run| {
        let (pool, Run { main, side, .. }) = (run.alloc.private_pool(), run);
        let input = run.step(|| run.filled(main, KIB, 1))?;
        let options = CaptureOptions::default().mode(CaptureMode::Global);
        let (graph, output) =
            run.step(|| pool.capture_with(main, options.clone(), |_| run.fork(&input)))?;
        drop(input);
        run.add_bystander();
        run.step(|| graph.replay(main))?;
        run.step(|| run.alloc.trim())?;
        run.step(|| graph.replay(side))?;
        drop(graph);
        run.step(|| run.alloc.trim())?;
        run.assert_holds(&output, side, 1);
        Ok(())
    });
}

#[test]
fn a_warm_up_beside_a_graph() {
    sweep(ALL, &[AUDIT, FULL], |run| {
        let (pool, Run { main, side, .. }) = (run.alloc.private_pool(), run);
        let input = run.step(|| run.filled(main, KIB, 1))?;
        let (graph, constant) = run.step(|| {
            pool.capture(main, |capture| {
                let constant = run.alloc.allocate(KIB, main)?;
                capture.keep(run.alloc.clone());
                capture.upload(&constant, &[2u8; KIB])?;
                capture.claim(&constant);
                run.hazard().map(|()| constant)
            })
        })?;
        run.step(|| graph.replay(side))?;
        let output = run.step(|| pool.warm_up(main, |_| run.fork(&input)))?;
        run.assert_holds(&output, main, 1);
        run.assert_holds(&constant, main, 2);
        Ok(())
    });
}

#[test]
fn a_rehearsal_and_its_plan() {
    sweep(ALL, &[AUDIT, FULL], |run| {
        let (pool, main) = (run.alloc.private_pool(), &run.main);
        let input = run.step(|| run.filled(main, KIB, 1))?;
        let rehearsal =
            run.step(|| pool.rehearse(main, Default::default(), |_| run.fork(&input)))?;
        run.step(|| pool.estimate([&rehearsal]))?;
        let (graph, output) =
            run.step(|| pool.capture_rehearsed(main, &rehearsal, |_| run.fork(&input)))?;
        run.step(|| graph.replay(main))?;
        run.assert_holds(&output, main, 1);
        Ok(())
    });
}

#[test]
fn a_set_keeps_its_graph_unless_the_new_one_is_made() {
    sweep(ALL, &[AUDIT, FULL], |run| {
        let (set, main) = (RefCell::new(GraphSet::new(run.alloc.private_pool())), &run.main);
        let old = run.step(|| run.filled(main, KIB, 1))?;
        let new = run.step(|| run.filled(main, KIB, 2))?;
        let assert_gives =
            |tag| run.assert_holds(set.borrow().replay(&0, main).unwrap(), main, tag);
        run.step_with(
            || set.borrow_mut().capture(0, main, |_| run.chain(&old)),
            || assert!(!set.borrow().contains(&0)),
        )?;
        run.step_with(
            || set.borrow_mut().capture_planned(0, main, |_| run.chain(&new)),
            || assert_gives(1),
        )?;
        run.unharmed(|| assert_gives(2));
        Ok(())
    });
}

#[test]
fn a_pool_attached_to_the_callers_capture() {
    sweep(ALL, &[OFF, AUDIT, FULL], |run| {
        /// The capture is the caller's to end, however it has gone.
        struct Open<'a>(&'a Run);

        impl Drop for Open<'_> {
            fn drop(&mut self) {
                self.0.unharmed(|| _ = self.0.main.end_capture());
            }
        }

        let (pool, main) = (run.alloc.private_pool(), &run.main);
        let input = run.step(|| run.filled(main, KIB, 1))?;
        let (graph, output) = run.step(|| -> Result<_> {
            main.begin_capture(CaptureMode::Global)?;
            let _open = Open(run);
            let attachment = pool.attach(main)?;
            let output = run.fork(&input)?;
            attachment.finish(&output)?;
            Ok((main.end_capture()?, output))
        })?;
        drop((input, pool));
        run.step(|| run.alloc.trim())?;
        run.add_bystander();
        // SAFETY: the graph keeps its own memory.
        run.step(|| unsafe { graph.launch(main) })?;
        run.assert_holds(&output, main, 1);
        Ok(())
    });
}
