//! Whether a lane of the default pool may pass to another stream, and what happens when it does.
//!
//! Passing a lane on takes some microseconds, which is a hundred cached allocations. So a stream that is
//! still in use loses its lane only between *turns*: when it has worked through a good deal of memory there,
//! and has freed most of that again. Streams whose work overlaps never get to that point together, and each
//! soon has a lane of its own.

use super::{IdlePolicy, Lane, Role};
use crate::device::{BoundStream, Patience, Stream};
use crate::pool::memory::Request;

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

impl Lane {
    /// What this lane offers a stream that needs room for `request`. If that stream has a lane already,
    /// `own_growth` is how many bytes that one would have to grow by.
    pub(crate) fn offer(&self, request: Request, own_growth: Option<u64>) -> Option<Offer> {
        let is_abandoned = self.home()?.is_abandoned();
        let cached = self.memory.free_bytes();
        let turn = self.tenancies.turn(&self.memory);
        let is_between_turns =
            cached.min(turn.freed + request.len()) >= MIN_TURN.max(FREED_PER_LIVE * turn.live);
        if !(is_abandoned || is_between_turns) || self.history.is_held_paused() {
            return None;
        }
        let fits = self.memory.find_free(request.arena(), request.len()).is_some();
        let beats =
            |own| cached >= MIN_TURN && (fits || self.memory.growth_for(request).bytes < own);
        own_growth.is_none_or(beats).then_some(Offer { fits, is_abandoned, cached })
    }

    /// `None` while some thread may be queueing a guard check on the home stream.
    pub(crate) fn activity(&self) -> Option<Activity> {
        (!self.guards.is_checking()).then(|| Activity {
            serial: self.memory.serial(),
            live: self.memory.counters().live().blocks,
            blocks: self.memory.block_count(),
        })
    }

    /// Makes `stream` the lane's home. The old one must have been idle at some time since the lane's last
    /// [activity](Self::activity).
    pub(crate) fn pass_to(&mut self, stream: &Stream) {
        let Role::Stream { home } = &mut self.role else { return };
        let former = home.replace(stream.bind()).filter(|home| !home.is_finished(Patience::None));
        self.shared.note_passed_lane();
        self.tenancies.end(former, &self.memory);
        self.idle_policy = IdlePolicy::Untested;
        let stream = self.source().stream;
        self.history.tape_mut().move_to(stream);
    }

    /// Lets go of the streams that can get no more work and have run all that they had. This visits every block.
    pub(crate) fn forget_finished_streams(&mut self) {
        let is_finished = |stream: &BoundStream| stream.is_finished(Patience::Brief);
        self.tenancies.forget_streams(is_finished);
        self.memory.forget_users(is_finished);
        if let Some(parts) = self.as_pool() {
            parts.pool.order_mut().forget_finished_readers();
        }
    }
}
