//! Giving memory back: finishing frees, retiring graphs and releasing idle chunks.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use parking_lot::Mutex;
use rangemap::RangeSet;

use super::arena::Backing;
use super::block::{Block, Slot};
use super::core::Core;
use super::free::unpin;
use super::guards;
use super::lane::{Lane, LaneGuard, LaneRef};
use super::routes::Routes;
use super::waitlist::{Fences, Streams, Waitlist};
use crate::device::{BoundStream, Device, DeviceResult, Patience};
use crate::history::Origin;

/// Beyond this many lanes, empty ones are closed even if their streams may return.
const MANY_LANES: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Goal {
    /// Up to this many bytes that their lanes can spare, without waiting for the device.
    Spare(u64),
    /// Everything idle, waiting for streams as needed.
    All,
}

/// Whether a lane's idle chunks may be taken for another lane's growth.
///
/// Memory should follow the work from a stream that has gone quiet. But between streams that take
/// turns it would be unmapped and mapped for ever, so a lane that has once missed it keeps it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Tenure {
    Untested,
    Yielded,
    Keeps,
}

impl Tenure {
    pub(super) fn grew(&mut self) {
        if *self == Self::Yielded {
            *self = Self::Keeps;
        }
    }
}

impl Core {
    /// Releases everything idle, and returns how much that was.
    pub(super) fn trim(&self) -> DeviceResult<u64> {
        let _slow = self.slow.lock();
        let before = self.ledger.reserved();
        self.reclaim(Goal::All, None).map(|()| before - self.ledger.reserved())
    }

    /// Like [`trim`](Self::trim), for one private pool.
    pub(super) fn trim_pool(&self, lane: LaneRef) -> DeviceResult<u64> {
        let (_slow, mut left) = (self.slow.lock(), u64::MAX);
        retire_graphs(lane, Patience::Endless)?;
        finish_frees(lane, Patience::Endless)?;
        release_idle(lane, &mut left, Patience::Endless).map(|()| u64::MAX - left)
    }

    /// Needs `slow`. The `growing` lane stays open, and spares nothing.
    pub(super) fn reclaim(&self, goal: Goal, growing: Option<LaneRef>) -> DeviceResult<()> {
        let (mut wanted, patience) = match goal {
            Goal::Spare(bytes) => (bytes, Patience::Brief),
            Goal::All => (u64::MAX, Patience::Endless),
        };
        let lanes = self.lanes();
        // Graphs first: their pins hold blocks in the other lanes.
        lanes.iter().try_for_each(|&lane| retire_graphs(lane, patience))?;
        for &lane in &lanes {
            finish_frees(lane, patience)?;
            if goal == Goal::All || Some(lane) != growing {
                release_idle(lane, &mut wanted, patience)?;
            }
            let may_close =
                |lane: &Lane| goal == Goal::All || lanes.len() > MANY_LANES || lane.is_abandoned();
            if Some(lane) != growing && lane.close_if(|lane| lane.is_finished() && may_close(lane))
            {
                self.forget_lane(lane);
            }
        }
        Ok(())
    }

    /// The streams that may be using freed memory without our having been told: all that we know of, or none.
    /// The outputs of scopes are used wherever their graphs are replayed, and nobody says where. Hold no lane.
    pub(super) fn unrecorded_users(&self, has_scopes: bool) -> Streams {
        if !has_scopes && !self.expects_unrecorded_uses.load(Ordering::Relaxed) {
            return Streams::new();
        }
        let homes = self.lanes().into_iter().filter_map(|lane| lane.lock()?.home.clone());
        homes.chain([self.device.legacy_stream().bind()]).collect()
    }

    /// Like [`trim`](Self::trim), for the private pools whose handles have gone.
    pub(super) fn trim_closed_pools(&self) -> DeviceResult<u64> {
        let is_closed = |lane: LaneGuard| lane.graphs.is_some() && lane.is_abandoned();
        let closed = self.lanes().into_iter().filter(|lane| lane.lock().is_some_and(is_closed));
        closed.map(|lane| self.trim_pool(lane)).sum()
    }

    /// Called when the last handle has gone, and so nobody is left to ask for a trim.
    pub(super) fn orphan(self: &Arc<Self>) {
        self.lanes()
            .iter()
            .filter_map(|lane| lane.lock())
            .for_each(|mut lane| lane.orphaned = true);
        ORPHANS.lock().push(self.clone());
        trim_orphans(&self.device);
        self.device.sweep();
    }
}

/// Allocators that were dropped while blocks, or graphs that we do not own, still held memory.
static ORPHANS: Mutex<Vec<Arc<Core>>> = Mutex::new(Vec::new());

/// Lets go of what nobody may be left to ask for.
pub(super) fn trim_orphans(device: &Device) {
    // A value that a graph has kept may hold its allocator's last handle.
    let keeps = |lane: LaneGuard| {
        lane.graphs.iter().flat_map(|graphs| graphs.records()).any(|record| !record.kept.is_empty())
    };
    for lane in Routes::of(device).lanes().into_iter().filter(|lane| lane.lock().is_some_and(keeps))
    {
        _ = retire_graphs(lane, Patience::Endless);
    }
    let orphans: Vec<_> =
        ORPHANS.lock().iter().filter(|core| core.device == *device).cloned().collect();
    for core in orphans {
        // After a failure it stays on the list, for the next trim.
        _ = core.trim();
        if core.lane_count() == 0 {
            ORPHANS.lock().retain(|other| other.id != core.id);
        }
    }
}

/// Recycles the freed blocks whose streams have passed.
pub(super) fn finish_frees(lane: LaneRef, patience: Patience) -> DeviceResult<()> {
    drain(lane, patience, |lane| Some(&mut lane.waiting), Lane::recycle)?;
    guards::check_freed(lane, patience)
}

/// Lets go of the footprints and pins of dropped graphs whose last replay has finished.
pub(super) fn retire_graphs(lane: LaneRef, patience: Patience) -> DeviceResult<()> {
    let mut pins = Vec::new();
    let result = drain(
        lane,
        patience,
        |lane| lane.graphs.as_mut().map(|graphs| graphs.dropped()),
        |lane, record| pins.extend(lane.forget_record(record)),
    );
    pins.into_iter().for_each(unpin);
    result
}

/// Hands what has passed in one of a lane's waitlists to `then`.
fn drain<T>(
    lane: LaneRef,
    patience: Patience,
    list: impl Fn(&mut Lane) -> Option<&mut Waitlist<T>>,
    mut then: impl FnMut(&mut Lane, T),
) -> DeviceResult<()> {
    let fences = match lane.lock().as_deref_mut().and_then(&list) {
        Some(list) if !list.is_empty() => list.fence().map(|()| list.last_fences())?,
        _ => return Ok(()),
    };
    if patience != Patience::None {
        fences.iter().try_for_each(|fences| fences.passed(patience).map(drop))?;
    }
    let Some(mut lane) = lane.lock() else { return Ok(()) };
    let mut passed = Vec::new();
    let result = list(&mut lane).map_or(Ok(()), |list| list.take_passed(&mut passed));
    passed.into_iter().for_each(|item| then(&mut lane, item));
    result
}

/// Releases idle chunks, counting down `wanted`, once no queued work can still touch them.
pub(super) fn release_idle(
    this: LaneRef,
    wanted: &mut u64,
    patience: Patience,
) -> DeviceResult<()> {
    let Some(mut lane) = this.lock() else { return Ok(()) };
    let (must, mut left) = (patience == Patience::Endless, *wanted);
    // Freeing a segment waits for the whole device, and a scope's graphs run unseen, so those are left until asked for.
    let spares = lane.backing() == Backing::Virtual
        && lane.scopes().is_none()
        && (lane.tenure != Tenure::Keeps || lane.is_abandoned());
    if lane.is_abandoned() {
        left = u64::MAX;
    }
    let slots = if must || (spares && left > 0) { lane.withdraw(&mut left) } else { Vec::new() };
    let chunks = slots.iter().map(|slot| lane.arenas[slot.arena()].heap.span(slot.node()));
    let chunks: Vec<_> = chunks.map(|chunk| (lane.is_mapped(&chunk), chunk)).collect();
    let (mut streams, backing, core) = (lane.last_users(), lane.backing(), lane.core.clone());
    let (device, has_scopes) = (&core.device, lane.scopes().is_some());
    drop(lane);
    if !slots.is_empty() {
        streams.extend(core.unrecorded_users(has_scopes));
    }

    let mut gone = 0;
    let idle = if slots.is_empty() { Ok(false) } else { Fences::idle(&streams, patience) };
    let result = idle.and_then(|idle| {
        chunks.into_iter().filter(|_| idle).try_for_each(|(mapped, chunk)| {
            mapped.then(|| backing.release(device, chunk)).transpose().map(|_| gone += 1)
        })
    });

    let Some(mut lane) = this.lock() else { return Ok(()) };
    let mut released = 0;
    for slot in &slots[..gone] {
        let chunk = lane.arenas[slot.arena()].heap.span(slot.node());
        lane.arenas[slot.arena()].released(slot.node());
        released += if lane.is_mapped(&chunk) { chunk.end - chunk.start } else { 0 };
        lane.forget_sleeping(&chunk);
        let [_, action] = backing.actions();
        lane.tape.record(action, chunk.start, chunk.end - chunk.start, Origin::default());
    }
    slots[gone..].iter().for_each(|&slot| lane.vacate(slot));
    *wanted = wanted.saturating_sub(released);
    if released > 0 {
        lane.account.add_reserved(-(released as i64));
        lane.tenure = if must { Tenure::Untested } else { Tenure::Yielded };
    }
    result?;
    if must || released > 0 {
        lane.arenas.iter_mut().try_for_each(|arena| arena.release_empty_regions(device))?;
    }
    Ok(())
}

impl Lane {
    pub(super) fn backing(&self) -> Backing {
        self.arenas[0].backing()
    }

    fn withdraw(&mut self, wanted: &mut u64) -> Vec<Slot> {
        let (mut slots, in_use) = (Vec::new(), self.free_but_in_use());
        for (index, arena) in self.arenas.iter_mut().enumerate().rev() {
            let nodes = arena.withdraw(wanted, |chunk| in_use.overlaps(chunk));
            slots.extend(nodes.into_iter().map(|node| Slot::new(index, node)));
        }
        slots
    }

    /// What must stay mapped besides graphs' footprints: the open capture's and its plan, what scopes have
    /// used, and transient outputs.
    pub(super) fn free_but_in_use(&self) -> RangeSet<u64> {
        let mut spans = self.recording().map(|open| open.footprint.clone()).unwrap_or_default();
        let scopes = self.scopes().filter(|_| !self.is_abandoned());
        spans.extend(scopes.into_iter().flat_map(|scopes| scopes.territories.footprint()));
        let planned = self.recording().and_then(|open| open.itinerary.as_ref());
        spans.extend(planned.into_iter().flat_map(|itinerary| itinerary.pages.iter().cloned()));
        if self.graphs.as_ref().is_some_and(|graphs| graphs.transient > 0) {
            spans.extend(self.blocks.transient().map(Block::span));
        }
        spans
    }

    /// The streams whose work may touch the lane's free spans.
    pub(super) fn last_users(&self) -> Streams {
        let graphs =
            self.graphs.iter().flat_map(|graphs| graphs.last_run.iter().chain(&graphs.readers));
        self.home.iter().chain(graphs).cloned().collect()
    }

    /// Whether nothing can be allocated here again.
    fn is_abandoned(&self) -> bool {
        match &self.graphs {
            Some(graphs) => graphs.closed,
            None => self.home.as_ref().is_some_and(BoundStream::is_abandoned),
        }
    }

    pub(super) fn is_finished(&self) -> bool {
        self.arenas.iter().all(|arena| arena.is_empty())
            && self.graphs.as_ref().is_none_or(|graphs| graphs.is_finished())
    }
}
