//! Allocation beyond the [fast path](super::fast_path): choosing a request's pool, and noting its birth.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::block::{Birth, BlockRef, Request, Slot};
use super::branches::BranchSet;
use super::core::Core;
use super::guards::{GUARD, Watch};
use super::lane::{Lane, LaneRef};
use super::observers::FailedRequest;
use super::routes::{self, Target};
use super::{directory, reclaim};
use crate::device::{CaptureStatus, Patience, Stream};
use crate::heap::MAX_LEN;
use crate::history::{Addresses, Context, Stack, unwind};
use crate::{Checks, Error, Result};

/// A new block and its address.
pub(super) type Taken = (BlockRef, u64);

impl Core {
    /// Allocates a block, or nothing for zero bytes.
    #[cold]
    pub(super) fn allocate(
        self: &Arc<Self>,
        request: Request,
        stream: &Stream,
    ) -> Result<Option<Taken>> {
        self.device.check_stream(stream)?;
        match request.bytes {
            0 => return Ok(None),
            1..=MAX_LEN => {}
            bytes => return Err(Error::AbsurdSize { bytes: bytes as usize }),
        }
        let mut stack = Addresses::new();
        let mut order = self.route(request, stream)?;
        let _context;
        if order.keeps_stack || self.history.takes_stacks() {
            unwind(&mut stack);
            (order.stack, _context) = (&stack, Context::gather(false));
        }
        if order.request.guarded {
            return self.allocate_guarded(order).map(Some);
        }
        match (self.take_or_grow(&mut order), order.place) {
            // Another thread has ended the scope since the request was routed.
            (Err(Error::NotCapturing), Place::Capture(Target { filtered: true, .. })) => {
                self.allocate(request, stream)
            }
            (taken, _) => taken.map(Some),
        }
    }

    pub(super) fn take_or_grow(self: &Arc<Self>, order: &mut Order<'_>) -> Result<Taken> {
        if let Some(lane) = order.known_lane(self) {
            if let Some(taken) = order.take(lane)? {
                return Ok(taken);
            }
            reclaim::finish_frees(lane, Patience::None)?;
            if let Some(taken) = order.take(lane)? {
                return Ok(taken);
            }
        }
        self.device.sweep();
        tracing::trace!(bytes = order.request.bytes, "no cached block fits");
        let (lane, result) = self.grow_and_take(order);
        if let Err(Error::OutOfMemory(report)) = &result {
            let (site, stack) = (order.request.site, Stack::take());
            FailedRequest { core: self, report, lane, site, stack: stack.addresses() }.announce();
        }
        result
    }

    /// Decides which pool a request is for, and whether it is guarded.
    fn route<'a>(&self, mut request: Request, stream: &'a Stream) -> Result<Order<'a>> {
        let capture = if self.routes.any() { stream.capture_id()? } else { None };
        // A warm-up runs for real, so to it a persistent block is just an ordinary one.
        let target = match self.routes.target(capture, stream.key()) {
            _ if capture.is_none() && routes::is_persistent() => None,
            None => self.routes.filtered(self.id, capture, stream),
            target => target,
        };
        let place = match target {
            None => Place::Stream,
            Some(target) if routes::is_persistent() => Place::Persistent(target),
            Some(target) if target.core == self.id => Place::Capture(target),
            Some(target) => {
                let pool = target.lane.lock().map(|lane| lane.name.to_string());
                return Err(Error::ForeignPool { pool: pool.unwrap_or_default() });
            }
        };
        if !matches!(place, Place::Capture(_)) && self.asleep.load(Ordering::Acquire) {
            return Err(Error::Asleep { pool: "default".to_owned() });
        }
        request.planned |= matches!(place, Place::Capture(target) if target.rehearsal);
        request.guarded = request.bytes < MAX_LEN - GUARD
            && match place {
                Place::Capture(target) => target.checks == Checks::Full,
                Place::Persistent(_) => self.wants_guards()?,
                // Our kernels must stay out of a capture that no pool is attached to.
                Place::Stream => self.wants_guards()? && stream.status()? == CaptureStatus::None,
            };
        let keeps_stack = target.map_or(request.guarded, |target| target.stacks);
        Ok(Order { request, stream, place, stack: &[], keeps_stack })
    }
}

/// A request that has been routed.
pub(super) struct Order<'a> {
    pub request: Request,
    pub stream: &'a Stream,
    pub place: Place,
    /// Empty unless a check or the history wants it.
    pub stack: &'a [usize],
    /// A check wants the block to have its own copy.
    keeps_stack: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Place {
    /// The stream's lane of the default pool.
    Stream,
    /// The capture's private pool.
    Capture(Target),
    /// The default pool's lane with no home. The graph may replay on any stream, so it cannot have
    /// bytes that are only free in one stream's order.
    Persistent(Target),
}

impl Order<'_> {
    pub(super) fn known_lane(&self, core: &Core) -> Option<LaneRef> {
        match self.place {
            Place::Capture(target) => Some(target.lane),
            Place::Persistent(_) => core.default_lane(None),
            Place::Stream => {
                let key = self.stream.key();
                let recent =
                    directory::recent_lane_for(core.id, key).filter(|lane| lane.lock().is_some());
                let lane = recent.or_else(|| core.default_lane(Some(self.stream)))?;
                directory::remember_lane_for(core.id, key, lane);
                Some(lane)
            }
        }
    }

    pub(super) fn take(&mut self, lane: LaneRef) -> Result<Option<Taken>> {
        lane.lock().map_or(Ok(None), |mut lane| self.take_from(&mut lane))
    }

    pub(super) fn take_from(&mut self, lane: &mut Lane) -> Result<Option<Taken>> {
        let slot = match self.place {
            Place::Capture(target) if target.filtered => {
                lane.take_in_scope(self.request, self.stream, target.graph)?
            }
            Place::Capture(target) => {
                lane.take_in_capture(self.request, self.stream, target.graph)?
            }
            Place::Stream | Place::Persistent(_) => lane.take(self.request).map(|(slot, _)| slot),
        };
        Ok(slot.map(|slot| self.finish(lane, slot)))
    }

    pub(super) fn finish(&mut self, lane: &mut Lane, slot: Slot) -> Taken {
        lane.record_allocation(slot, self.stack);
        let mut stack = Stack::of(if self.keeps_stack { self.stack } else { &[] });
        if let Place::Capture(target) | Place::Persistent(target) = self.place {
            lane.blocks[slot].birth = Some(Box::new(Birth {
                graph: target.graph,
                writer: None,
                stream: self.stream.bind(),
                stack: std::mem::take(&mut stack),
                context: Context::current(),
                claimed: target.filtered,
                branches: BranchSet::new(),
            }));
        }
        let block = &mut lane.blocks[slot];
        block.epoch = lane.core.routes.epoch();
        block.watch = self.request.guarded.then(|| Watch::new(stack));
        match self.place {
            Place::Capture(_) => lane.note_birth(slot, self.stream),
            Place::Stream if lane.is_home(self.stream) => {}
            Place::Stream | Place::Persistent(_) => lane.note_use(slot, self.stream),
        }
        (lane.block_ref(slot), lane.blocks[slot].address)
    }
}
