//! The full check level: guard bytes and poison, and what is kept in order to report on them.
//!
//! A block's life begins and ends with a run of the kernel in `cuda/guards.h`. A capture's own blocks have
//! those runs captured with them, in [`captured`], and all others have them in [`eager`]. The kernel
//! reports a *tag*, which [`tags`] turns back into a block.

mod captured;
mod eager;
mod tags;

use std::num::NonZeroU32;
use std::panic::Location;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use slab::Slab;

pub(super) use captured::{OwnChecks, stale_uses};
pub(super) use eager::check_freed;
use tags::Tags;

use super::allocate::{Order, Place, Taken};
use super::block::{Block, BlockRef, Slot};
use super::core::Core;
use super::free::disown;
use super::lane::{Lane, LaneGuard};
use super::seen::Seen;
use crate::device::{
    CaptureStatus, DeviceErrorKind, DeviceResult, FaultLog, Fence, Patience, Stage, Stream,
};
use crate::history::Stack;
use crate::{Error, Result};

/// The least that a guarded block's span has to spare. All that it has to spare is guard.
pub(super) const GUARD: u64 = 256;

/// What an allocator needs for guards. It stays empty until the first one.
#[derive(Default)]
pub(super) struct Guards {
    /// `None` if the driver cannot run the kernel.
    log: OnceLock<Option<FaultLog>>,
    tags: Mutex<Tags>,
    /// Waiting for the log's stream has failed, so it may still be about to poison something.
    unsettled: AtomicBool,
}

/// What is kept about a guarded block.
pub(super) struct Watch {
    state: State,
    /// Where it was allocated, unless its birth has that.
    pub stack: Stack,
    /// For a block of the default pool, the point at which its poison has been written.
    pub poisoned: Option<Arc<Fence>>,
    /// Where each of its clones was made.
    pub origins: Slab<(&'static Location<'static>, Stack)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// Its guard has not been set, so there is nothing to check.
    Bare,
    Armed,
    /// It has had its last check, inside its own capture.
    Poisoned,
}

impl Watch {
    pub(super) fn new(stack: Stack) -> Box<Self> {
        Box::new(Self { state: State::Bare, stack, poisoned: None, origins: Slab::new() })
    }
}

/// Makes `stream` wait until a new block's poison has been written, or that could land on its first contents.
pub(super) fn wait_for_poison(stream: &Stream, poisoned: &Fence) -> DeviceResult<()> {
    match poisoned.passed(Patience::None)? || stream.status()? != CaptureStatus::None {
        true => Ok(()),
        false => stream.wait(poisoned),
    }
}

impl Block {
    pub(super) fn poisoned(&self) -> Option<&Arc<Fence>> {
        self.watch.as_ref()?.poisoned.as_ref()
    }

    /// For a block whose guard is about to be lost.
    pub(super) fn disarm(&mut self) {
        self.set(State::Bare);
    }

    fn is(&self, state: State) -> bool {
        self.watch.as_ref().is_some_and(|watch| watch.state == state)
    }

    fn set(&mut self, state: State) {
        self.watch.iter_mut().for_each(|watch| watch.state = state);
    }
}

/// A block, as much as a check needs of it once its lane has been unlocked.
struct Subject {
    seen: Seen,
    /// Of its guard.
    end: u64,
}

impl From<&Block> for Subject {
    fn from(block: &Block) -> Self {
        Self { seen: block.into(), end: block.span().end }
    }
}

impl Guards {
    fn log(&self) -> &FaultLog {
        self.log.get().and_then(Option::as_ref).expect("no block is guarded until there is a log")
    }

    /// Has `queue` put checks on a stream of our own, and waits for them.
    fn aside(&self, queue: impl FnOnce(&Stream) -> DeviceResult<()>) -> DeviceResult<()> {
        let stream = &self.log().stream;
        queue(stream)
            .and(stream.finish().inspect_err(|_| self.unsettled.store(true, Ordering::Release)))
    }

    /// Must precede any reuse or release of a block that may have had a check [`aside`](Self::aside).
    fn settle(&self) -> DeviceResult<()> {
        if self.unsettled.swap(false, Ordering::AcqRel) { self.aside(|_| Ok(())) } else { Ok(()) }
    }

    /// Queues a check that reports nothing.
    fn arm(&self, stream: &Stream, block: Subject, stage: Stage) -> DeviceResult<()> {
        let Seen { address, bytes, .. } = block.seen;
        self.log().check(stream, stage, address..address + bytes, block.end, 0)
    }

    /// Queues a check of a block of `graph`, and returns the tag that it will report, to be expired.
    fn check(
        &self,
        stream: &Stream,
        block: Subject,
        stage: Stage,
        graph: Option<&Arc<str>>,
    ) -> DeviceResult<u32> {
        let Seen { address, bytes, .. } = block.seen;
        let tag = self.tags.lock().add(block.seen, graph.cloned());
        let queued = self.log().check(stream, stage, address..address + bytes, block.end, tag);
        queued.map(|()| tag).inspect_err(|_| self.expire([tag]))
    }

    /// Notes that no more checks with these tags will be queued.
    pub(super) fn expire(&self, tags: impl IntoIterator<Item = u32>) {
        if let Some(Some(log)) = self.log.get() {
            self.tags.lock().expire(tags, log);
        }
    }

    /// Reports what the checks that have run so far have found. Hold no lock.
    #[inline]
    pub(super) fn poll(&self) -> Result<()> {
        let Some(Some(log)) = self.log.get() else { return Ok(()) };
        let found = self.tags.lock().take(log);
        tags::report(found).map_or(Ok(()), |report| Err(Error::Corruption(report.into())))
    }
}

impl Drop for Guards {
    fn drop(&mut self) {
        // The last checks run as the allocator ends, when there is no call left to fail.
        _ = self.poll().inspect_err(|error| tracing::error!(%error));
    }
}

impl Core {
    /// Whether new blocks are to be guarded. If so, all that that needs is ready.
    pub(super) fn wants_guards(&self) -> DeviceResult<bool> {
        if !self.checks.is_full() {
            return Ok(false);
        }
        if let Some(log) = self.guards.log.get() {
            return Ok(log.is_some());
        }
        let log = match FaultLog::new(&self.device) {
            Err(error) if error.kind() == DeviceErrorKind::Unsupported => {
                tracing::warn!(%error, "guard bytes and poison need CUDA 12.4, and are left out");
                None
            }
            log => Some(log?),
        };
        Ok(self.guards.log.get_or_init(|| log).is_some())
    }

    pub(super) fn allocate_guarded(self: &Arc<Self>, mut order: Order<'_>) -> Result<Taken> {
        self.guards.settle()?;
        if let Place::Stream = order.place {
            self.guards.poll()?;
            let lane = order.known_lane(self);
            lane.map(|lane| eager::check_freed_on(self, lane, order.stream)).transpose()?;
        }
        let (block, address) = self.take_or_grow(&mut order)?;
        let armed = self.arm_new(block, &order);
        if armed.is_err()
            && let Some(mut lane) = block.lane.lock()
        {
            lane.blocks[block.slot].set(State::Bare);
            lane.addresses.remove(address);
            disown(lane, block.slot);
        }
        armed.map(|()| (block, address))
    }

    /// A sleep may have begun since the request was routed, and would unmap the block under its kernel.
    fn arm_new(&self, block: BlockRef, order: &Order<'_>) -> Result<()> {
        let _no_new_sleep = self.routes.awake.read();
        block.lane.lock().map_or(Ok(()), |lane| lane.refuse_asleep())?;
        let stage = if order.request.filled { Stage::BornFull } else { Stage::Born };
        Ok(match order.place {
            Place::Capture(_) => block
                .lane
                .lock()
                .map_or(Ok(()), |mut lane| lane.arm_own(block.slot, order.stream, stage)),
            Place::Stream => eager::arm(block, order.stream),
            // The capture would poison it anew at every replay.
            Place::Persistent(_) => self.guards.aside(|stream| eager::arm(block, stream)),
        }?)
    }
}

impl Lane {
    /// Keeps a freed, guarded block from its heap for a while, and says whether it has.
    pub(super) fn detain(&mut self, slot: Slot) -> bool {
        if self.graphs.is_some() {
            return self.quarantine(slot);
        }
        (self.blocks[slot].is(State::Armed) && !self.is_away())
            .then(|| self.unchecked.push(slot))
            .is_some()
    }

    #[cold]
    pub(super) fn forget_origin(&mut self, slot: Slot, origin: OriginId) {
        self.blocks[slot]
            .watch
            .as_mut()
            .map(|watch| watch.origins.try_remove(origin.0.get() as usize - 1));
    }
}

/// An entry in [`Watch::origins`].
#[derive(Clone, Copy)]
pub(super) struct OriginId(NonZeroU32);

/// If the block at `slot` is guarded, notes that the caller has made a new handle to it.
#[inline]
#[track_caller]
pub(super) fn note_origin(lane: LaneGuard, slot: Slot) -> Option<OriginId> {
    lane.blocks[slot].watch.as_ref()?;
    std::hint::cold_path();
    let this = lane.this;
    drop(lane);
    let origin = (Location::caller(), Stack::take());
    let index = this.lock()?.blocks[slot].watch.as_mut()?.origins.insert(origin);
    NonZeroU32::new(index as u32 + 1).map(OriginId)
}
