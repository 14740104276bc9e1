//! Who is using a block, and what must happen before its bytes are reused.

use super::lane::{BlockRef, Lane, LaneGuard, Slot};
use super::reclaim;
use super::routes::Route;
use super::waitlist::add_once;
use crate::device::{CaptureStatus, DeviceResult, Stream};

/// Takes one owner from the block at `slot`, and frees it if that was the last.
#[inline]
pub(super) fn disown(mut lane: LaneGuard, slot: Slot) {
    let lane_is_plain = lane.graphs.is_none() && !lane.orphaned && !lane.core.routes.any();
    let block = &mut lane.blocks[slot];
    block.owners -= 1;
    if block.owners > 0 {
        return;
    }
    let is_plain =
        lane_is_plain && block.pins == 0 && block.users.is_empty() && block.birth.is_none();
    let (requested, len) = (block.requested, block.len());
    lane.account.freed(requested, len);
    if is_plain { lane.vacate(slot) } else { free_slowly(lane, slot) }
}

#[cold]
fn free_slowly(mut lane: LaneGuard, slot: Slot) {
    let len = lane.blocks[slot].len();
    lane.account.add_pending(len as i64);
    if lane.graphs.is_some() {
        lane.note_private_free(slot);
    }
    if lane.core.routes.any() {
        lane.pin_to_captures(slot);
    }
    lane.blocks[slot].birth = None;
    lane.settle(slot);
    if lane.orphaned && lane.account.allocated_bytes() == 0 {
        let device = lane.core.device.clone();
        drop(lane);
        reclaim::trim_orphans(&device);
        device.sweep();
    }
}

/// Takes one graph's pin from `block`.
pub(super) fn unpin(block: BlockRef) {
    if let Some(mut lane) = block.lane.lock() {
        lane.blocks[block.slot].pins -= 1;
        lane.settle(block.slot);
    }
}

impl Lane {
    #[inline]
    pub(super) fn is_home(&self, stream: &Stream) -> bool {
        self.home.as_ref().is_some_and(|home| home.key() == stream.key())
    }

    /// Notes that work on `stream` uses the block at `slot`.
    #[inline]
    pub(super) fn note_use(&mut self, slot: Slot, stream: &Stream) {
        if self.core.routes.any() || !self.is_home(stream) {
            self.note_use_slowly(slot, stream);
        }
    }

    #[cold]
    fn note_use_slowly(&mut self, slot: Slot, stream: &Stream) {
        let status = if self.core.routes.any() { stream.status() } else { Ok(CaptureStatus::None) };
        let (mut in_own, mut in_other) = (false, false);
        if status != Ok(CaptureStatus::None) {
            let this = self.block_ref(slot);
            for route in self.core.routes.all().iter().filter(|route| may_be_in(&status, route)) {
                if route.target.lane == self.this {
                    in_own = true;
                } else {
                    in_other = true;
                    self.blocks[slot].pins += u32::from(route.pins.lock().insert(this));
                }
            }
        }
        if in_own {
            self.note_captured_use(slot, stream);
        }
        let only_captured = status.is_ok() && (in_own || in_other);
        if !only_captured && !self.is_home(stream) {
            add_once(&mut self.blocks[slot].users, stream);
            if let Some(graphs) = &mut self.graphs {
                add_once(&mut graphs.readers, stream);
            }
        }
    }

    /// A block needs no recording to be used on its own streams. So if one of them is capturing as
    /// the block is freed, that graph pins it.
    fn pin_to_captures(&mut self, slot: Slot) {
        let this = self.block_ref(slot);
        let block = &mut self.blocks[slot];
        for stream in self.home.iter().chain(&block.users) {
            let status = stream.local().map(Stream::status);
            if status == Some(Ok(CaptureStatus::None)) {
                continue;
            }
            for route in
                self.core.routes.all().iter().filter(|route| route.target.lane != self.this)
            {
                if status
                    .as_ref()
                    .map_or(stream.key() == route.origin, |status| may_be_in(status, route))
                {
                    block.pins += u32::from(route.pins.lock().insert(this));
                }
            }
        }
    }

    /// Once a block has neither owners nor pins, lets its other users finish and then recycles it.
    fn settle(&mut self, slot: Slot) {
        let block = &mut self.blocks[slot];
        if block.owners > 0 || block.pins > 0 {
        } else if block.users.is_empty() {
            self.recycle(slot);
        } else {
            self.waiting.push(slot, std::mem::take(&mut block.users));
        }
    }

    /// Returns a pending block to its heap.
    pub(super) fn recycle(&mut self, slot: Slot) {
        self.account.add_pending(-(self.blocks[slot].len() as i64));
        self.vacate(slot);
    }
}

/// A stream whose status is unknown may be in any capture.
fn may_be_in(status: &DeviceResult<CaptureStatus>, route: &Route) -> bool {
    status.as_ref().map_or(true, |&status| status == CaptureStatus::Active(route.capture))
}
