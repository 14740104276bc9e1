//! Giving another process's pages a block here.
//!
//! The pages are not any allocator's to count, limit or put to sleep. So each import has an allocator of its own,
//! which counts as dropped from the start. Graphs pin its block as they would any other, and the free of that block
//! waits for its streams and unmaps it, as in any dropped allocator.

use super::{Core, registry};
use crate::device::{Arrival, Stream};
use crate::heap::{ALIGN, MAX_LEN};
use crate::pool::lane::{Destination, Lane, RoutedRequest, Taken};
use crate::pool::memory::{LARGE, Request};
use crate::pool::options::Backing;
use crate::{Error, Result};

/// Maps `arrival`, and returns its block with the address of the shared bytes, which must not be empty.
pub(crate) fn import(arrival: Arrival, request: Request, stream: &Stream) -> Result<Option<Taken>> {
    if arrival.len > MAX_LEN {
        return Err(Error::AbsurdSize { bytes: arrival.len as usize });
    }
    let device = stream.device();
    let core = registry::register(device, true, |neighbour| {
        Core::new(device, Backing::Virtual, neighbour)
    });
    let taken = make_block(&core, arrival, request, stream);
    if !matches!(taken, Ok(Some(_))) {
        registry::trim_and_sweep(&core.shared);
    }
    taken
}

fn make_block(
    core: &Core,
    arrival: Arrival,
    request: Request,
    stream: &Stream,
) -> Result<Option<Taken>> {
    let arrival = core.arrival.get_or_init(|| arrival);
    let growth = core.lock_growth();
    let Some(mut lane) = core.open_dedicated_lane(&growth).lock() else { return Ok(None) };
    lane.orphan();
    let start = map_all(&mut lane, arrival)?;

    // A view can start anywhere, but a block cannot.
    let first = start + arrival.part.start / ALIGN * ALIGN;
    let request = Request { bytes: start + arrival.part.end - first, planned: true, ..request };
    let span = first..first + request.len();
    let memory = lane.memory_mut();
    let Some(free) = memory.find_free_around(LARGE, &span) else { return Ok(None) };
    let slot = memory.set_aside(free, span);
    memory.commit(slot, request);
    let routed = RoutedRequest {
        request,
        stream,
        destination: Destination::Stream,
        stack: &[],
        keeps_stack: false,
    };
    let (block, _) = lane.allocated(slot, &routed);
    arrival.begin_use();
    Ok(Some((block, start + arrival.part.start)))
}

/// Returns the address of the first mapping.
fn map_all(lane: &mut Lane, arrival: &Arrival) -> Result<u64> {
    let region = lane.first_region(LARGE, arrival.len)?;
    let mut next = region.start;
    while next < region.end {
        for parcel in arrival.next_batch(region.end - next)? {
            let chunk = lane.shared().device().import(parcel, next)?;
            next = chunk.end;
            lane.memory_mut().adopt_chunk(chunk);
        }
    }
    Ok(region.start)
}
