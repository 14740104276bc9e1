//! Adding device memory to a lane and taking it away, with the directory and the history kept in step.

use std::ops::Range;
use std::panic::Location;

use super::history::chunk_action;
use super::{Flags, Lane, directory};
use crate::device::DeviceResult;
use crate::pool::memory::{Chunk, Extras, Growth, LARGE, Pace, Request, Slot, WithdrawnChunk};
use crate::pool::options::Backing;
use crate::pool::private::PrivatePool;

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

/// The least that a block must be to have coarse chunks.
const HUGE: u64 = 4 << 30;

/// How much PyTorch's expandable segments map at a time. A framework's capture grows by up to this much, so that it
/// needs about as few mappings as it would there, and has no more left over.
const PYTORCH_CHUNK: u64 = 20 << 20;

/// What decides how much a stream's lane maps at a time.
#[derive(Default)]
pub(super) struct Pacing {
    /// The bytes that the lane has grown by since its count of frees was last seen to change, and that count.
    streak: u64,
    frees: u64,
    /// A request has followed the free of a huge block, so the lane will map no more coarse chunks.
    reuses_huge_blocks: bool,
    borrowings: u64,
}

impl Lane {
    /// How to grow for `request` in fewer calls to the driver than `growth` and `pace` would take.
    pub(crate) fn hasten(
        &mut self,
        request: Request,
        growth: Growth,
        pace: Pace,
        has_limit: bool,
    ) -> (Growth, Pace) {
        if self.memory.backing() != Backing::Virtual || request.arena() != LARGE {
            return (growth, pace);
        }
        if self.shared.routes().has_witness_of(self.this) {
            let ahead = (self.memory.backed_bytes(LARGE) / 4).min(PYTORCH_CHUNK);
            return (growth.ahead(ahead, pace), pace);
        }
        if self.is_private() {
            return (growth, pace);
        }
        let counters = self.memory.counters();
        let frees = counters.allocations() - counters.live().blocks;
        if std::mem::replace(&mut self.pacing.frees, frees) != frees {
            self.pacing.streak = 0;
        }
        let growth = growth.ahead(self.pacing.streak / 32, pace);
        self.pacing.streak += growth.bytes;
        let is_coarse = growth.bytes >= HUGE && !has_limit && !self.pacing.reuses_huge_blocks;
        (growth, if is_coarse { pace.coarse(growth.bytes) } else { pace })
    }

    /// Whether the lane has free coarse chunks. No new block may lie in one, so they must be released first.
    pub(crate) fn wants_finer_chunks(&mut self) -> bool {
        if !self.flags.has(Flags::COARSE) {
            return false;
        }
        let has_free_one = self.memory.has_free_coarse_chunk();
        self.flags.set(Flags::COARSE, has_free_one);
        self.pacing.reuses_huge_blocks |= has_free_one;
        has_free_one
    }

    /// Lets new blocks have the coarse chunks that a capture has kept us from releasing.
    pub(crate) fn settle_for_coarse_chunks(&mut self) {
        self.flags.set(Flags::COARSE, false);
    }

    /// Notes a new block, so that the next request hears if a huge one has left coarse chunks.
    pub(super) fn note_if_huge(&mut self, slot: Slot) {
        if self.memory[slot].len() >= HUGE {
            self.memory.add_extra(slot, Extras::HUGE);
        }
    }

    /// Counts a request that is about to borrow from another lane, and says whether this lane has borrowed so
    /// often that it should grow for once.
    pub(crate) fn is_tired_of_borrowing(&mut self) -> bool {
        self.pacing.borrowings += 1;
        self.pacing.borrowings.is_multiple_of(64)
    }

    pub(crate) fn withdraw_coarse(&mut self) -> Vec<WithdrawnChunk> {
        self.memory.withdraw(u64::MAX, &self.must_stay_mapped(), Chunk::is_coarse)
    }

    /// Backs more of an arena. `site` and `stack` are those of the request that needs the memory.
    pub(crate) fn grow(
        &mut self,
        arena: usize,
        growth: Growth,
        pace: Pace,
        site: Option<&'static Location<'static>>,
        stack: &[usize],
    ) -> DeviceResult<()> {
        let (grown, result) = self.memory.grow(self.shared.mapper(), arena, growth, pace);
        self.flags.set(Flags::UNANNOUNCED, self.shared.mapper().has_unannounced_chunks());
        if let Some(region) = grown.region {
            directory::add_region(region, self.this);
        }
        if let Some(backed) = grown.backed {
            for chunk in self.memory.chunk_spans_under(backed.clone()) {
                self.announce_chunk(chunk, true);
            }
            let action = chunk_action(self.memory.backing(), true);
            let tape = self.history.tape_mut();
            let origin = tape.origin(site, stack);
            tape.record(action, backed.start, backed.end - backed.start, origin);
        }
        if self.idle_policy == IdlePolicy::Yielded {
            self.idle_policy = IdlePolicy::Keeps;
        }
        result
    }

    /// Tells any listener that the chunk at `span` has just gained its pages, or is about to lose them.
    pub(crate) fn announce_chunk(&self, span: Range<u64>, is_gained: bool) {
        self.history.announce_chunk(&self.memory, span, is_gained);
    }

    /// Whether a new chunk is not to be used yet, by anyone who lacks the growth lock.
    pub(crate) fn awaits_observers(&mut self) -> bool {
        let awaits =
            self.flags.has(Flags::UNANNOUNCED) && self.shared.mapper().has_unannounced_chunks();
        self.flags.set(Flags::UNANNOUNCED, awaits);
        awaits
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
    pub(crate) fn spares_memory(&mut self) -> bool {
        // Freeing a segment waits for the whole device, and a scope's graphs run without our knowing.
        self.memory.backing() == Backing::Virtual
            && !self.private().is_some_and(PrivatePool::takes_scopes)
            && (self.idle_policy != IdlePolicy::Keeps || self.is_abandoned())
            && self.may_hand_over()
    }

    /// Sets aside idle chunks until they make up `wanted` bytes, or all of them if the lane is abandoned.
    pub(crate) fn withdraw_idle(&mut self, wanted: u64) -> Vec<WithdrawnChunk> {
        let wanted = if self.is_abandoned() { u64::MAX } else { wanted };
        if wanted == 0 {
            return Vec::new();
        }
        let in_use = self.must_stay_mapped();
        self.memory.withdraw(wanted, &in_use, |_| true)
    }

    /// Notes that a withdrawn chunk has been given back to the device. It has either been `spared` for
    /// another lane's growth, or been trimmed.
    pub(crate) fn chunk_released(&mut self, withdrawn: WithdrawnChunk, spared: bool) {
        let (action, chunk) = (chunk_action(self.memory.backing(), false), &withdrawn.chunk);
        let tape = self.history.tape_mut();
        let origin = tape.origin_in_framework();
        tape.record(action, chunk.span.start, chunk.len(), origin);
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
