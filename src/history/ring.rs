//! The chunks that tapes have filled, and the choice of what to forget.

use std::collections::VecDeque;
use std::panic::Location;

use super::HistoryOptions;
use super::intern::{HEADER_BYTES, Interned};
use crate::snapshot::{Action, Missing};

/// How many records a tape writes between visits to the ring.
pub(super) const CHUNK: usize = 128;

/// A growing queue briefly holds three slots for each chunk.
const CHUNK_BYTES: usize = CHUNK * size_of::<Record>() + HEADER_BYTES + 3 * size_of::<Chunk>();

pub(crate) type Site = &'static Location<'static>;

/// The call behind an event or a block.
#[derive(Clone, Default)]
pub(crate) struct Origin {
    pub site: Option<Site>,
    pub stack: Option<Interned>,
}

/// One event, or both events of a free that completed at once.
#[derive(Clone, Default)]
pub(super) struct Record {
    pub time: u64,
    pub action: Action,
    pub completes: bool,
    /// This is no event. It says that the records after it are those of the stream `address`.
    pub is_move: bool,
    pub address: u64,
    pub bytes: u64,
    pub origin: Origin,
}

/// What the events of one tape have in common.
#[derive(Clone, Copy, Default)]
pub(crate) struct Source {
    /// Unique in the process.
    pub tape: u64,
    /// This holds until a record [moves](Record::is_move) the tape.
    pub stream: u64,
    /// As [`PoolInfo::id`](crate::snapshot::PoolInfo::id).
    pub pool: (u64, u64),
}

/// Consecutive records of one tape. One with no slots stands for none.
#[derive(Clone, Default)]
pub(super) struct Chunk {
    pub source: Source,
    /// Those that are not filled have no stack.
    pub slots: Box<[Record]>,
    /// How many are filled.
    pub len: usize,
    pub events: usize,
}

impl Chunk {
    pub(super) fn records(&self) -> &[Record] {
        &self.slots[..self.len]
    }

    /// Takes all but its source. The records to come are those of `stream`.
    pub(super) fn hand_in(&mut self, stream: u64) -> Self {
        let source = Source { stream, ..self.source };
        std::mem::replace(self, Self { source, ..Self::default() })
    }
}

/// ```text
/// sealed + lent <= max_chunks          every event after the horizon is in one of those
/// ```
#[derive(Default)]
pub(super) struct Ring {
    /// In the order in which they were handed in.
    sealed: VecDeque<Chunk>,
    /// How many of the oldest have no stacks.
    bare: usize,
    /// The sum of their events.
    events: usize,
    lent: usize,
    most_lent: usize,
    wanted_events: usize,
    max_chunks: usize,
    /// The time of the newest event that has been lost. Older ones may remain, but not all of them.
    pub horizon: Option<u64>,
    pub missing: Missing,
}

impl Ring {
    pub(super) fn resize(&mut self, options: HistoryOptions) {
        self.wanted_events = options.events;
        self.max_chunks = options.bytes_for_events() / CHUNK_BYTES;
        self.trim();
        self.sealed.shrink_to_fit();
    }

    pub(super) fn chunks(&self) -> impl Iterator<Item = &Chunk> {
        self.sealed.iter()
    }

    /// Takes back a chunk that was lent.
    pub(super) fn seal(&mut self, chunk: Chunk) {
        if !chunk.slots.is_empty() {
            self.lent -= 1;
            self.events += chunk.events;
            self.sealed.push_back(chunk);
        }
    }

    /// Room for a chunk, which may have old records in it. `None` if the tapes have all there is.
    pub(super) fn lend(&mut self) -> Option<Box<[Record]>> {
        let slots = if self.has_surplus() || self.sealed.len() + self.lent >= self.max_chunks {
            self.evict()?
        } else {
            vec![Record::default(); CHUNK].into()
        };
        self.lent += 1;
        self.most_lent = self.most_lent.max(self.lent);
        Some(slots)
    }

    /// Frees the chunks that are not needed, or not allowed.
    pub(super) fn trim(&mut self) {
        while (self.has_surplus() || self.sealed.len() + self.lent > self.max_chunks)
            && self.evict().is_some()
        {}
    }

    /// Whether enough events would remain after the horizon without the oldest chunk. Each tape may
    /// have one chunk that began before it.
    fn has_surplus(&self) -> bool {
        let needed = self.wanted_events.saturating_add(2 * CHUNK * (self.most_lent + 1));
        self.sealed.front().is_some_and(|oldest| self.events - oldest.events >= needed)
    }

    fn evict(&mut self) -> Option<Box<[Record]>> {
        let chunk = self.sealed.pop_front()?;
        self.bare = self.bare.saturating_sub(1);
        self.events -= chunk.events;
        self.lose(chunk.events, chunk.records().last().map(|record| record.time));
        Some(chunk.slots)
    }

    pub(super) fn lose(&mut self, events: usize, newest: Option<u64>) {
        self.horizon = self.horizon.max(newest);
        self.missing.overwritten += events as u64;
    }

    /// Takes the stacks from the oldest chunk that may have some, and says whether there was one.
    pub(super) fn strip_oldest(&mut self) -> bool {
        let Some(chunk) = self.sealed.get_mut(self.bare) else { return false };
        let stacks = chunk.slots.iter_mut().filter_map(|record| record.origin.stack.take());
        self.missing.stacks_dropped += stacks.count() as u64;
        self.bare += 1;
        true
    }
}
