//! Which allocations go to which private pool.
//!
//! Each open recording has one [`Route`]. A device has one list of them, whichever allocators they
//! belong to, because one graph can use the blocks of several.

mod pins;
mod reach;
mod route;

use std::cell::Cell;
use std::sync::Arc;

pub(crate) use pins::{Pin, Reason};
pub(crate) use route::{Match, Route, Target};
use smallvec::SmallVec;

use super::{BlockRef, LaneRef};
use crate::device::{CaptureId, CaptureStatus, DeviceResult, Stream, StreamKey};
use crate::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use crate::sync::{ReadGuard, RwLock, per_thread, rank};

#[derive(Default)]
pub(crate) struct Routes {
    /// Oldest first.
    open: RwLock<rank::Routes, Vec<Arc<Route>>>,
    /// These count the routes in `open`, so that most calls need not lock it.
    count: AtomicUsize,
    captures: AtomicUsize,
    warm_ups: AtomicUsize,
    scopes: AtomicUsize,
    witnesses: AtomicUsize,
    /// The [bits](bit) of the threads that have opened those routes.
    threads: AtomicU64,
    /// The bits of the streams that warm up. A scope may take any allocation, so it sets all of them.
    streams: AtomicU64,
    /// How many routes have ever been opened.
    epoch: AtomicU64,
    orphaned_pins: AtomicU64,
    lost_contents: AtomicU64,
}

/// Threads and streams are numbered in order, so few that are in use together have the same bit.
#[inline]
fn bit(key: StreamKey) -> u64 {
    1 << (key.number() % 64)
}

per_thread! {
    /// This thread's bit, or 0 if it has never opened a route.
    static OPENER: Cell<u64> = const { Cell::new(0) };
}

impl Routes {
    /// Whether any recording is open on the device.
    #[inline]
    pub(crate) fn any(&self) -> bool {
        self.count.load(Ordering::Acquire) > 0
    }

    /// Whether this thread's work on `stream` is sure to be no part of any recording, provided that the stream
    /// is not capturing.
    #[inline]
    pub(super) fn is_bystander(&self, stream: StreamKey) -> bool {
        self.streams.load(Ordering::Acquire) & bit(stream) == 0
            && !self.may_have_one_from_this_thread()
    }

    #[inline]
    fn may_have_one_from_this_thread(&self) -> bool {
        self.threads.load(Ordering::Acquire) & OPENER.get() != 0
    }

    /// How many routes have ever been opened.
    #[inline]
    pub(super) fn opened(&self) -> u64 {
        self.epoch.load(Ordering::Acquire)
    }

    /// Whether a capture or a warm-up is open on the device.
    #[inline]
    pub(crate) fn any_but_scopes(&self) -> bool {
        self.captures.load(Ordering::Acquire) > 0 || self.warm_ups.load(Ordering::Acquire) > 0
    }

    /// Whether a block that is freed now may have to wait for an audit.
    #[inline]
    pub(super) fn any_audit(&self) -> bool {
        self.captures.load(Ordering::Acquire) > 0 || self.witnesses.load(Ordering::Acquire) > 0
    }

    /// Whether a framework's capture into `lane` is open, and has a witness.
    pub(super) fn has_witness_of(&self, lane: LaneRef) -> bool {
        let is_witness = |route: &Route| matches!(route.matcher(), Match::Witness(_));
        self.witnesses.load(Ordering::Acquire) > 0
            && self.all().iter().any(|route| is_witness(route) && route.target().lane == lane)
    }

    /// Whether a capture is open whose graph its owner will launch.
    pub(crate) fn any_attached(&self) -> bool {
        self.all()
            .iter()
            .any(|route| route.capture().is_some() && !route.target().is_replayed_by_us)
    }

    /// A route cannot close while this is held, so a pin that is added meanwhile is not lost.
    pub(crate) fn all(&self) -> ReadGuard<'_, rank::Routes, Vec<Arc<Route>>> {
        self.open.read()
    }

    /// Calls `action` on the route of recording number `graph` into `lane`, if that is open.
    pub(crate) fn with<T>(
        &self,
        lane: LaneRef,
        graph: u64,
        action: impl FnOnce(&Route) -> T,
    ) -> Option<T> {
        self.all().iter().find(|route| route.leads_to(lane, graph)).map(|route| action(route))
    }

    /// The open captures that a stream with this `status` may be capturing a conditional body for.
    ///
    /// A body has a capture of its own, and the driver does not say whose it is. So any capture that has
    /// no pool is taken for a body of those that this thread has open.
    pub(crate) fn enclosing(
        &self,
        status: &DeviceResult<CaptureStatus>,
    ) -> SmallVec<[Arc<Route>; 1]> {
        let Ok(CaptureStatus::Active(capture)) = *status else { return SmallVec::new() };
        let open = self.all();
        if open.iter().any(|route| route.capture() == Some(capture)) {
            return SmallVec::new();
        }
        open.iter().filter(|route| route.is_capture_by_this_thread()).cloned().collect()
    }

    /// Calls `change` on the pin that the capture into `target` has on `block`, if it is still open.
    pub(crate) fn update_pin(
        &self,
        target: Target,
        block: BlockRef,
        change: impl FnOnce(&mut Pin),
    ) {
        self.with(target.lane, target.graph, |route| route.update_pin(block, change));
    }

    /// Takes from each open recording the pins that it can do without. The caller must unpin their blocks.
    pub(crate) fn take_spare_pins(&self) -> Vec<BlockRef> {
        self.all().iter().flat_map(|route| route.take_spare_pins()).collect()
    }

    /// Opens a route. If its capture has one already, this says where that leads instead.
    pub(crate) fn open(&self, matcher: Match, target: Target) -> Result<(), Target> {
        let mut open = self.open.write();
        if let Match::Capture { id, .. } = matcher
            && let Some(other) = open.iter().find(|other| other.capture() == Some(id))
        {
            return Err(other.target());
        }
        OPENER.set(bit(StreamKey::of_this_thread()));
        let number = self.epoch.fetch_add(1, Ordering::AcqRel) + 1;
        self.counter_for(&matcher).fetch_add(1, Ordering::AcqRel);
        open.push(Arc::new(Route::new(matcher, target, number)));
        self.summarise(&open);
        Ok(())
    }

    /// Removes the route of recording number `graph` into `lane`. The caller must take its pins, and
    /// drop it with no lock held, because a predicate's destructor is the user's code.
    pub(crate) fn close(&self, lane: LaneRef, graph: u64) -> Option<Arc<Route>> {
        let mut open = self.open.write();
        let index = open.iter().position(|route| route.leads_to(lane, graph))?;
        let route = open.remove(index);
        self.counter_for(route.matcher()).fetch_sub(1, Ordering::AcqRel);
        self.summarise(&open);
        Some(route)
    }

    fn summarise(&self, open: &[Arc<Route>]) {
        let streams_of = |route: &Route| match *route.matcher() {
            Match::Capture { .. } => 0,
            Match::Stream(stream) => bit(stream),
            Match::Predicate(_) | Match::Witness(_) => u64::MAX,
        };
        self.streams
            .store(open.iter().fold(0, |bits, route| bits | streams_of(route)), Ordering::Release);
        self.threads.store(
            open.iter().fold(0, |bits, route| bits | bit(route.thread())),
            Ordering::Release,
        );
        self.count.store(open.len(), Ordering::Release);
    }

    fn counter_for(&self, matcher: &Match) -> &AtomicUsize {
        match matcher {
            Match::Capture { .. } => &self.captures,
            Match::Stream(_) => &self.warm_ups,
            Match::Predicate(_) => &self.scopes,
            Match::Witness(_) => &self.witnesses,
        }
    }

    /// Where an allocation on `stream` goes, if not to the default pool. `capture` is the one that the
    /// stream is in. No lock may be held, because this can call a scope's predicate.
    pub(crate) fn target(
        &self,
        allocator: u64,
        capture: Option<CaptureId>,
        stream: &Stream,
    ) -> Option<Target> {
        let exact = match capture {
            Some(capture) => self.target_of_capture(capture),
            None => self.target_of_warm_up(stream.key()),
        };
        exact.or_else(|| self.target_of_scope(allocator, capture, stream))
    }

    pub(crate) fn target_of_capture(&self, capture: CaptureId) -> Option<Target> {
        if self.captures.load(Ordering::Acquire) == 0 {
            return None;
        }
        self.all().iter().find(|route| route.capture() == Some(capture)).map(|route| route.target())
    }

    /// The newest warm-up on `stream` wins. If there is none, this thread's other warm-ups have forked.
    fn target_of_warm_up(&self, stream: StreamKey) -> Option<Target> {
        if self.warm_ups.load(Ordering::Acquire) == 0 {
            return None;
        }
        let open = self.all();
        let found = open.iter().rfind(|route| route.warms_up(stream));
        if found.is_none() {
            open.iter().for_each(|route| route.note_allocation_elsewhere());
        }
        found.map(|route| route.target())
    }

    /// The newest of the allocator's scopes to accept `stream` wins.
    fn target_of_scope(
        &self,
        allocator: u64,
        capture: Option<CaptureId>,
        stream: &Stream,
    ) -> Option<Target> {
        if self.scopes.load(Ordering::Acquire) == 0 {
            return None;
        }
        let is_candidate = |route: &&Arc<Route>| {
            matches!(route.matcher(), Match::Predicate(_)) && route.target().allocator == allocator
        };
        let scopes: SmallVec<[_; 2]> = self.all().iter().filter(is_candidate).cloned().collect();
        scopes.iter().rfind(|scope| scope.accepts(stream, capture)).map(|scope| scope.target())
    }

    /// The [epoch](crate::pool::memory::Block::epoch) of a block that this thread is allocating now.
    pub(super) fn epoch(&self) -> u64 {
        // A thread that is capturing may give its capture any block that it allocates.
        if self.is_this_thread_capturing() { 0 } else { self.opened() }
    }

    /// Whether this thread has begun a capture that is still open.
    #[inline]
    pub(crate) fn is_this_thread_capturing(&self) -> bool {
        self.captures.load(Ordering::Acquire) > 0
            && self.may_have_one_from_this_thread()
            && self.all().iter().any(|route| route.is_capture_by_this_thread())
    }

    /// A number that changes whenever a block of the device is found to have no contents. It starts at 0.
    #[inline]
    pub(crate) fn lost_contents(&self) -> u64 {
        self.lost_contents.load(Ordering::Acquire)
    }

    pub(crate) fn note_lost_contents(&self) {
        self.lost_contents.fetch_add(1, Ordering::Release);
    }

    /// A number that changes whenever a block that a graph has pinned loses its last owner.
    #[inline]
    pub(crate) fn orphaned_pins(&self) -> u64 {
        self.orphaned_pins.load(Ordering::Acquire)
    }

    pub(super) fn note_orphaned_pin(&self) {
        self.orphaned_pins.fetch_add(1, Ordering::Release);
    }
}
