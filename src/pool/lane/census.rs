//! Telling in constant time whether any block that was allocated since some moment is still there.
//!
//! A census counts the lane's blocks at that moment, and counts down as those go. Whatever the lane has
//! beyond that count is newer. Freeing an old block therefore cannot hide a new one.

use crate::pool::memory::{Memory, Slot};

/// The censuses that are open on one lane. Leak scopes can nest, and overlap on several threads.
#[derive(Default)]
pub(crate) struct Censuses(Vec<Census>);

struct Census {
    id: u64,
    /// The blocks with serial numbers up to this are the old ones.
    serial: u64,
    /// How many old blocks are still there.
    remaining: usize,
}

impl Censuses {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn open(&mut self, id: u64, memory: &Memory) {
        self.0.push(Census { id, serial: memory.serial(), remaining: memory.block_count() });
    }

    pub(super) fn close(&mut self, id: u64) {
        self.0.retain(|census| census.id != id);
    }

    /// Notes that the block at `slot` is about to become vacant.
    #[inline]
    pub(super) fn vacating(&mut self, memory: &Memory, slot: Slot) {
        for census in &mut self.0 {
            census.remaining -= usize::from(memory[slot].serial <= census.serial);
        }
    }

    /// Whether the lane has a block that census `id` did not count. If the lane was opened after that
    /// census, all its blocks are new.
    pub(crate) fn has_newer_blocks(&self, id: u64, memory: &Memory) -> bool {
        let census = self.0.iter().find(|census| census.id == id);
        memory.block_count() > census.map_or(0, |census| census.remaining)
    }
}
