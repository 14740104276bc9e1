//! Which pool each capture on a device goes into, and which outside blocks its graph has pinned.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use ahash::AHashMap;
use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use super::Checks;
use super::block::{Block, BlockRef};
use super::core::Core;
use super::filters::Filter;
use super::lane::LaneRef;
use crate::device::{CaptureId, Device, Stream, StreamKey};

/// The open captures and warm-ups of one device, whichever allocators they belong to.
pub(super) struct Routes {
    device: Device,
    /// The length of `open`, plus `filtering` and `asleep`, so that with none, the fast path need check nothing else.
    count: AtomicUsize,
    warm_ups: AtomicUsize,
    /// The length of `filters`.
    filtering: AtomicUsize,
    /// Oldest first. It is replaced whole, so that predicates can run with no lock held.
    filters: RwLock<Arc<[Arc<Filter>]>>,
    /// How many lanes are asleep.
    asleep: AtomicUsize,
    /// Read throughout each replay and copy, so that a sleep can wait for those that have not seen it.
    pub awake: RwLock<()>,
    cores: Mutex<Vec<Weak<Core>>>,
    open: RwLock<Vec<Route>>,
    /// How many routes have been opened.
    epoch: AtomicU64,
    orphaned_pins: AtomicU64,
}

pub(super) struct Route {
    /// `None` for a warm-up, which takes what is allocated on `origin` alone.
    pub capture: Option<CaptureId>,
    pub target: Target,
    pub origin: StreamKey,
    /// The routes' epoch once this had opened.
    number: u64,
    /// The thread that opened it.
    pub thread: StreamKey,
    /// That thread has allocated on some other stream since.
    forked: AtomicBool,
    pins: Mutex<AHashMap<BlockRef, Reason>>,
}

/// Why a graph pins a block, weakest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Reason {
    /// It was freed during the capture. A complete audit that does not find it lets it go.
    Freed,
    /// A word inside some struct points into it.
    Possible,
    Used,
}

impl Route {
    pub(super) fn new(capture: Option<CaptureId>, target: Target, origin: StreamKey) -> Self {
        Self {
            capture,
            target,
            origin,
            number: 0,
            thread: StreamKey::of_this_thread(),
            forked: AtomicBool::new(false),
            pins: Mutex::default(),
        }
    }

    /// Pins `block`, which is `this`.
    pub(super) fn pin(&self, this: BlockRef, block: &mut Block, reason: Reason) {
        let mut pins = self.pins.lock();
        let known = pins.entry(this).or_insert_with(|| {
            block.pins += 1;
            reason
        });
        *known = reason.max(*known);
    }

    pub(super) fn has_forked(&self) -> bool {
        self.forked.load(Ordering::Relaxed)
    }

    pub(super) fn has_pinned(&self, block: BlockRef) -> bool {
        self.pins.lock().contains_key(&block)
    }

    /// Whether `block` was allocated before this opened, or by a thread that was capturing.
    pub(super) fn may_use(&self, block: &Block) -> bool {
        block.epoch < self.number
    }

    pub(super) fn is(&self, lane: LaneRef, graph: u64) -> bool {
        (self.target.lane, self.target.graph) == (lane, graph)
    }
}

/// Where a capture's allocations go.
#[derive(Clone, Copy)]
pub(super) struct Target {
    pub core: u64,
    pub lane: LaneRef,
    pub graph: u64,
    pub stacks: bool,
    pub checks: Checks,
    /// It is a rehearsal, whose outputs may last until a plan has to share their pages.
    pub rehearsal: bool,
    /// It is a [`Scope`](super::raw::Scope).
    pub filtered: bool,
}

impl Routes {
    pub(super) fn of(device: &Device) -> Arc<Self> {
        static ALL: Mutex<Vec<Weak<Routes>>> = Mutex::new(Vec::new());
        let mut all = ALL.lock();
        all.retain(|routes| routes.strong_count() > 0);
        let known = all.iter().filter_map(Weak::upgrade).find(|routes| routes.device == *device);
        known.unwrap_or_else(|| {
            let (count, warm_ups, filtering, filters, asleep) = Default::default();
            let (awake, cores, open, epoch, orphaned_pins) = Default::default();
            let routes = Arc::new(Self {
                device: device.clone(),
                count,
                warm_ups,
                filtering,
                filters,
                asleep,
                awake,
                cores,
                open,
                epoch,
                orphaned_pins,
            });
            all.push(Arc::downgrade(&routes));
            routes
        })
    }

    #[inline]
    pub(super) fn any(&self) -> bool {
        self.count.load(Ordering::Acquire) > 0
    }

    /// Whether a capture or a warm-up is open. Scopes are not counted.
    pub(super) fn any_recording(&self) -> bool {
        self.any() && !self.all().is_empty()
    }

    /// The epoch of a block that this thread is allocating now.
    pub(super) fn epoch(&self) -> u64 {
        let is_mine =
            |route: &Route| route.capture.is_some() && route.thread == StreamKey::of_this_thread();
        if self.any() && self.all().iter().any(is_mine) {
            0
        } else {
            self.epoch.load(Ordering::Acquire)
        }
    }

    pub(super) fn all(&self) -> RwLockReadGuard<'_, Vec<Route>> {
        self.open.read()
    }

    /// Where allocations on `stream` go, given the capture that it is in. The newest warm-up wins.
    pub(super) fn target(&self, capture: Option<CaptureId>, stream: StreamKey) -> Option<Target> {
        if capture.is_none() && self.warm_ups.load(Ordering::Acquire) == 0 {
            return None;
        }
        let takes = |route: &&Route| {
            route.capture == capture && (capture.is_some() || route.origin == stream)
        };
        let open = self.all();
        let target = open.iter().rfind(takes).map(|route| route.target);
        if capture.is_none() && target.is_none() && !is_persistent() {
            let mine = open.iter().filter(|route| {
                route.capture.is_none() && route.thread == StreamKey::of_this_thread()
            });
            mine.for_each(|route| route.forked.store(true, Ordering::Relaxed));
        }
        target
    }

    /// The newest scope of allocator number `core` that takes an allocation on `stream`. Hold no lock.
    pub(super) fn filtered(
        &self,
        core: u64,
        capture: Option<CaptureId>,
        stream: &Stream,
    ) -> Option<Target> {
        if self.filtering.load(Ordering::Acquire) == 0 {
            return None;
        }
        let filters = self.filters.read().clone();
        let takes =
            |filter: &&Arc<Filter>| filter.target.core == core && filter.takes(stream, capture);
        filters.iter().rfind(takes).map(|filter| filter.target)
    }

    pub(super) fn open_filter(&self, filter: Filter) {
        self.replace_filters(|old| old.iter().cloned().chain([Arc::new(filter)]).collect());
    }

    /// Removes the filter into `lane`, which is to be dropped with no lock held.
    pub(super) fn close_filter(&self, lane: LaneRef) -> impl Sized + use<> {
        self.replace_filters(|old| {
            old.iter().filter(|old| old.target.lane != lane).cloned().collect()
        })
    }

    fn replace_filters(
        &self,
        new: impl FnOnce(&[Arc<Filter>]) -> Arc<[Arc<Filter>]>,
    ) -> Arc<[Arc<Filter>]> {
        let (open, mut filters) = (self.open.write(), self.filters.write());
        let new = new(&filters);
        self.filtering.store(new.len(), Ordering::Release);
        self.recount(&open);
        std::mem::replace(&mut *filters, new)
    }

    /// Changes whenever a block that a graph has pinned loses its last owner.
    #[inline]
    pub(super) fn orphaned_pins(&self) -> u64 {
        self.orphaned_pins.load(Ordering::Acquire)
    }

    pub(super) fn note_orphaned_pin(&self) {
        self.orphaned_pins.fetch_add(1, Ordering::Release);
    }

    #[inline]
    pub(super) fn any_asleep(&self) -> bool {
        self.asleep.load(Ordering::Acquire) > 0
    }

    pub(super) fn add_asleep(&self, change: isize) {
        let open = self.open.write();
        self.asleep.fetch_add(change as usize, Ordering::AcqRel);
        self.recount(&open);
    }

    pub(super) fn add_core(&self, core: &Arc<Core>) {
        let mut cores = self.cores.lock();
        cores.retain(|core| core.strong_count() > 0);
        cores.push(Arc::downgrade(core));
    }

    /// Those of every allocator on the device.
    pub(super) fn lanes(&self) -> Vec<LaneRef> {
        let cores: Vec<_> = self.cores.lock().iter().filter_map(Weak::upgrade).collect();
        cores.iter().flat_map(|core| core.lanes()).collect()
    }

    fn recount(&self, open: &[Route]) {
        let others = self.filtering.load(Ordering::Acquire) + self.asleep.load(Ordering::Acquire);
        self.count.store(open.len() + others, Ordering::Release);
        self.warm_ups
            .store(open.iter().filter(|route| route.capture.is_none()).count(), Ordering::Release);
    }

    /// Adds `route`, or says where its capture goes already.
    pub(super) fn open(&self, route: Route) -> Result<(), Target> {
        let mut open = self.open.write();
        if let Some(other) =
            open.iter().find(|other| other.capture.is_some() && other.capture == route.capture)
        {
            return Err(other.target);
        }
        open.push(Route { number: self.epoch.fetch_add(1, Ordering::AcqRel) + 1, ..route });
        self.recount(&open);
        Ok(())
    }

    /// Removes the route of `graph` into `lane`, and hands over its pins.
    pub(super) fn close(&self, lane: LaneRef, graph: u64) -> Vec<(BlockRef, Reason)> {
        let mut open = self.open.write();
        let closed = open.extract_if(.., |route| route.is(lane, graph));
        let pins = closed.flat_map(|route| route.pins.into_inner()).collect();
        self.recount(&open);
        pins
    }
}

thread_local! {
    static PERSISTENT: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread's allocations keep out of private pools.
pub(super) fn is_persistent() -> bool {
    PERSISTENT.get()
}

pub(super) fn with_persistent<T>(body: impl FnOnce() -> T) -> T {
    struct Restore(bool);

    impl Drop for Restore {
        fn drop(&mut self) {
            PERSISTENT.set(self.0);
        }
    }

    let _restore = Restore(PERSISTENT.replace(true));
    body()
}
