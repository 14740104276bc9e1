//! Keeping a tree from recording graphs that will not repay their cost.
//!
//! Nobody knows whether a graph will replay until it has been recorded, so a tree records on credit. Each
//! recording spends some, and its first few replays pay that back. A tree that has run out records only
//! for a key that keeps coming, and waits twice as long each time that such a recording is wasted.

use super::keys::Key;

/// A recording costs about as much as this many replays save.
const COST: u64 = 8;

/// How many unrepaid recordings a tree can afford, unless it has room for very many graphs.
const MIN_RECORDINGS: u64 = 256;

/// With no credit, how many calls a key runs uncaptured before its first recording.
const WAIT: u32 = 16;

pub(super) struct Credit {
    /// In replays.
    left: u64,
    limit: u64,
}

impl Credit {
    pub(super) fn new(max_graphs: usize) -> Self {
        let limit = (max_graphs as u64 / 4).max(MIN_RECORDINGS).saturating_mul(COST);
        Self { left: limit, limit }
    }

    pub(super) fn allows_recording(&self, key: &Key) -> bool {
        self.left >= COST || key.waited >= WAIT << key.unrepaid.min(16)
    }

    pub(super) fn recorded(&mut self, key: &mut Key) {
        self.left = self.left.saturating_sub(COST);
        key.waited = 0;
        key.unrepaid = key.unrepaid.saturating_add(1);
    }

    /// Notes that one of the key's graphs has now replayed `replays` times.
    #[inline]
    pub(super) fn replayed(&mut self, key: &mut Key, replays: u64) {
        if replays <= COST {
            self.left = self.limit.min(self.left.saturating_add(1));
            key.unrepaid -= u32::from(replays == COST);
        }
    }
}
