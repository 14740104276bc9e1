//! Adding device memory to a lane and taking it away, with the directory and the history kept in step.

use std::ops::Range;
use std::panic::Location;

use super::{Lane, directory};
use crate::device::DeviceResult;
use crate::history::Origin;
use crate::pool::memory::{Growth, Pace, WithdrawnChunk};
use crate::pool::options::Backing;
use crate::pool::private::PrivatePool;
use crate::snapshot::Action;

/// Whether a lane's idle chunks may be taken for another lane's growth.
///
/// Memory should follow the work away from a stream that has gone quiet. But between streams that take
/// turns it would be unmapped and mapped for ever, so a lane that has once missed its memory keeps it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum IdlePolicy {
    /// The lane has not given up any memory to another.
    Untested,
    /// The lane has given up memory, and has not grown since.
    Yielded,
    /// The lane gave up memory, and then had to grow again.
    Keeps,
}

impl Lane {
    /// Backs more of an arena. `site` and `stack` are those of the request that needs the memory.
    pub(crate) fn grow(
        &mut self,
        arena: usize,
        growth: Growth,
        pace: Pace,
        site: Option<&'static Location<'static>>,
        stack: &[usize],
    ) -> DeviceResult<()> {
        let (grown, result) = self.memory.grow(self.shared.device(), arena, growth, pace);
        if let Some(region) = grown.region {
            directory::add_region(region, self.this);
        }
        if let Some(backed) = grown.backed {
            let action = match self.memory.backing() {
                Backing::Virtual => Action::SegmentMap,
                Backing::Segments => Action::SegmentAlloc,
            };
            let tape = self.history.tape_mut();
            let origin = tape.origin(site, stack);
            tape.record(action, backed.start, backed.end - backed.start, origin);
        }
        if self.idle_policy == IdlePolicy::Yielded {
            self.idle_policy = IdlePolicy::Keeps;
        }
        result
    }

    /// The first range of addresses of `arena`. If there is none, this reserves one of `len` bytes.
    pub(crate) fn first_region(&mut self, arena: usize, len: u64) -> DeviceResult<Range<u64>> {
        if let Some(region) = self.memory.first_region(arena) {
            return Ok(region);
        }
        let region = self.memory.reserve(self.shared.device(), arena, len)?;
        directory::add_region(region.clone(), self.this);
        Ok(region)
    }

    /// Whether the lane gives up idle memory so that another can grow, and not only when memory runs out.
    pub(crate) fn spares_memory(&self) -> bool {
        // Freeing a segment waits for the whole device, and a scope's graphs run without our knowing.
        self.memory.backing() == Backing::Virtual
            && !self.private().is_some_and(PrivatePool::takes_scopes)
            && (self.idle_policy != IdlePolicy::Keeps || self.is_abandoned())
    }

    /// Sets aside idle chunks until they make up `wanted` bytes, or all of them if the lane is abandoned.
    pub(crate) fn withdraw_idle(&mut self, wanted: u64) -> Vec<WithdrawnChunk> {
        let wanted = if self.is_abandoned() { u64::MAX } else { wanted };
        if wanted == 0 {
            return Vec::new();
        }
        let in_use = self.must_stay_mapped();
        self.memory.withdraw(wanted, &in_use)
    }

    /// Notes that a withdrawn chunk has been given back to the device. It has either been `spared` for
    /// another lane's growth, or been trimmed.
    pub(crate) fn chunk_released(&mut self, withdrawn: WithdrawnChunk, spared: bool) {
        let action = match self.memory.backing() {
            Backing::Virtual => Action::SegmentUnmap,
            Backing::Segments => Action::SegmentFree,
        };
        let chunk = &withdrawn.chunk;
        self.history.tape_mut().record(action, chunk.span.start, chunk.len(), Origin::default());
        if chunk.is_mapped() {
            self.idle_policy = if spared { IdlePolicy::Yielded } else { IdlePolicy::Untested };
        }
        self.memory.forget_chunk(withdrawn);
    }

    /// Gives back the addresses of the regions that have no chunk left.
    pub(crate) fn release_empty_regions(&mut self) -> DeviceResult<()> {
        for region in self.memory.empty_regions() {
            directory::remove_region(region.clone(), |span| self.shared.device().unreserve(span))?;
            self.memory.forget_region(&region);
        }
        Ok(())
    }
}
