//! A private pool's side of one capture or warm-up.

use std::sync::Arc;

use parking_lot::Mutex;
use rangemap::RangeSet;

use super::branches::Branches;
use super::lane::{BlockId, BlockRef, Lane, Request, Slot};
use super::order::Inputs;
use super::overwrites::Writer;
use super::records::{Lease, Record};
use super::routes::{Route, Target};
use super::{Pool, Replayer, reclaim};
use crate::device::{Patience, RawGraph, Stream, StreamKey};
use crate::report::Run;
use crate::{Error, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// A capture whose graph we will replay.
    Own,
    /// A capture whose graph its owner will launch, unseen.
    Attached,
    /// Real work, with no graph.
    WarmUp,
}

pub(super) struct Recording {
    pub graph: u64,
    kind: Kind,
    writer: Arc<Writer>,
    /// A warm-up's stream, and its run.
    pub warm_up: Option<(StreamKey, Run)>,
    /// The blocks that outputs have claimed.
    pub claimed: Vec<BlockId>,
    /// The addresses that were claimed but did not start a live block of the pool.
    pub strays: Vec<u64>,
    /// The bytes of the pool that the capture has been seen to use.
    pub footprint: RangeSet<u64>,
    /// The bytes that it has allocated.
    writes: RangeSet<u64>,
    /// The earlier outputs that it reads.
    inputs: Inputs,
    branches: Branches,
}

impl Recording {
    pub(super) fn warms_up(&self, stream: &Stream) -> bool {
        self.warm_up.as_ref().is_some_and(|(key, _)| *key == stream.key())
    }
}

/// Holds a pool open for a capture or a warm-up. However that ends, what it used is kept for as long
/// as anyone holds the [`Lease`].
pub(crate) struct Recorder {
    pub(super) pool: Pool,
    writer: Arc<Writer>,
    graph: u64,
    lease: Arc<Lease>,
}

impl Recorder {
    /// Reserves `pool` for work on `stream`, a stream of its device.
    pub(crate) fn open(
        pool: &Pool,
        stream: &Stream,
        kind: Kind,
        name: Option<&str>,
    ) -> Result<Self> {
        stream.device().sweep();
        // The last chance to fence `stream` before a capture hides it.
        reclaim::retire_graphs(pool.0.lane, Patience::None)?;
        reclaim::finish_frees(pool.0.lane, Patience::Brief)?;

        let mut order = (kind == Kind::WarmUp).then(|| pool.0.order.lock());
        let mut lane = pool.lane();
        lane.refuse_recording()?;
        let graphs = lane.graphs_mut();
        if let Some(last_end) = &mut order {
            graphs.wait_for_users(stream, last_end)?;
        }
        graphs.forget_finished_readers();
        // This keeps dropped graphs from piling up there.
        graphs.overwrites.catch_up();
        let (graph, lease) = graphs.lease();
        let writer = Writer::new(name.map_or_else(|| format!("#{graph}").into(), Arc::from));
        graphs.recording = Some(Recording {
            graph,
            kind,
            writer: writer.clone(),
            warm_up: order
                .is_some()
                .then(|| (stream.key(), graphs.overwrites.begin(&writer.name, true))),
            claimed: Vec::new(),
            strays: Vec::new(),
            footprint: RangeSet::new(),
            writes: RangeSet::new(),
            inputs: Inputs::new(),
            branches: Branches::new(stream),
        });
        Ok(Self { pool: pool.clone(), writer, graph, lease: Arc::new(lease) })
    }

    /// Sends the allocations on `stream` to the pool, and unless this is a warm-up, those of the whole
    /// capture that it is in.
    pub(crate) fn route(&self, stream: &Stream, stacks: bool) -> Result<()> {
        let core = self.pool.allocator().core();
        let capture = match self.is_warm_up() {
            true => None,
            false => Some(stream.capture_id()?.ok_or(Error::NotCapturing)?),
        };
        let target = Target { core: core.id, lane: self.pool.0.lane, graph: self.graph, stacks };
        let route = Route { capture, target, origin: stream.key(), pins: Mutex::default() };
        core.routes.open(route).map_err(|taken| {
            let busy = taken.lane.lock().and_then(|lane| lane.refuse_recording().err());
            busy.unwrap_or(Error::NotCapturing)
        })?;
        self.pool.lane().account.update(|stats| stats.captures += u64::from(capture.is_some()));
        Ok(())
    }

    /// Gives the lease to the graph that someone else is capturing on `stream`.
    pub(crate) fn lease_to_capture(&self, stream: &Stream) -> Result<()> {
        Ok(stream.retain_in_capture(Box::new(self.lease.clone()))?)
    }

    /// Ends a capture that has passed its check.
    pub(crate) fn into_replayer(self, raw: RawGraph, transient: bool) -> Replayer {
        let (inputs, pins) = self.close(true, transient);
        Replayer::new(&self.pool, raw, self.writer.clone(), self.lease.clone(), inputs, &pins)
    }

    /// Ends a warm-up that has passed its check.
    pub(crate) fn finish_warm_up(self, transient: bool) {
        self.close(true, transient);
    }

    /// Files the record, and returns the inputs and the pins. Does nothing the second time.
    fn close(&self, passed: bool, transient: bool) -> (Inputs, Vec<BlockRef>) {
        let pins = self.pool.allocator().core().routes.close(self.pool.0.lane, self.graph);
        let mut lane = self.pool.lane();
        let Some(recording) = lane.graphs_mut().recording.take_if(|open| open.graph == self.graph)
        else {
            return Default::default();
        };
        recording.branches.into_parked().for_each(|slot| lane.vacate(slot));
        self.writer.writes.get_or_init(|| recording.writes);
        lane.file_record(self.graph, Record { footprint: recording.footprint, pins: pins.clone() });
        if passed && transient {
            lane.make_transient(&recording.claimed);
        }
        // With no graph, a block that survives is nobody's output, and the next check must say so.
        for &id in recording.claimed.iter().filter(|_| !passed && recording.kind != Kind::Attached)
        {
            if let Some(birth) = lane.blocks.owned(id).and_then(|block| block.birth.as_mut()) {
                birth.claimed = false;
                lane.graphs_mut().unclaimed += 1;
            }
        }
        (recording.inputs, pins)
    }

    pub(crate) fn name(&self) -> &Arc<str> {
        &self.writer.name
    }

    pub(crate) fn pool(&self) -> &Pool {
        &self.pool
    }

    pub(crate) fn is_warm_up(&self) -> bool {
        self.pool.lane().recording().is_some_and(|open| open.kind == Kind::WarmUp)
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.close(false, false);
    }
}

impl Lane {
    /// Fails if a capture or a warm-up is under way.
    pub(super) fn refuse_recording(&self) -> Result<()> {
        self.recording().map_or(Ok(()), |open| {
            Err(Error::PoolBusy {
                pool: self.name.to_string(),
                graph: open.writer.name.to_string(),
            })
        })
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
        Ok(slot.inspect(|&slot| self.commit(slot, request)))
    }

    /// Notes that the block at `slot` has just come from [`take_in_capture`](Self::take_in_capture).
    pub(super) fn note_birth(&mut self, slot: Slot, stream: &Stream) {
        let (Some(graphs), block) = (&mut self.graphs, &mut self.blocks[slot]) else { return };
        let (Some(recording), span) = (&mut graphs.recording, block.span()) else { return };
        graphs.unclaimed += 1;
        graphs.index.iter_mut().for_each(|index| _ = index.insert(block.address, slot));
        block.checked = recording.kind != Kind::Attached;
        if let Some((_, run)) = &recording.warm_up {
            block.run = run.number;
            graphs.overwrites.wrote(span, run);
        } else if let (Kind::Own, Some(birth)) = (recording.kind, &mut block.birth) {
            birth.writer = Some(recording.writer.clone());
            recording.writes.insert(span);
        }
        self.note_own_use(slot, stream);
    }

    /// Notes that the pool's own capture or warm-up uses the block at `slot`, on `stream`.
    pub(super) fn note_own_use(&mut self, slot: Slot, stream: &Stream) {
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

    /// Keeps what is under way from reusing an earlier output that is being read, by itself (`own`) or
    /// beside it, and has a graph that reads one check it at each replay.
    pub(super) fn note_input(&mut self, slot: Slot, own: bool) -> Result<()> {
        let Some(recording) = self.graphs.as_mut().and_then(|graphs| graphs.recording.as_mut())
        else {
            return Ok(());
        };
        let (id, block) = (self.blocks.id(slot), &self.blocks[slot]);
        let is_earlier = block.birth.as_ref().is_none_or(|birth| birth.graph != recording.graph);
        if block.transient && (own || recording.kind == Kind::WarmUp) {
            if recording.writes.overlaps(&block.span()) {
                return Err(Error::InputReused { graph: recording.writer.name.to_string() });
            }
            recording.branches.keep_off(block.span());
        }
        if own
            && is_earlier
            && let Some(output) = block.provenance()
        {
            recording.inputs.insert(id, output);
        }
        Ok(())
    }

    /// Notes that a live block has lost its last owner, if this is a private pool.
    pub(super) fn note_private_free(&mut self, slot: Slot) {
        let (Some(graphs), block) = (&mut self.graphs, &mut self.blocks[slot]) else { return };
        graphs.index.iter_mut().for_each(|index| _ = index.remove(&block.address));
        graphs.unclaimed -= usize::from(block.birth.as_ref().is_some_and(|birth| !birth.claimed));
        let (Some(recording), span) = (&mut graphs.recording, block.span()) else { return };
        match block.birth.as_mut().filter(|birth| birth.graph == recording.graph) {
            Some(birth) => recording.branches.freed(span, std::mem::take(&mut birth.branches)),
            // An earlier graph's output, which any branch may have read without our being told.
            None => {
                recording.footprint.insert(span.clone());
                recording.branches.freed(span, recording.branches.all());
            }
        }
    }
}
