//! A free against a capture's start and end.

use graphpool::{CaptureMode, Checks};

use crate::rig::*;

/// If the closure finds the weights alive, the graph has them, whenever their owner lets go.
#[test]
fn a_free_of_what_a_capture_reads() {
    race(&["freed first", "captured"], |rig, _| {
        let weights = rig.filled(&rig.side, 1);
        rig.side.synchronize().unwrap();
        let (weak, pool) = (weights.downgrade(), rig.alloc.private_pool());
        let freer = rig.spawn(|rig| {
            drop(weights);
            rig.alloc.trim().unwrap();
            rig.filled(&rig.side, 2)
        });
        let body = |_: &_| weak.upgrade().map(|weights| rig.copy_unrecorded(&weights)).transpose();
        let (graph, output) = pool.capture_with(&rig.main, options(), body).unwrap();
        assert_holds(&freer.join().unwrap(), &rig.side, 2);

        graph.replay(&rig.main).unwrap();
        output
            .inspect(|copy| assert_holds(copy, &rig.main, 1))
            .map_or("freed first", |_| "captured")
    });
}

/// The owner lets go only once the closure has used the weights, so every schedule is spent on the end.
#[test]
fn a_free_against_the_audit() {
    race(&["in the capture", "after it"], |rig, _| {
        let weights = rig.filled(&rig.side, 1);
        rig.side.synchronize().unwrap();
        let (mut freer, pool) = (None, rig.alloc.private_pool());
        let captured = pool.capture_with(&rig.main, options(), |_| {
            let copy = rig.copy_unrecorded(&weights);
            freer = Some(rig.spawn(|rig| {
                let early = rig.main.is_capturing().unwrap();
                drop(weights);
                (early, rig.filled(&rig.side, 2))
            }));
            copy
        });
        let ((graph, output), (early, twin)) = (captured.unwrap(), freer.unwrap().join().unwrap());
        assert_holds(&twin, &rig.side, 2);
        graph.replay(&rig.main).unwrap();
        assert_holds(&output, &rig.main, 1);
        if early { "in the capture" } else { "after it" }
    });
}

/// To finish these frees, a trim has to set fences on the very streams that are joining the capture.
#[test]
fn a_free_and_a_trim_never_invalidate_a_capture() {
    race(&["in the capture", "outside it"], |mut rig, number| {
        rig.alloc.set_checks([Checks::Off, Checks::Audit][number as usize % 2]);
        if number % 4 < 2 {
            // Another thread can fence this only through the legacy stream, which a capture forbids.
            rig.main = rig.alloc.device().per_thread_stream();
        }
        let (pool, unrelated) = (rig.alloc.private_pool(), rig.filled(&rig.main, 1));
        unrelated.address_on(&rig.side).unwrap();
        let freer = rig.spawn(|rig| {
            drop(unrelated);
            rig.alloc.trim().unwrap();
            let inside = rig.side.is_capturing().unwrap();
            rig.alloc.trim().unwrap();
            inside
        });
        let captured = pool.capture_with(&rig.main, options().mode(CaptureMode::Global), |_| {
            rig.side.wait_for(&rig.main)?;
            let output = rig.filled(&rig.side, 3);
            rig.main.wait_for(&rig.side).map(|()| output)
        });
        let (graph, output) = captured.unwrap();
        graph.replay(&rig.main).unwrap();
        assert_holds(&output, &rig.main, 3);
        if freer.join().unwrap() { "in the capture" } else { "outside it" }
    });
}
