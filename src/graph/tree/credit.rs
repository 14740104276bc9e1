//! Keeping a tree from recording graphs that will not repay their cost.
//!
//! Nobody knows whether a graph will replay until it has been recorded, so a tree records on credit. Each
//! recording spends some, and replays earn it back. A tree that has run out still records for a key that is
//! called again straight away, up to a limit, and now and then for one that keeps coming.

use super::keys::Key;

/// A recording and its verifications cost about as much as this many unverified replays save.
const COST: i64 = 4;

/// A graph earns credit for this many replays. Without an end, one busy graph would pay for endless waste.
const EARNING_REPLAYS: u64 = 64;

/// How many recordings a tree may owe for keys that are called twice running, as a warm-up loop calls them.
const OVERDRAFT: i64 = 256;

/// With no credit, how many calls a key runs uncaptured before its first recording.
const WAIT: u32 = 16;

/// With no credit, how many calls of any key run uncaptured between two such recordings.
const PAUSE: u32 = 128;

pub(super) struct Credit {
    /// In replays.
    left: i64,
    limit: i64,
    /// How many more calls must run uncaptured before a key that has waited is recorded.
    pause: u32,
}

impl Credit {
    /// Enough for `recordings`. Replays can raise it to that, or to enough for `max_graphs`.
    pub(super) fn new(recordings: usize, max_graphs: usize) -> Self {
        let cost = |count: usize| i64::from(u32::try_from(count).unwrap_or(u32::MAX)) * COST;
        Self { left: cost(recordings), limit: cost(recordings.max(max_graphs)), pause: 0 }
    }

    /// Whether `key` may be recorded, or warmed up for that.
    pub(super) fn allows(&self, key: &Key) -> bool {
        self.left >= COST
            || (key.is_repeated && key.unrepaid == 0 && self.left > -OVERDRAFT * COST)
            || (self.pause == 0 && key.waited >= WAIT << key.unrepaid.min(16))
    }

    /// Notes that a call has run uncaptured for want of credit.
    pub(super) fn refused(&mut self, key: &mut Key) {
        key.waited = key.waited.saturating_add(1);
        self.pause = self.pause.saturating_sub(1);
    }

    pub(super) fn recorded(&mut self, key: &mut Key) {
        if self.left < COST && key.waited >= WAIT {
            self.pause = PAUSE;
        }
        self.left = (self.left - COST).max(-OVERDRAFT * COST);
        key.waited = 0;
        key.unrepaid = key.unrepaid.saturating_add(1);
    }

    /// Notes that one of the key's graphs has now replayed `replays` times. The verified ones among those, which
    /// are the powers of two, have saved nothing.
    #[inline]
    pub(super) fn replayed(&mut self, key: &mut Key, replays: u64) {
        if replays <= EARNING_REPLAYS {
            self.left = self.limit.min(self.left + i64::from(!replays.is_power_of_two()));
            key.unrepaid = key.unrepaid.saturating_sub(u32::from(replays == 2 * COST as u64));
        }
    }
}
