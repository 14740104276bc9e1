//! A private pool's side of one capture or warm-up.

use std::ops::Range;
use std::sync::Arc;

use rangemap::RangeSet;

use super::block::BlockRef;
use super::branches::Branches;
use super::free::unpin;
use super::guards::OwnChecks;
use super::order::Inputs;
use super::overwrites::Writer;
use super::recording::Recording;
use super::records::{Lease, Record};
use super::routes::{Reason, Route, Target};
use super::{Pool, Replayer, reclaim};
use crate::device::{CaptureId, Patience, RawGraph, Stream};
use crate::heap::ALIGN;
use crate::history::Stack;
use crate::{Checks, Error, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// A capture whose graph we will replay.
    Own,
    /// A capture whose graph its owner will launch, unseen.
    Attached,
    /// Real work, with no graph.
    WarmUp,
}

/// Holds a pool open for a capture or a warm-up. However that ends, what it used is kept for as long
/// as anyone holds the [`Lease`].
pub(crate) struct Recorder {
    pub(super) pool: Pool,
    writer: Arc<Writer>,
    pub(super) graph: u64,
    checks: Checks,
    stacks: bool,
    /// It may be given pointers that it does not use.
    pub(crate) lenient: bool,
    lease: Arc<Lease>,
}

impl Recorder {
    /// Reserves `pool` for work on `stream`, a stream of its device.
    pub(crate) fn open(
        pool: &Pool,
        stream: &Stream,
        kind: Kind,
        name: Option<&str>,
        stacks: bool,
    ) -> Result<Self> {
        let core = pool.allocator().core();
        let checks =
            if core.wants_guards()? { Checks::Full } else { core.checks.get().min(Checks::Audit) };
        let stack = if stacks { Stack::take() } else { Stack::default() };
        stream.device().sweep();
        // The last chance to fence `stream` before a capture hides it.
        reclaim::retire_graphs(pool.0.lane, Patience::None)?;
        reclaim::finish_frees(pool.0.lane, Patience::Brief)?;

        let mut order = (kind == Kind::WarmUp).then(|| pool.0.order.lock());
        let mut lane = pool.lane();
        lane.refuse_recording()?;
        lane.refuse_asleep()?;
        if lane.scopes().is_some() {
            return Err(Error::MixedScopes { pool: pool.name().to_owned() });
        }
        let mut branches = Branches::new(stream);
        lane.loans.spans().for_each(|span| {
            branches.keep_off(span.start / ALIGN * ALIGN..span.end.next_multiple_of(ALIGN))
        });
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
            freed_outputs: Vec::new(),
            branches,
            kept: Vec::new(),
            owned_host: RangeSet::new(),
            constants: Vec::new(),
            log: None,
            itinerary: None,
            checks: None,
            audited: false,
            stack,
        });
        Ok(Self {
            pool: pool.clone(),
            writer,
            graph,
            checks,
            stacks,
            lenient: false,
            lease: Arc::new(lease),
        })
    }

    /// Sends the allocations on `stream` to the pool, and unless this is a warm-up, those of the whole
    /// capture that it is in, which it returns.
    pub(crate) fn route(&self, stream: &Stream) -> Result<Option<CaptureId>> {
        let core = self.pool.allocator().core();
        let capture = match self.is_warm_up() {
            true => None,
            false => Some(stream.capture_id()?.ok_or(Error::NotCapturing)?),
        };
        let Self { graph, stacks, checks, .. } = *self;
        self.with(|recording| {
            recording.checks = (checks == Checks::Full).then(|| OwnChecks::new(capture))
        });
        let target = Target {
            core: core.id,
            lane: self.pool.0.lane,
            graph,
            stacks,
            checks,
            rehearsal: self.is_rehearsal(),
            filtered: false,
        };
        core.routes.open(Route::new(capture, target, stream.key())).map_err(|taken| {
            let busy = taken.lane.lock().and_then(|lane| lane.refuse_recording().err());
            busy.unwrap_or(Error::NotCapturing)
        })?;
        let counts = capture.is_some() && !target.rehearsal;
        self.pool.lane().account.update(|stats| stats.captures += u64::from(counts));
        Ok(capture)
    }

    /// Has the graph own `owner`, and with it the `host` memory.
    pub(crate) fn keep(&self, owner: Box<dyn Send>, host: Range<u64>) {
        self.with(|recording| {
            recording.kept.push(owner);
            recording.owned_host.extend(Some(host).filter(|host| !host.is_empty()));
        });
    }

    pub(super) fn with<T>(&self, action: impl FnOnce(&mut Recording) -> T) -> T {
        action(self.pool.lane().recording_mut().expect("a recording lasts as long as its recorder"))
    }

    pub(super) fn with_route(&self, action: impl FnOnce(&Route) -> bool) -> bool {
        let routes = self.pool.allocator().core().routes.all();
        routes.iter().find(|route| route.is(self.pool.0.lane, self.graph)).is_some_and(action)
    }

    pub(crate) fn checks(&self) -> Checks {
        self.checks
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
    fn close(&self, passed: bool, transient: bool) -> (Inputs, Vec<(BlockRef, Reason)>) {
        let mut pins = self.pool.allocator().core().routes.close(self.pool.0.lane, self.graph);
        let mut lane = self.pool.lane();
        let Some(recording) = lane.graphs_mut().recording.take_if(|open| open.graph == self.graph)
        else {
            return Default::default();
        };
        let unused =
            |(_, reason): &mut (BlockRef, Reason)| recording.audited && *reason == Reason::Freed;
        let unused: Vec<_> = pins.extract_if(.., unused).collect();
        let reads = recording.reads();
        recording.branches.into_parked().for_each(|slot| lane.vacate(slot));
        self.writer.writes.get_or_init(|| recording.writes);
        let record = Record {
            graph: self.graph,
            footprint: recording.footprint,
            reads,
            pins: pins.iter().map(|&(block, _)| block).collect(),
            kept: recording.kept,
            tags: recording.checks.map_or_else(Vec::new, |checks| checks.close(&mut lane)),
            name: self.writer.name.clone(),
            stack: recording.stack,
        };
        lane.file_record(self.graph, record);
        if let Some(itinerary) = recording.itinerary.filter(|_| passed) {
            lane.account.update(|stats| {
                stats.planned_captures += 1;
                stats.strays += itinerary.strays();
            });
        }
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
        drop(lane);
        unused.into_iter().for_each(|(block, _)| unpin(block));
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
