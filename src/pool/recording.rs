//! What a private pool notes about blocks while a capture or a warm-up is under way.

use std::sync::Arc;

use rangemap::RangeSet;

use super::block::{BlockId, Request, Slot};
use super::branches::Branches;
use super::guards::OwnChecks;
use super::lane::Lane;
use super::order::Inputs;
use super::overwrites::{Provenance, Writer};
use super::planning::Itinerary;
use super::script::Log;
use super::{Constant, Kind};
use crate::device::{Stream, StreamKey};
use crate::history::Stack;
use crate::report::Run;
use crate::{Error, Result};

pub(super) struct Recording {
    pub graph: u64,
    pub kind: Kind,
    pub writer: Arc<Writer>,
    /// A warm-up's stream, and its run.
    pub warm_up: Option<(StreamKey, Run)>,
    /// The blocks that outputs have claimed.
    pub claimed: Vec<BlockId>,
    /// The addresses that were claimed but did not start a live block of the pool.
    pub strays: Vec<u64>,
    /// The bytes of the pool that the capture has been seen to use.
    pub footprint: RangeSet<u64>,
    /// The bytes that it has allocated.
    pub writes: RangeSet<u64>,
    /// The earlier outputs that it reads.
    pub inputs: Inputs,
    /// The earlier outputs that were freed during it, which it may turn out to read.
    pub freed_outputs: Vec<(BlockId, Provenance)>,
    pub branches: Branches,
    /// What the user has asked its graph to keep, and the host memory among that.
    pub kept: Vec<Box<dyn Send>>,
    pub owned_host: RangeSet<u64>,
    pub constants: Vec<Constant>,
    /// Present in a rehearsal.
    pub log: Option<Log>,
    /// Present in a planned capture.
    pub itinerary: Option<Itinerary>,
    /// Present at the full level.
    pub checks: Option<OwnChecks>,
    /// The audit has read every node.
    pub audited: bool,
    pub stack: Stack,
}

impl Recording {
    /// The bytes of the earlier outputs that it is known to read, or has freed.
    pub(super) fn reads(&self) -> RangeSet<u64> {
        let freed = self.freed_outputs.iter().map(|(_, output)| output);
        self.inputs.values().chain(freed).map(|output| output.span.clone()).collect()
    }

    pub(super) fn warms_up(&self, stream: &Stream) -> bool {
        self.warm_up.as_ref().is_some_and(|(key, _)| *key == stream.key())
    }
}

impl Lane {
    /// Fails if a capture, a warm-up or a scope is under way.
    pub(super) fn refuse_recording(&self) -> Result<()> {
        let graph = self.recording().map(|open| open.writer.name.to_string());
        let graph = graph.or_else(|| Some(format!("#{}", self.scopes()?.open?)));
        graph.map_or(Ok(()), |graph| Err(Error::PoolBusy { pool: self.name.to_string(), graph }))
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
        let branch = recording.branches.branch_of(stream);
        let now = recording.branches.now(branch);
        let planned = recording.itinerary.as_ref().and_then(|itinerary| itinerary.next(branch));
        let Some(slot) =
            recording.branches.allocate(&mut self.arenas, request, planned, branch, &now)
        else {
            return Ok(None);
        };
        if let Some(itinerary) = &mut recording.itinerary {
            itinerary.arrived(branch, self.arenas[slot.arena()].heap.span(slot.node()));
        }
        recording
            .log
            .iter_mut()
            .for_each(|log| log.allocated(slot, request.len(), branch, now.clone()));
        self.commit(slot, request);
        Ok(Some(slot))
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
                let id = BlockId { slot, serial: block.serial };
                recording.freed_outputs.extend(block.provenance().map(|output| (id, output)));
                recording.footprint.insert(span.clone());
                recording.branches.freed(span, recording.branches.all());
            }
        }
    }
}
