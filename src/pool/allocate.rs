//! Allocation: the fast path, and then everything that it leaves out.

use std::num::NonZeroU64;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::arena::{Growth, Pace};
use super::block::{Birth, BlockRef, LARGE, Request, Slot};
use super::branches::BranchSet;
use super::core::Core;
use super::directory;
use super::guards::{GUARD, Watch};
use super::lane::{Lane, LaneRef};
use super::observers::FailedRequest;
use super::reclaim::{self, Goal};
use super::routes::{self, Target};
use super::waitlist::Fences;
use crate::device::{CaptureStatus, DeviceErrorKind, DeviceResult, PAGE, Patience, Stream};
use crate::heap::MAX_LEN;
use crate::history::{Addresses, Context, Stack, unwind};
use crate::{Checks, Error, Result};

/// A new block and its address.
pub(super) type Taken = (BlockRef, u64);

impl Core {
    /// The fast path, for a request with nothing special about it.
    #[inline(always)]
    #[track_caller]
    pub(super) fn take_cached<const RAW: bool>(
        &self,
        bytes: usize,
        stream: &Stream,
    ) -> Option<Taken> {
        if !(1..=MAX_LEN).contains(&(bytes as u64))
            || self.routes.any()
            || self.checks.is_full()
            || *stream.device() != self.device
        {
            return None;
        }
        let lane = directory::recent_lane_for(self.id, stream.key())?;
        let (address, slot) = lane.take::<RAW>(bytes)?;
        Some((BlockRef { lane, slot }, address.get()))
    }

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
            None => self.routes.filtered(self.id, capture, stream)?,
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

    /// Also says which lane was asked.
    fn grow_and_take(self: &Arc<Self>, order: &mut Order<'_>) -> (LaneRef, Result<Taken>) {
        let _slow = self.slow.lock();
        let lane = match order.place {
            Place::Capture(target) => target.lane,
            Place::Persistent(_) => self.open_default_lane(None),
            Place::Stream => self.open_default_lane(Some(order.stream)),
        };
        (lane, self.find_memory(lane, order))
    }

    /// Tries ever costlier ways to find memory. Needs `slow`.
    fn find_memory(&self, lane: LaneRef, order: &mut Order<'_>) -> Result<Taken> {
        reclaim::finish_frees(lane, Patience::Brief)?;
        if let Some(taken) = order.take(lane)? {
            return Ok(taken);
        }
        let Request { bytes, .. } = order.request;
        if bytes <= self.ceiling() {
            let missing = lane.lock().map_or(0, |lane| lane.missing(order.request));
            self.reclaim(Goal::Spare(missing), Some(lane))?;
            if let Some(taken) = self.grow_until_taken(lane, order)? {
                return Ok(taken);
            }
            lane.lock().inspect(|lane| lane.account.update(|stats| stats.retries += 1));
            lane.lock().iter_mut().for_each(|lane| lane.give_way());
            reclaim::trim_orphans(&self.device);
            self.reclaim(Goal::All, Some(lane))?;
            if let Some(taken) = self.grow_until_taken(lane, order)? {
                return Ok(taken);
            }
            if let Some(taken) = self.borrow(order)? {
                return Ok(taken);
            }
        }
        Err(Error::OutOfMemory(Box::new(self.out_of_memory(lane, order.request, order.stack))))
    }

    /// `None` if the limit or the device has no room.
    fn grow_until_taken(&self, lane: LaneRef, order: &mut Order<'_>) -> Result<Option<Taken>> {
        // In a capture with branches, the free span that a growth extends may turn out to be another
        // branch's. So it can take more than one.
        loop {
            let mut lane = lane.lock().ok_or(Error::NotCapturing)?;
            if let Some(taken) = order.take_from(&mut lane)? {
                return Ok(Some(taken));
            }
            let arena = order.request.arena();
            let growth = lane.arenas[arena].growth_for(order.request.len());
            if !self.has_room_for(growth.bytes) {
                return Ok(None);
            }
            match lane.grow(arena, growth, Some(order.request.site), order.stack) {
                Err(error) if error.kind() == DeviceErrorKind::OutOfMemory => return Ok(None),
                result => result?,
            }
            if let Some(taken) = order.take_from(&mut lane)? {
                return Ok(Some(taken));
            }
        }
    }

    /// How many addresses to reserve at a time. A process has room for only a thousand or so ranges
    /// as large as a GPU, so they shrink as lanes multiply.
    pub(super) fn region_len(&self, arena: usize) -> u64 {
        let share = if arena == LARGE { 1 } else { 64 };
        (self.device.capacity().min(1 << 40) / share / (1 + self.lane_count() as u64 / 32))
            .next_multiple_of(PAGE)
    }

    /// The last resort: a hole in a chunk that could not be released, in another stream's lane or in
    /// the arena for the other sizes.
    fn borrow(&self, order: &mut Order<'_>) -> Result<Option<Taken>> {
        if matches!(order.place, Place::Capture(_)) {
            return Ok(None);
        }
        for (lender, arena) in self.lanes().into_iter().flat_map(|lane| [(lane, 0), (lane, 1)]) {
            let Some(mut lane) = lender.lock().filter(|lane| lane.graphs.is_none()) else {
                continue;
            };
            let Some(node) = lane.arenas[arena].heap.allocate(order.request.len()) else {
                continue;
            };
            let (slot, home) = (Slot::new(arena, node), lane.home.clone());
            drop(lane);
            let idle = Fences::idle(home.as_slice(), Patience::Endless);
            let Some(mut lane) = lender.lock() else { continue };
            if idle == Ok(true) {
                lane.commit(slot, order.request);
                return Ok(Some(order.finish(&mut lane, slot)));
            }
            lane.vacate(slot);
            idle?;
        }
        Ok(None)
    }
}

impl LaneRef {
    /// The fast path's locked part. Its result fits two registers: one that went through memory would stall
    /// the caller as it read it back.
    #[inline(never)]
    #[track_caller]
    fn take<const RAW: bool>(self, bytes: usize) -> Option<(NonZeroU64, Slot)> {
        let (request, mut lane) = (Request { raw: RAW, ..Request::new(bytes) }, self.lock()?);
        let (slot, address) = match lane.tape.watches() {
            false => lane.take(request),
            true => lane.take_on_tape(request.bytes, request.site, RAW),
        }?;
        Some((NonZeroU64::new(address)?, slot))
    }
}

/// A request that has been routed.
pub(super) struct Order<'a> {
    pub request: Request,
    pub stream: &'a Stream,
    pub place: Place,
    /// Empty unless a check or the history wants it.
    stack: &'a [usize],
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

    fn take(&mut self, lane: LaneRef) -> Result<Option<Taken>> {
        lane.lock().map_or(Ok(None), |mut lane| self.take_from(&mut lane))
    }

    fn take_from(&mut self, lane: &mut Lane) -> Result<Option<Taken>> {
        let slot = match self.place {
            Place::Capture(target) => {
                lane.take_in_capture(self.request, self.stream, target.graph)?
            }
            Place::Stream | Place::Persistent(_) => lane.take(self.request).map(|(slot, _)| slot),
        };
        Ok(slot.map(|slot| self.finish(lane, slot)))
    }

    fn finish(&mut self, lane: &mut Lane, slot: Slot) -> Taken {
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

impl Lane {
    /// Gives up what the open recording would like to keep, but can do without.
    fn give_way(&mut self) {
        self.end_quarantine();
        let itinerary = self.recording_mut().and_then(|open| open.itinerary.as_mut());
        itinerary.into_iter().for_each(|itinerary| itinerary.pages.clear());
    }

    /// How much more memory `request` needs, when no free span fits it.
    fn missing(&self, request: Request) -> u64 {
        self.arenas[request.arena()].growth_for(request.len()).bytes
    }

    /// `site` and `stack` are of the request that it is for. Needs `slow`.
    pub(super) fn grow(
        &mut self,
        arena: usize,
        growth: Growth,
        site: Option<&'static Location<'static>>,
        stack: &[usize],
    ) -> DeviceResult<()> {
        let pace = Pace::new(self.core.region_len(arena), self.core.ceiling());
        let (arena, mut added) = (&mut self.arenas[arena], 0..0);
        let result = arena.grow(&self.core.device, self.this, growth, pace, &mut added);
        if !added.is_empty() {
            let ([action, _], bytes) = (arena.backing().actions(), added.end - added.start);
            let origin = self.tape.origin(site, stack);
            self.tape.record(action, added.start, bytes, origin);
            self.account.add_reserved(bytes as i64);
        }
        self.tenure.grew();
        result
    }
}
