//! The pieces in which an arena's memory is taken from the device and given back.

use std::collections::BTreeMap;
use std::ops::Range;

use super::super::LaneCounters;

/// One mapping, or one segment.
#[derive(Clone)]
pub(crate) struct Chunk {
    pub span: Range<u64>,
    /// How many spans of graphs' footprints touch the chunk.
    holds: usize,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Mapped,
    /// The chunk's lane is asleep, and has kept only its addresses.
    Unmapped,
}

impl Chunk {
    pub(crate) fn len(&self) -> u64 {
        self.span.end - self.span.start
    }

    /// Whether some graph may touch the chunk, so that it must stay even if all its bytes are free.
    pub(crate) fn is_held(&self) -> bool {
        self.holds > 0
    }

    /// Whether the chunk was mapped for a huge block. A small one would hold far too much by living there.
    pub(crate) fn is_coarse(&self) -> bool {
        self.len() > super::MAX_CHUNK
    }

    pub(crate) fn is_mapped(&self) -> bool {
        self.state == State::Mapped
    }

    /// Adds the chunk to the reserved or the sleeping bytes, or with a `sign` of -1 takes it out.
    fn count(&self, counters: &LaneCounters, sign: i64) {
        match self.state {
            State::Mapped => counters.add_reserved(sign * self.len() as i64),
            State::Unmapped => counters.add_sleeping(sign * self.len() as i64),
        }
    }
}

/// An arena's chunks. Nothing else changes the counts of reserved and sleeping bytes.
#[derive(Default)]
pub(crate) struct Chunks {
    by_start: BTreeMap<u64, Chunk>,
    /// The sum of their lengths.
    bytes: u64,
}

impl Chunks {
    /// In order of address.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Chunk> {
        self.by_start.values()
    }

    /// The chunks that overlap `span`, from the highest down.
    pub(crate) fn touching(&self, span: Range<u64>) -> impl Iterator<Item = &Chunk> {
        let below_end = self.by_start.range(..span.end).rev().map(|(_, chunk)| chunk);
        below_end.take_while(move |chunk| chunk.span.end > span.start)
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_start.is_empty()
    }

    /// Notes that the device has backed `span`, which is either new or a chunk that was asleep.
    pub(crate) fn mapped(&mut self, span: Range<u64>, counters: &LaneCounters) {
        self.set_state(span, State::Mapped, counters);
    }

    /// Notes that a sleep has given the chunk at `span` back to the device.
    pub(crate) fn unmapped(&mut self, span: Range<u64>, counters: &LaneCounters) {
        self.set_state(span, State::Unmapped, counters);
    }

    fn set_state(&mut self, span: Range<u64>, state: State, counters: &LaneCounters) {
        let holds = self.remove(span.start, counters).map_or(0, |chunk| chunk.holds);
        let chunk = Chunk { span, holds, state };
        chunk.count(counters, 1);
        self.bytes += chunk.len();
        self.by_start.insert(chunk.span.start, chunk);
    }

    pub(super) fn remove(&mut self, start: u64, counters: &LaneCounters) -> Option<Chunk> {
        let chunk = self.by_start.remove(&start)?;
        chunk.count(counters, -1);
        self.bytes -= chunk.len();
        Some(chunk)
    }

    /// Adds `change` to the holds on each chunk that overlaps `span`.
    pub(crate) fn add_holds(&mut self, span: &Range<u64>, change: isize) {
        let below_end = self.by_start.range_mut(..span.end).rev().map(|(_, chunk)| chunk);
        for chunk in below_end.take_while(|chunk| chunk.span.end > span.start) {
            chunk.holds = chunk.holds.wrapping_add_signed(change);
        }
    }
}
