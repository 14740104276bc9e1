//! When a lane of the default pool may pass to another stream, and what it remembers of its earlier homes.
//!
//! Passing a lane on takes some microseconds, which is a hundred cached allocations. So a stream that is
//! still in use loses its lane only between *turns*: when it has worked through a good deal of memory there,
//! and has freed most of that again.
//!
//! Streams whose work overlaps could still pass lanes round for ever, each taking that of whichever has just paused.
//! So a stream that comes back to find its lane in use by the one that took it *settles*: for a while it grows a
//! lane of its own, and neither takes from nor gives to a stream that is in use.
//!
//! A block can be used on the stream that allocated it without our being told. When a lane passes to another
//! stream, its blocks are *inherited*: each still has to wait for the stream that it came from. Serial numbers
//! say which that is, so passing a lane on costs the same however many blocks it has.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::device::{BoundStream, StreamKey};
use crate::pool::memory::{Memory, Request, Search};

/// The fewest bytes that are worth passing between streams that are both in use.
const MIN_TURN: u64 = 8 << 20;

/// How many times as many bytes a turn must have freed as it has left live.
const FREED_PER_LIVE: u64 = 4;

/// How many times a stream may go back to a lane other than the one that it grows. Each is a slow call, and
/// together they cost about as much as one growth.
const MAX_RETURNS: u32 = 256;

/// Long enough for all the streams that overlap to have grown their lanes.
const SETTLED_FOR: Duration = Duration::from_secs(1);

/// What a stream would gain from a lane. Better offers compare as greater.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Offer {
    fits: bool,
    /// No stream will miss the lane.
    pub is_abandoned: bool,
    cached: u64,
}

/// Changes whenever the home stream may have queued work on bytes that are free, or soon will be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Activity {
    serial: u64,
    live: u64,
    blocks: usize,
}

impl Activity {
    pub(super) fn of(memory: &Memory) -> Self {
        Self {
            serial: memory.serial(),
            live: memory.counters().live().blocks,
            blocks: memory.block_count(),
        }
    }
}

#[derive(Default)]
pub(super) struct Tenancies {
    /// The blocks with serial numbers up to this are inherited.
    inherited_through: u64,
    /// How many of those are still there.
    inherited: usize,
    /// The earlier homes that have blocks here and may have work, by the serial number of their first block.
    former: BTreeMap<u64, Tenancy>,
    /// The bytes of the inherited blocks that are live.
    inherited_live: u64,
    /// The lane's turnover when its present home got it.
    turnover_before: u64,
    /// How many times the present home has come back to the lane from another of its own.
    returns: u32,
    /// The stream that the present home has taken the lane from, until that comes back.
    displaced: Option<StreamKey>,
    settled_at: Option<Instant>,
}

struct Tenancy {
    stream: BoundStream,
    last_serial: u64,
    /// How many of its blocks are still there.
    blocks: usize,
}

impl Tenancies {
    #[inline]
    pub(super) fn is_inherited(&self, serial: u64) -> bool {
        serial <= self.inherited_through
    }

    /// The stream that an inherited block came from, unless that has finished for good.
    pub(super) fn stream_of(&self, serial: u64) -> Option<&BoundStream> {
        let (_, tenancy) = self.former.range(..=serial).next_back()?;
        (serial <= tenancy.last_serial).then_some(&tenancy.stream)
    }

    pub(super) fn streams(&self) -> impl Iterator<Item = &BoundStream> {
        self.former.values().map(|tenancy| &tenancy.stream)
    }

    /// What the lane offers a stream that needs room for `request`, if its home `is_abandoned` or is between
    /// turns. If that stream has a lane already, `own_growth` is how many bytes that one would have to grow by.
    pub(super) fn offer(
        &self,
        memory: &Memory,
        is_abandoned: bool,
        request: Request,
        own_growth: Option<u64>,
    ) -> Option<Offer> {
        let cached = memory.free_bytes();
        if !is_abandoned && (!self.is_between_turns(memory, request) || self.is_settled()) {
            return None;
        }
        let fits = memory.find_free(request.arena(), request.len()).is_some();
        let growth = || memory.growth_for(request, Search::Quick).bytes;
        let beats = |own| cached >= MIN_TURN && (fits || growth() < own);
        own_growth.is_none_or(beats).then_some(Offer { fits, is_abandoned, cached })
    }

    fn is_between_turns(&self, memory: &Memory, request: Request) -> bool {
        let live = memory.counters().live().len - self.inherited_live;
        let freed = memory.turnover() - self.turnover_before - live;
        memory.free_bytes().min(freed + request.len()) >= MIN_TURN.max(FREED_PER_LIVE * live)
    }

    /// Notes that the present home has taken the lane from `stream`.
    pub(super) fn displace(&mut self, stream: Option<StreamKey>) {
        self.displaced = stream;
        self.settled_at = None;
    }

    /// Whether `stream`, which has come with `request`, has lost the lane to a home that is still in its turn.
    pub(super) fn overlaps(
        &mut self,
        stream: StreamKey,
        memory: &Memory,
        request: Request,
    ) -> bool {
        self.displaced.take_if(|displaced| *displaced == stream).is_some()
            && !self.is_between_turns(memory, request)
    }

    pub(super) fn settle(&mut self) {
        self.settled_at = Some(Instant::now());
    }

    pub(super) fn is_settled(&self) -> bool {
        self.settled_at.is_some_and(|moment| moment.elapsed() < SETTLED_FOR)
    }

    /// Makes all the blocks of `memory` inherited. The newest will wait for `home`, if that is given.
    pub(super) fn end(&mut self, home: Option<BoundStream>, memory: &Memory) {
        let blocks = memory.block_count() - self.inherited;
        if let Some(stream) = home.filter(|_| blocks > 0) {
            let tenancy = Tenancy { stream, last_serial: memory.serial(), blocks };
            self.former.insert(self.inherited_through + 1, tenancy);
        }
        self.inherited_through = memory.serial();
        self.inherited = memory.block_count();
        self.turnover_before = memory.turnover();
        self.returns = 0;
        self.inherited_live = memory.counters().live().len;
    }

    /// Counts the home's return from another of its lanes, and says whether that is still better than growing.
    pub(super) fn allows_return(&mut self) -> bool {
        self.returns = self.returns.saturating_add(1);
        self.returns <= MAX_RETURNS
    }

    /// Notes that an inherited block of `len` bytes has been freed.
    pub(super) fn freed(&mut self, len: u64) {
        self.inherited_live -= len;
    }

    /// Notes that the block with this serial number is about to become vacant.
    #[inline]
    pub(super) fn vacating(&mut self, serial: u64) {
        if !self.is_inherited(serial) {
            return;
        }
        self.inherited -= 1;
        if let Some((&first, tenancy)) = self.former.range_mut(..=serial).next_back()
            && serial <= tenancy.last_serial
        {
            tenancy.blocks -= 1;
            if tenancy.blocks == 0 {
                self.former.remove(&first);
            }
        }
    }

    pub(super) fn forget_streams(&mut self, is_finished: impl Fn(&BoundStream) -> bool) {
        self.former.retain(|_, tenancy| !is_finished(&tenancy.stream));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pool::memory::fixtures::{device, memory_of, take};

    #[test]
    fn each_block_has_the_stream_that_allocated_it_for_as_long_as_it_lasts() {
        let device = device();
        let mut memory = memory_of(&device, 1);
        let mut tenancies = Tenancies::default();
        let streams = [(); 2].map(|()| device.new_stream().unwrap());
        let homes = [Some(streams[0].bind()), None, Some(streams[1].bind())];
        let serials = homes.clone().map(|home| {
            let slot = take(&mut memory, 512);
            tenancies.end(home, &memory);
            memory[slot].serial
        });
        for (serial, home) in serials.into_iter().zip(&homes) {
            assert!(tenancies.is_inherited(serial));
            assert!(tenancies.stream_of(serial) == home.as_ref());
        }
        assert!(!tenancies.is_inherited(serials[2] + 1));

        tenancies.vacating(serials[1]);
        assert_eq!(tenancies.streams().count(), 2);
        tenancies.vacating(serials[0]);
        assert!(tenancies.streams().eq(&homes[2]));
    }
}
