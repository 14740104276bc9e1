//! The address layer, for frameworks whose tensors hold a bare pointer.
//!
//! Blocks are routed, ordered and checked just as [`Buffer`](crate::Buffer)s are. An address alone
//! finds its allocator and device, from any thread. Zero bytes have the address 0, on which every
//! call here does nothing.
//!
//! ```
//! use graphpool::{Allocator, raw};
//!
//! let alloc = Allocator::for_device(0)?;
//! let stream = alloc.device().new_stream()?;
//! let address = raw::allocate(&alloc, 4096, &stream)?;
//! raw::free(address)?;
//! assert!(raw::free(address).is_err());
//! # Ok::<(), graphpool::Error>(())
//! ```

use super::directory;
use super::free::disown;
use super::lane::{LaneGuard, LaneRef, Request, Slot};
use crate::{AddressProblem, Allocator, Error, Result, Stream};

/// Like [`Allocator::allocate`], but the block lives until its address is given to [`free`].
#[inline]
#[track_caller]
pub fn allocate(allocator: &Allocator, bytes: usize, stream: &Stream) -> Result<u64> {
    let request = Request { raw: true, ..Request::new(bytes) };
    Ok(allocator.core().allocate(request, stream)?.map_or(0, |(_, address)| address))
}

/// Frees a block after the work queued so far on its own stream, and on those that were recorded.
#[inline]
pub fn free(address: u64) -> Result<()> {
    release(address, None)
}

/// Like [`free`], with `stream` counted as a user too, as `cuMemFreeAsync` does.
#[inline]
pub fn free_on(address: u64, stream: &Stream) -> Result<()> {
    release(address, Some(stream))
}

/// Notes that work on `stream` uses a block, as [`Buffer::address_on`](crate::Buffer::address_on)
/// does.
pub fn record_stream(address: u64, stream: &Stream) -> Result<()> {
    if address != 0 {
        let (mut lane, slot) = find(address)?;
        lane.use_on(slot, stream)?;
    }
    Ok(())
}

#[inline]
fn release(address: u64, stream: Option<&Stream>) -> Result<()> {
    if address != 0 {
        let (mut lane, slot) = find(address)?;
        if let Some(stream) = stream {
            lane.core.device.check_stream(stream)?;
            lane.note_use(slot, stream);
        }
        lane.addresses.remove(&address);
        disown(lane, slot);
    }
    Ok(())
}

#[inline]
fn find(address: u64) -> Result<(LaneGuard, Slot)> {
    let guess = directory::recent_lane_at(address).and_then(|lane| find_in(lane, address));
    guess.map_or_else(|| find_slowly(address), Ok)
}

#[inline]
fn find_in(lane: LaneRef, address: u64) -> Option<(LaneGuard, Slot)> {
    let lane = lane.lock()?;
    let slot = *lane.addresses.get(&address)?;
    lane.blocks[slot].raw.then_some((lane, slot))
}

#[cold]
fn find_slowly(address: u64) -> Result<(LaneGuard, Slot)> {
    let lane = directory::lane_at(address);
    lane.and_then(|lane| find_in(lane, address)).ok_or_else(|| {
        let problem =
            lane.and_then(LaneRef::lock).map_or(AddressProblem::Unknown, |lane| {
                match lane.blocks.live().find(|block| block.span().contains(&address)) {
                    Some(block) if block.address != address => AddressProblem::Interior,
                    Some(block) if !block.raw => AddressProblem::OwnedByBuffer,
                    _ => AddressProblem::NotLive,
                }
            });
        Error::BadAddress { address, problem }
    })
}
