//! The address layer, for frameworks whose tensors hold a bare pointer.
//!
//! Blocks are routed, ordered and checked just as [`Buffer`]s are. An address alone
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

use std::sync::atomic::Ordering;

use super::block::{Request, Slot};
pub use super::filters::Scope;
use super::free::disown;
use super::lane::{LaneGuard, LaneRef};
pub use super::rewind::{Checkpoint, Restored};
use super::{directory, loans};
use crate::{AddressProblem, Allocator, Buffer, Error, Result, Stream};

/// Like [`Allocator::allocate`], but the block lives until its address is given to [`free`].
#[inline]
#[track_caller]
pub fn allocate(allocator: &Allocator, bytes: usize, stream: &Stream) -> Result<u64> {
    if let Some((_, address)) = allocator.core().take_cached::<true>(bytes, stream) {
        return Ok(address);
    }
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
        lane.use_on(slot, stream, None)?;
    }
    Ok(())
}

/// Has memory wait for every stream that `allocator` knows, and the legacy one, before it is unmapped or moves
/// to another stream.
///
/// Programs written for PyTorch often use a block on a second stream without recording that, and make its own
/// stream wait instead. That is enough only while the bytes stay with that stream.
pub fn expect_unrecorded_uses(allocator: &Allocator) {
    allocator.core().expects_unrecorded_uses.store(true, Ordering::Relaxed);
}

/// A [`Buffer`] that shares a block from `address` to its end. Once the address has been freed, this is
/// like any other buffer: it can be a transient output, or a tree's input.
pub fn share(address: u64) -> Result<Buffer> {
    if address == 0 {
        return Ok(Buffer::new(None, 0));
    }
    let (mut lane, slot) = find(address)?;
    let end = lane.blocks[slot].address + lane.blocks[slot].requested;
    lane.blocks[slot].owners += 1;
    Ok(Buffer::new(Some((lane.block_ref(slot), address)), (end - address) as usize))
}

/// The address of `buffer` as one more owner of it, which is to be given to [`free`] like any other.
///
/// This counts as a use on `stream`, and is checked as [`Buffer::address_on`] is. Later uses of the address
/// are not: it stays mapped, but a replay can overwrite it.
pub fn lend(buffer: &Buffer, stream: &Stream) -> Result<u64> {
    let address = buffer.address_on(stream)?;
    let Some((lane, slot)) = buffer
        .block
        .filter(|_| !buffer.is_empty())
        .and_then(|block| Some((block.lane.lock()?, block.slot)))
    else {
        return Ok(0);
    };
    loans::begin(lane, slot, buffer.span());
    Ok(address)
}

/// The device of the pool that `address` lies in.
#[cfg(any(feature = "hook", feature = "capi"))]
pub(crate) fn device_at(address: u64) -> Option<crate::Device> {
    let recent = directory::recent_lane_at(address).and_then(|lane| find_in(lane, address));
    let lane = recent.map(|(lane, _)| lane).or_else(|| directory::lane_at(address)?.lock());
    lane.map(|lane| lane.core.device.clone())
}

#[inline]
fn release(address: u64, stream: Option<&Stream>) -> Result<()> {
    if let Some(mut lane) = directory::recent_lane_at(address).and_then(LaneRef::lock)
        && lane.loans.is_empty()
        && stream.is_none_or(|stream| *stream.device() == lane.core.device)
        && let Some(slot) = lane.addresses.remove(address)
    {
        stream.inspect(|stream| lane.note_use(slot, stream));
        lane.blocks[slot].raw = false;
        disown(lane, slot);
        return Ok(());
    }
    release_slowly(address, stream)
}

#[inline(never)]
fn release_slowly(address: u64, stream: Option<&Stream>) -> Result<()> {
    if address != 0 {
        let (mut lane, slot) = find(address)?;
        if let Some(stream) = stream {
            lane.core.device.check_stream(stream)?;
            lane.note_use(slot, stream);
        }
        if lane.loans.at(address).is_some() {
            loans::end(lane, address);
            return Ok(());
        }
        lane.addresses.remove(address);
        lane.blocks[slot].raw = false;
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
    let lent = lane.loans.at(address);
    let slot = lent.or_else(|| lane.addresses.get(address))?;
    Some((lane, slot))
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
