//! A private pool's side of one capture.

use std::sync::Arc;

use parking_lot::Mutex;
use rangemap::RangeSet;

use super::branches::Branches;
use super::lane::{Lane, Request, Slot};
use super::records::{Lease, Record};
use super::routes::{Route, Target};
use super::waitlist::add_once;
use super::{Pool, reclaim};
use crate::device::{Patience, Stream};
use crate::{Error, Result};

/// ```text
/// unclaimed = the number of live blocks that were born in this graph and are not claimed
/// ```
pub(super) struct Recording {
    pub graph: u64,
    pub name: Arc<str>,
    pub unclaimed: usize,
    /// The addresses that were claimed but did not start a live block of the pool.
    pub strays: Vec<u64>,
    /// The bytes of the pool that the capture has been seen to use.
    pub footprint: RangeSet<u64>,
    branches: Branches,
}

/// Holds a pool open for a capture. However it ends, what the capture used is kept for as long as
/// anyone holds the [`Lease`].
pub(crate) struct Recorder {
    pub(super) pool: Pool,
    name: Arc<str>,
    graph: u64,
    lease: Arc<Lease>,
}

impl Recorder {
    /// Reserves `pool` for a capture on `stream`, a stream of its device.
    pub(crate) fn open(pool: &Pool, stream: &Stream, name: Option<&str>) -> Result<Self> {
        stream.device().sweep();
        // The last chance to fence `stream` before a capture hides it.
        reclaim::retire_graphs(pool.0.lane, Patience::None)?;
        reclaim::finish_frees(pool.0.lane, Patience::Brief)?;

        let mut lane = pool.lane();
        if let Some(open) = lane.recording() {
            return Err(lane.busy(open));
        }
        let graphs = lane.graphs_mut();
        let (graph, lease) = graphs.lease();
        let name: Arc<str> = name.map_or_else(|| format!("#{graph}").into(), Arc::from);
        graphs.recording = Some(Recording {
            graph,
            name: name.clone(),
            unclaimed: 0,
            strays: Vec::new(),
            footprint: RangeSet::new(),
            branches: Branches::new(stream),
        });
        Ok(Self { pool: pool.clone(), name, graph, lease: Arc::new(lease) })
    }

    /// Sends the allocations of the capture that `stream` is in to the pool.
    pub(crate) fn route(&self, stream: &Stream, stacks: bool) -> Result<()> {
        let core = self.pool.allocator().core();
        let route = Route {
            capture: stream.capture_id()?.ok_or(Error::NotCapturing)?,
            target: Target { core: core.id, lane: self.pool.0.lane, graph: self.graph, stacks },
            origin: stream.key(),
            pins: Mutex::default(),
        };
        core.routes.open(route).map_err(|taken| {
            let busy = taken.lane.lock().and_then(|lane| Some(lane.busy(lane.recording()?)));
            busy.unwrap_or(Error::NotCapturing)
        })?;
        self.pool.lane().account.update(|stats| stats.captures += 1);
        Ok(())
    }

    /// Gives the lease to the graph that someone else is capturing on `stream`.
    pub(crate) fn lease_to_capture(&self, stream: &Stream) -> Result<()> {
        stream.retain_in_capture(Box::new(self.lease()))?;
        self.pool.with_graphs(|graphs| add_once(&mut graphs.attached_on, stream));
        Ok(())
    }

    pub(crate) fn lease(&self) -> Arc<Lease> {
        self.lease.clone()
    }

    pub(crate) fn name(&self) -> &Arc<str> {
        &self.name
    }

    pub(crate) fn pool(&self) -> &Pool {
        &self.pool
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        let pins = self.pool.allocator().core().routes.close(self.pool.0.lane);
        let mut lane = self.pool.lane();
        if let Some(recording) = lane.graphs_mut().recording.take() {
            recording.branches.into_parked().for_each(|slot| lane.vacate(slot));
            lane.file_record(self.graph, Record { footprint: recording.footprint, pins });
        }
    }
}

impl Lane {
    fn busy(&self, open: &Recording) -> Error {
        Error::PoolBusy { pool: self.name.to_string(), graph: open.name.to_string() }
    }

    /// Makes a block for the capture of `graph`, from bytes that `stream` can safely reuse.
    pub(super) fn take_in_capture(
        &mut self,
        request: Request,
        stream: &Stream,
        graph: u64,
    ) -> Result<Option<Slot>> {
        let recording = self.graphs.as_mut().and_then(|graphs| graphs.recording.as_mut());
        let recording = recording.filter(|open| open.graph == graph).ok_or(Error::NotCapturing)?;
        let slot = recording.branches.allocate(&mut self.arenas, request, stream);
        recording.unclaimed += usize::from(slot.is_some());
        Ok(slot.inspect(|&slot| self.commit(slot, request)))
    }

    /// Notes that the pool's own capture uses the block at `slot`, on `stream`.
    pub(super) fn note_captured_use(&mut self, slot: Slot, stream: &Stream) {
        let Some(recording) = self.graphs.as_mut().and_then(|graphs| graphs.recording.as_mut())
        else {
            return;
        };
        let (block, branch) = (&mut self.blocks[slot], recording.branches.branch_of(stream));
        recording.footprint.insert(block.span());
        if let Some(birth) = block.birth.as_mut().filter(|birth| birth.graph == recording.graph)
            && let Err(position) = birth.branches.binary_search(&branch)
        {
            birth.branches.insert(position, branch);
        }
    }

    /// Notes that a block of a private pool has lost its last owner.
    pub(super) fn note_private_free(&mut self, slot: Slot) {
        let block = &mut self.blocks[slot];
        self.addresses.remove(&block.address);
        let Some(recording) = self.graphs.as_mut().and_then(|graphs| graphs.recording.as_mut())
        else {
            return;
        };
        match block.birth.take().filter(|birth| birth.graph == recording.graph) {
            Some(birth) => {
                recording.unclaimed -= usize::from(!birth.claimed);
                recording.branches.freed(block.span(), birth.branches);
            }
            // An earlier graph's output, which any branch may have read without our being told.
            None => {
                recording.footprint.insert(block.span());
                recording.branches.freed(block.span(), recording.branches.all());
            }
        }
    }
}
