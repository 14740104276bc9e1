//! Drops in the destructors of thread-locals. Whichever comes last has to give the memory back.

use shuttle::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::any::Any;
use std::cell::Cell;
use std::sync::Arc;

use crate::rig::*;

/// Runs as its thread exits.
struct AtExit(Option<Box<dyn FnOnce()>>);

impl Drop for AtExit {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|body| body());
    }
}

fn at_exit(body: impl FnOnce() + 'static) {
    shuttle::thread_local!(static LAST_WORDS: Cell<Option<AtExit>> = Cell::new(None));
    LAST_WORDS.with(|last| last.set(Some(AtExit(Some(Box::new(body))))));
}

#[test]
fn the_last_handles_go_as_their_threads_exit() {
    race(&["a block", "the allocator"], |rig, _| {
        let block = rig.filled(&rig.main, 1);
        block.address_on(&rig.side).unwrap();
        let pool = rig.alloc.private_pool();
        let body = |_: &_| rig.copy_unrecorded(&block);
        let (graph, output) = pool.capture_with(&rig.main, options(), body).unwrap();
        graph.replay(&rig.main).unwrap();

        let block_was_last = Arc::new(AtomicBool::new(false));
        let owners: [(Box<dyn Any + Send>, _); 3] = [
            (Box::new(block), true),
            (Box::new(output), true),
            (Box::new((rig, pool, graph)), false),
        ];
        let threads = owners.map(|(owner, is_block)| {
            let last = block_was_last.clone();
            shuttle::thread::spawn(move || {
                at_exit(move || {
                    last.store(is_block, Relaxed);
                    drop(owner);
                })
            })
        });
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        if block_was_last.load(Relaxed) { "a block" } else { "the allocator" }
    });
}

/// The allocator's own thread-locals are older than the user's, and so would be destroyed first.
#[test]
fn an_exiting_thread_uses_its_own_stream_against_a_trim() {
    race(&["kept", "released"], |rig, _| {
        let result = rig.filled(&rig.main, 0);
        rig.main.synchronize().unwrap();
        let target = result.clone();
        let exiting = rig.spawn(|rig| {
            let (rig, own) = (rig.clone(), rig.alloc.device().per_thread_stream());
            let source = rig.filled(&own, 1);
            at_exit(move || {
                let staged = rig.alloc.copy_out(&{ source }, &own).unwrap();
                target.copy_from(&own, &staged).unwrap();
            });
        });
        let released = rig.spawn(|rig| rig.alloc.trim().unwrap()).join().unwrap();
        exiting.join().unwrap();
        assert_holds(&result, &rig.alloc.device().legacy_stream(), 1);
        if released > 0 { "released" } else { "kept" }
    });
}
