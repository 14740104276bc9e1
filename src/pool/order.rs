//! Replaying a pool's graphs: one at a time, and only on inputs that are intact.

use std::sync::Arc;

use ahash::AHashMap;
use rangemap::RangeSet;

use super::block::{BlockId, BlockRef};
use super::lane::LaneRef;
use super::outputs::Inspector;
use super::overwrites::{Provenance, Writer};
use super::records::{Graphs, Lease};
use super::routes::Reason;
use super::seen::{Seen, Symbols};
use super::{Buffer, Pool, WeakBuffer, guards};
use crate::device::{BoundStream, Fence, RawGraph, Stream, Transfer};
use crate::report::Pinned;
use crate::{Error, Result};

pub(super) type Inputs = AHashMap<BlockId, Provenance>;

/// A graph, and its hold on a pool.
pub(crate) struct Replayer {
    raw: RawGraph,
    writer: Arc<Writer>,
    /// The earlier outputs of the pool that it reads.
    inputs: Inputs,
    /// The outputs of other pools that it reads, which it has pinned.
    foreign_inputs: Vec<BlockRef>,
    pins: Vec<BlockRef>,
    /// When each of those that is guarded has had its poison.
    poisoned: Vec<Arc<Fence>>,
    /// Those of `pins` that had an owner when the capture ended.
    owned: Vec<WeakBuffer>,
    /// Dropped before the pool, which may be the last thing to hold the allocator.
    _lease: Arc<Lease>,
    pool: Pool,
}

impl Replayer {
    pub(super) fn new(
        pool: &Pool,
        raw: RawGraph,
        writer: Arc<Writer>,
        lease: Arc<Lease>,
        inputs: Inputs,
        pins: &[(BlockRef, Reason)],
    ) -> Self {
        let (mut foreign_inputs, mut poisoned, mut owned) = (Vec::new(), Vec::new(), Vec::new());
        for &(pin, reason) in pins {
            let Some(lane) = pin.lane.lock() else { continue };
            // A replay must not be refused over a word that may be padding.
            foreign_inputs.extend((reason == Reason::Used && lane.graphs.is_some()).then_some(pin));
            poisoned.extend(lane.blocks[pin.slot].poisoned().cloned());
            owned.extend(WeakBuffer::of(&lane, pin.slot));
        }
        let pins = pins.iter().map(|&(pin, _)| pin).collect();
        Self {
            raw,
            writer,
            inputs,
            foreign_inputs,
            pins,
            poisoned,
            owned,
            _lease: lease,
            pool: pool.clone(),
        }
    }

    /// Launches the graph after all work that uses the bytes it will overwrite.
    ///
    /// `copies` into those bytes are made first. `then` is given the run's number.
    #[inline]
    pub(crate) fn replay<T>(
        &self,
        stream: &Stream,
        copies: &[Transfer],
        then: impl FnOnce(&mut Inspector, u64) -> T,
    ) -> Result<T> {
        self.pool.allocator().device().check_stream(stream)?;
        stream.refuse_capture("replay a graph")?;
        let core = self.pool.allocator().core();
        core.guards.poll()?;
        let _no_new_sleep = core.routes.awake.read();
        if core.routes.any_asleep() {
            let lanes = self.pins.iter().map(|pin| pin.lane).chain([self.pool.0.lane]);
            lanes.filter_map(LaneRef::lock).try_for_each(|lane| lane.refuse_asleep())?;
        }
        self.poisoned.iter().try_for_each(|poisoned| guards::wait_for_poison(stream, poisoned))?;
        let reader = Some(&*self.writer.name);
        for input in &self.foreign_inputs {
            let Some(mut lane) = input.lane.lock() else { continue };
            lane.refuse_discarded(lane.blocks.id(input.slot), None)?;
            lane.use_output(input.slot, stream, reader)?;
        }

        let mut last_end = self.pool.0.order.lock();
        {
            let mut lane = self.pool.lane();
            if lane.recording().is_some_and(|open| open.warm_up.is_some()) {
                lane.refuse_recording()?;
            }
            for (&id, input) in &self.inputs {
                lane.refuse_discarded(id, Some(input))?;
                lane.check_written(input, reader)?;
            }
            lane.graphs_mut().wait_for_users(stream, &mut last_end)?;
        }
        let launched = stream.copy(copies).and_then(|()| self.raw.launch_pooled(stream));
        if stream.key().is_per_thread() {
            *last_end = stream.fence().ok();
        }

        let mut inspector = self.pool.inspect();
        let overwrites = &mut inspector.0.graphs_mut().overwrites;
        launched.inspect_err(|_| overwrites.spoilt(&self.writer))?;
        let run = overwrites.replayed(&self.writer);
        Ok(then(&mut inspector, run))
    }

    /// For a caller who checks these inputs itself.
    pub(crate) fn stop_checking(&mut self, inputs: impl Iterator<Item = BlockId>) {
        inputs.for_each(|input| _ = self.inputs.remove(&input));
    }

    /// Whether the earlier outputs that it reads still have an owner, and the bytes that it expects.
    #[inline]
    pub(crate) fn inputs_are_intact(&self) -> bool {
        self.inputs.is_empty() || {
            let mut lane = self.pool.lane();
            self.inputs.iter().all(|(&id, input)| {
                lane.blocks.owned(id).is_some() && lane.check_written(input, None).is_ok()
            })
        }
    }

    /// Whether an outside block that the graph uses has lost its last owner since the capture.
    pub(crate) fn has_lost_an_input(&self) -> bool {
        !self.owned.iter().all(WeakBuffer::is_alive)
    }

    /// Largest first.
    pub(crate) fn pins(&self) -> Vec<Pinned> {
        let mut symbols = Symbols::default();
        let describe = |pin: &BlockRef| {
            let lane = pin.lane.lock()?;
            let block = &lane.blocks[pin.slot];
            let (seen, pool, dropped) =
                (Seen::from(block), lane.name.to_string(), block.owners == 0);
            drop(lane);
            Some(Pinned { block: symbols.block(seen), pool, dropped })
        };
        let mut pins: Vec<_> = self.pins.iter().filter_map(describe).collect();
        pins.sort_by_key(|pin| (std::cmp::Reverse(pin.block.bytes), pin.block.address));
        pins
    }

    pub(crate) fn is_pinning(&self, buffer: &Buffer) -> bool {
        buffer.block.is_some_and(|block| self.pins.contains(&block))
    }

    /// The bytes of the pool that each replay overwrites.
    pub(crate) fn writes(&self) -> &RangeSet<u64> {
        self.writer.writes.get_or_init(RangeSet::new)
    }

    pub(crate) fn written_bytes(&self) -> u64 {
        self.writes().iter().map(|span| span.end - span.start).sum()
    }

    pub(crate) fn nodes(&self) -> usize {
        self.raw.nodes()
    }

    pub(crate) fn name(&self) -> &str {
        &self.writer.name
    }

    #[inline]
    pub(crate) fn pool(&self) -> &Pool {
        &self.pool
    }
}

impl Pool {
    /// Orders work that is about to be queued on `stream` as if it were the pool's next run.
    pub(crate) fn order_after_last_run(&self, stream: &Stream) -> Result<()> {
        self.allocator().device().check_stream(stream)?;
        stream.refuse_capture("replay a graph")?;
        let mut last_end = self.0.order.lock();
        self.lane().graphs_mut().wait_for_users(stream, &mut last_end)
    }
}

impl Graphs {
    /// Makes `stream` the pool's latest, once it waits for the last run and for the readers since.
    #[inline]
    pub(super) fn wait_for_users(
        &mut self,
        stream: &Stream,
        last_end: &mut Option<Fence>,
    ) -> Result<()> {
        let elsewhere = |other: &&BoundStream| other.key() != stream.key();
        self.readers
            .iter()
            .filter(elsewhere)
            .try_for_each(|reader| follow(stream, reader, None))?;
        if self.last_run.as_ref().is_none_or(|previous| elsewhere(&previous)) {
            // Waiting for the last run's whole stream covers the reads that followed it there.
            self.last_run
                .iter()
                .try_for_each(|previous| follow(stream, previous, last_end.as_ref()))?;
            self.last_run = Some(stream.bind());
        }
        self.readers.clear();
        *last_end = None;
        Ok(())
    }
}

/// Makes `stream` wait for `other`, or if a capture hides that stream, for `fallback`.
fn follow(stream: &Stream, other: &BoundStream, fallback: Option<&Fence>) -> Result<()> {
    let fence = other.fence()?;
    Ok(stream.wait(fence.as_deref().or(fallback).ok_or(Error::UserCapturing)?)?)
}
