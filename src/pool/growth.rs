//! Finding memory for a request that no cached span fits.

use std::panic::Location;
use std::sync::Arc;

use super::allocate::{Order, Place, Taken};
use super::arena::{Growth, Pace};
use super::block::{LARGE, Request, Slot};
use super::core::Core;
use super::lane::{Lane, LaneRef};
use super::reclaim::{self, Goal};
use super::waitlist::Fences;
use crate::device::{DeviceErrorKind, DeviceResult, PAGE, Patience};
use crate::{Error, Result};

impl Core {
    /// Also says which lane was asked.
    pub(super) fn grow_and_take(
        self: &Arc<Self>,
        order: &mut Order<'_>,
    ) -> (LaneRef, Result<Taken>) {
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
            let mut users = self.unrecorded_users(false);
            users.extend(home);
            let idle = Fences::idle(&users, Patience::Endless);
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
