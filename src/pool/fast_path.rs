//! Allocation from a stream's own cache: a thread-local lookup, one lock and one heap operation. All else is
//! left to [`allocate`](super::allocate).

use std::num::NonZeroU64;

use super::allocate::Taken;
use super::block::{BlockRef, Request, Slot};
use super::core::Core;
use super::directory;
use super::lane::LaneRef;
use crate::Stream;
use crate::heap::MAX_LEN;

impl Core {
    /// `None` if there is anything special about the request, or no cached span fits it.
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
}

impl LaneRef {
    /// The locked part. Its result fits two registers: one that went through memory would stall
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
