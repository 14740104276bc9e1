//! Refusing to replay a graph whose inputs have lost their owners.
//!
//! A pin keeps a block's bytes, but not its meaning. An owner that drops a block has often put another in its
//! place, and the graph would go on reading the old one.

use crate::pool::buffer::WeakBuffer;
use crate::pool::lane::{BlockRef, Shared};
use crate::pool::memory::Symbols;
use crate::report::{Dropped, Use};
use crate::sync::atomic::AtomicU64;
use crate::sync::atomic::Ordering::Relaxed;
use crate::{Error, Result};

/// Some of the blocks that one graph has pinned.
#[derive(Default)]
pub(super) struct WatchedInputs {
    inputs: Vec<WatchedInput>,
    /// What the device's count of orphaned pins was when each input was last found to have an owner.
    orphaned_pins: AtomicU64,
}

struct WatchedInput {
    block: BlockRef,
    owner: WeakBuffer,
    first_use: Option<Use>,
}

impl WatchedInputs {
    /// Watches `block`, unless it has no owner even now.
    pub(super) fn add(&mut self, block: BlockRef, first_use: Option<Use>) {
        let owner = block.lane.lock().and_then(|lane| WeakBuffer::of(&lane, block.slot));
        self.inputs.extend(owner.map(|owner| WatchedInput { block, owner, first_use }));
    }

    /// Fails if an input has lost its last owner. Unless some pinned block has, this looks at none.
    #[inline]
    pub(super) fn check(&self, shared: &Shared, graph: &str) -> Result<()> {
        if self.inputs.is_empty() {
            return Ok(());
        }
        let orphaned_pins = shared.routes().orphaned_pins();
        if orphaned_pins != self.orphaned_pins.load(Relaxed) {
            self.refuse_dropped(graph)?;
            self.orphaned_pins.store(orphaned_pins, Relaxed);
        }
        Ok(())
    }

    #[cold]
    fn refuse_dropped(&self, graph: &str) -> Result<()> {
        let dropped: Vec<_> = self.inputs.iter().filter(|input| !input.owner.is_alive()).collect();
        if dropped.is_empty() {
            return Ok(());
        }
        let uses = dropped.iter().filter_map(|input| input.first_use.as_ref());
        let first_use = uses.min_by_key(|found| found.node).cloned();
        let copy = |input: &&WatchedInput| {
            Some(input.block.lane.lock()?.memory().copy_of(input.block.slot))
        };
        let blocks = Symbols::default().blocks(dropped.iter().filter_map(copy).collect());
        Err(Error::InputDropped(Box::new(Dropped { graph: graph.to_owned(), blocks, first_use })))
    }
}
