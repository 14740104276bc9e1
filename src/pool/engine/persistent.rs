//! Blocks that come from the default pool even though their stream is being captured.
//!
//! Code that makes such a block often fills it there and then. A capture runs nothing, so the block stays
//! unwritten until that graph has replayed, and no other work may read it before.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use crate::device::{Nodes, Stream};
use crate::pool::lane::{BlockRef, Shared, Target};
use crate::sync::per_thread;

per_thread! {
    static IS_PERSISTENT: Cell<bool> = const { Cell::new(false) };
}
per_thread! {
    /// The blocks that this thread has made inside a [`with_persistent`] that has yet to return.
    static BIRTHS: RefCell<Vec<Birth>> = const { RefCell::new(Vec::new()) };
}

struct Birth {
    shared: Arc<Shared>,
    target: Target,
    block: BlockRef,
    stream: Stream,
    /// The last nodes that `stream` had captured when the block was made.
    frontier: Option<Nodes>,
}

/// Whether this thread's allocations keep out of private pools.
pub(super) fn is_persistent() -> bool {
    IS_PERSISTENT.get()
}

/// Runs `body` with [`is_persistent`] true. If it makes a block and then captures more work, that work is
/// taken to fill the block.
pub(crate) fn with_persistent<T>(body: impl FnOnce() -> T) -> T {
    struct Exit {
        was_persistent: bool,
    }

    impl Drop for Exit {
        fn drop(&mut self) {
            IS_PERSISTENT.set(self.was_persistent);
            if !self.was_persistent {
                BIRTHS.try_with(RefCell::take).into_iter().flatten().for_each(note_if_filled);
            }
        }
    }

    let _exit = Exit { was_persistent: IS_PERSISTENT.replace(true) };
    body()
}

/// Notes that `block` has just been made on `stream`, whose capture goes to `target`.
pub(super) fn note_birth(shared: &Arc<Shared>, target: Target, block: BlockRef, stream: &Stream) {
    // We would never learn that anyone else's graph had run.
    if !target.is_replayed_by_us {
        return;
    }
    shared.routes().update_pin(target, block, |pin| pin.is_born_here = true);
    let frontier = frontier_of(stream);
    let birth = Birth { shared: shared.clone(), target, block, stream: stream.clone(), frontier };
    _ = BIRTHS.try_with(|births| births.borrow_mut().push(birth));
}

fn note_if_filled(Birth { shared, target, block, stream, frontier }: Birth) {
    if frontier.zip(frontier_of(&stream)).is_some_and(|(before, after)| before != after) {
        shared.routes().update_pin(target, block, |pin| pin.is_initialised = true);
    }
}

fn frontier_of(stream: &Stream) -> Option<Nodes> {
    stream.dependencies(&|_| true).ok().map(|found| found.frontier)
}
