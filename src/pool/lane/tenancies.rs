//! When a lane of the default pool may pass to another stream, and what it remembers of its earlier homes.
//!
//! Passing a lane on takes some microseconds, which is a hundred cached allocations. So a stream that is
//! still in use loses its lane only between *turns*: when it has worked through a good deal of memory there,
//! and has freed most of that again. Streams whose work overlaps do not get to that point together, and each
//! soon has a lane of its own.
//!
//! A block can be used on the stream that allocated it without our being told. When a lane passes to another
//! stream, its blocks are *inherited*: each still has to wait for the stream that it came from. Serial numbers
//! say which that is, so passing a lane on costs the same however many blocks it has.

use std::collections::BTreeMap;

use crate::device::BoundStream;
use crate::pool::memory::{Memory, Request, Search};

/// The fewest bytes that are worth passing between streams that are both in use.
const MIN_TURN: u64 = 8 << 20;

/// How many times as many bytes a turn must have freed as it has left live.
const FREED_PER_LIVE: u64 = 4;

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
        let live = memory.counters().live().len - self.inherited_live;
        let freed = memory.turnover() - self.turnover_before - live;
        let is_between_turns =
            cached.min(freed + request.len()) >= MIN_TURN.max(FREED_PER_LIVE * live);
        if !is_abandoned && !is_between_turns {
            return None;
        }
        let fits = memory.find_free(request.arena(), request.len()).is_some();
        let growth = || memory.growth_for(request, Search::Quick).bytes;
        let beats = |own| cached >= MIN_TURN && (fits || growth() < own);
        own_growth.is_none_or(beats).then_some(Offer { fits, is_abandoned, cached })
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
        self.inherited_live = memory.counters().live().len;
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
