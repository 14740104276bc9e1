//! Finding memory for a request that no cached span fits.

use super::allocate::{Failure, Stop, take};
use super::out_of_memory::explain;
use super::{Core, Goal, GrowthGuard, finish_frees, trim_orphans};
use crate::device::{DeviceErrorKind, PAGE, Patience};
use crate::pool::lane::{Destination, LaneRef, RoutedRequest, Taken};
use crate::pool::memory::{Fences, LARGE, Pace, SMALL};

impl Core {
    /// Tries ever costlier ways to find memory.
    pub(super) fn grow_and_take(&self, routed: &RoutedRequest<'_>) -> Result<Taken, Stop> {
        let could_fit = routed.request.bytes <= self.shared.ceiling();
        if let Some(taken) = self.grow_without_waiting(routed, could_fit)? {
            return Ok(taken);
        }
        if could_fit {
            // This takes the growth locks of other allocators, so ours is not held.
            trim_orphans(self.device());
        }
        let growth = self.lock_growth();
        let lane = self.open_lane_for(&growth, routed)?;
        if could_fit && let Some(taken) = self.release_all_and_retry(&growth, lane, routed)? {
            return Ok(taken);
        }
        let report = Box::new(explain(self, &growth, lane, routed.request, routed.stack));
        Err(Stop::Failed(Failure::OutOfMemory { report, lane }))
    }

    /// Uses what has just been freed, or else grows, with what other lanes can spare released first.
    fn grow_without_waiting(
        &self,
        routed: &RoutedRequest<'_>,
        could_fit: bool,
    ) -> Result<Option<Taken>, Stop> {
        let growth = self.lock_growth();
        let lane = self.open_lane_for(&growth, routed)?;
        finish_frees(lane, Patience::Brief)?;
        let taken = take(lane, routed)?;
        if taken.is_some() || !could_fit {
            return Ok(taken);
        }
        let missing = lane.lock().map_or(0, |lane| lane.memory().growth_for(routed.request).bytes);
        self.reclaim(&growth, Goal::Spare(missing), Some(lane))?;
        self.grow_until_taken(&growth, lane, routed)
    }

    fn release_all_and_retry(
        &self,
        growth: &GrowthGuard<'_>,
        lane: LaneRef,
        routed: &RoutedRequest<'_>,
    ) -> Result<Option<Taken>, Stop> {
        if let Some(mut lane) = lane.lock() {
            lane.memory().counters().update(|stats| stats.retries += 1);
            lane.give_way();
        }
        self.reclaim(growth, Goal::All, Some(lane))?;
        match self.grow_until_taken(growth, lane, routed)? {
            Some(taken) => Ok(Some(taken)),
            None => self.borrow(growth, routed),
        }
    }

    fn open_lane_for(
        &self,
        growth: &GrowthGuard<'_>,
        routed: &RoutedRequest<'_>,
    ) -> Result<LaneRef, Stop> {
        let home = match routed.destination {
            Destination::Recording(target) => return Ok(target.lane),
            Destination::Persistent(_) => None,
            Destination::Stream => Some(routed.stream),
        };
        // A sleep that began after the request was routed would not know of a new lane.
        self.refuse_default_asleep()?;
        Ok(self.open_default_lane(growth, home))
    }

    /// `None` if the limit or the device has no room.
    fn grow_until_taken(
        &self,
        _: &GrowthGuard<'_>,
        lane: LaneRef,
        routed: &RoutedRequest<'_>,
    ) -> Result<Option<Taken>, Stop> {
        // Only a private pool's lane can close while the growth lock is held.
        let mut lane = lane.lock().ok_or(Stop::RouteClosed)?;
        let request = routed.request;
        // In a capture with branches, the free span that a growth extends may turn out to be another
        // branch's. So one growth is not always enough.
        loop {
            if let Some(taken) = lane.take(routed)? {
                return Ok(Some(taken));
            }
            let growth = lane.memory().growth_for(request);
            if !self.has_room_for(growth.bytes) {
                return Ok(None);
            }
            let pace = self.pace(request.arena());
            match lane.grow(request.arena(), growth, pace, Some(request.site), routed.stack) {
                Err(error) if error.kind() == DeviceErrorKind::OutOfMemory => return Ok(None),
                result => result?,
            }
        }
    }

    pub(crate) fn pace(&self, arena: usize) -> Pace {
        Pace::new(self.region_len(arena), self.shared.ceiling())
    }

    /// How many addresses to reserve at a time. A process has room for only a thousand or so ranges as
    /// large as a GPU, so they shrink as lanes multiply.
    pub(crate) fn region_len(&self, arena: usize) -> u64 {
        let share = if arena == LARGE { 1 } else { 64 };
        let crowding = 1 + self.lane_count() as u64 / 32;
        (self.device().capacity().min(1 << 40) / share / crowding).next_multiple_of(PAGE)
    }

    /// The last resort: a hole in a chunk that could not be released, in another stream's lane or in the
    /// arena for the other sizes.
    fn borrow(
        &self,
        _: &GrowthGuard<'_>,
        routed: &RoutedRequest<'_>,
    ) -> Result<Option<Taken>, Stop> {
        if matches!(routed.destination, Destination::Recording(_)) {
            return Ok(None);
        }
        for lender in self.lanes() {
            for arena in [SMALL, LARGE] {
                if let Some(taken) = self.borrow_from(lender, arena, routed)? {
                    return Ok(Some(taken));
                }
            }
        }
        Ok(None)
    }

    fn borrow_from(
        &self,
        lender: LaneRef,
        arena: usize,
        routed: &RoutedRequest<'_>,
    ) -> Result<Option<Taken>, Stop> {
        let len = routed.request.len();
        let Some(mut lane) = lender.lock().filter(|lane| !lane.is_private()) else {
            return Ok(None);
        };
        let Some(free) = lane.memory().find_free(arena, len) else { return Ok(None) };
        let span = free.span.start..free.span.start + len;
        let slot = lane.memory_mut().set_aside(free, span);
        let mut users = lane.last_users();
        drop(lane);

        users.extend(self.unrecorded_users(false));
        let is_idle = Fences::idle(&users, Patience::Endless);
        let Some(mut lane) = lender.lock() else { return Ok(None) };
        if is_idle != Ok(true) {
            lane.memory_mut().put_back(slot);
            return Ok(is_idle.map(|_| None)?);
        }
        lane.memory_mut().commit(slot, routed.request);
        Ok(Some(lane.allocated(slot, routed)))
    }
}
