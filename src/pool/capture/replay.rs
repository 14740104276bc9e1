//! Replaying a pool's graphs: one at a time, and only on inputs that are intact.

use std::cmp::Reverse;
use std::sync::Arc;

use rangemap::RangeSet;

use super::LockedPool;
use crate::Result;
use crate::device::{Fence, RawGraph, Stream, Transfer};
use crate::pool::buffer::{Buffer, WeakBuffer};
use crate::pool::engine::PoolHandle;
use crate::pool::guards::wait_for_poison;
use crate::pool::lane::{BlockRef, LaneRef, PoolParts, Reason};
use crate::pool::memory::{BlockId, Symbols};
use crate::pool::private::{Inputs, Lease, Writer};
use crate::report::Pinned;

/// The blocks that a graph uses but did not allocate.
#[derive(Default)]
pub(super) struct Links {
    pub inputs: Inputs,
    pub pins: Vec<(BlockRef, Reason)>,
}

/// A graph, and its hold on a pool.
pub(crate) struct Replayer {
    raw: RawGraph,
    writer: Arc<Writer>,
    /// The earlier outputs of the pool that the graph reads.
    inputs: Inputs,
    pins: Vec<BlockRef>,
    /// Those of `pins` that are outputs of other pools, and that the graph is known to read.
    foreign_inputs: Vec<BlockRef>,
    /// For each of `pins` that is guarded, the point at which its poison has been written.
    poisoned: Vec<Arc<Fence>>,
    /// Those of `pins` that had an owner when the capture ended.
    owned_pins: Vec<WeakBuffer>,
    /// This is dropped before the pool, which may be the last thing to hold the allocator.
    _lease: Arc<Lease>,
    pool: Arc<PoolHandle>,
}

impl Replayer {
    pub(super) fn new(
        pool: Arc<PoolHandle>,
        raw: RawGraph,
        writer: Arc<Writer>,
        lease: Arc<Lease>,
        Links { inputs, pins }: Links,
    ) -> Self {
        let mut replayer = Self {
            raw,
            writer,
            inputs,
            pins: pins.iter().map(|&(pin, _)| pin).collect(),
            foreign_inputs: Vec::new(),
            poisoned: Vec::new(),
            owned_pins: Vec::new(),
            _lease: lease,
            pool,
        };
        for (pin, reason) in pins {
            let Some(lane) = pin.lane.lock() else { continue };
            // A replay must not be refused over a word that may be padding.
            if reason == Reason::Used && lane.is_private() {
                replayer.foreign_inputs.push(pin);
            }
            replayer.poisoned.extend(lane.guards().poisoned(pin.slot).cloned());
            replayer.owned_pins.extend(WeakBuffer::of(&lane, pin.slot));
        }
        replayer
    }

    /// Launches the graph, after all the work that uses the bytes that it will overwrite.
    ///
    /// The `copies` into those bytes are made first. Before any other replay can begin, `then` is called
    /// with the number of this run.
    #[inline]
    pub(crate) fn replay<T>(
        &self,
        stream: &Stream,
        copies: &[Transfer],
        then: impl FnOnce(&mut LockedPool, u64) -> T,
    ) -> Result<T> {
        let shared = self.pool.shared();
        shared.device().check_stream(stream)?;
        stream.refuse_capture("replay a graph")?;
        shared.guard_log().poll()?;
        let _no_new_sleep = shared.sleep_barrier().enter();
        if shared.sleep_barrier().has_sleepers() {
            self.refuse_asleep()?;
        }
        for poisoned in &self.poisoned {
            wait_for_poison(stream, poisoned)?;
        }
        self.use_foreign_inputs(stream)?;

        let mut last_end = self.pool.lock_replay_order();
        self.begin_run(stream, &mut last_end)?;
        let launched = stream.copy(copies).and_then(|()| self.raw.launch_pooled(stream));
        if stream.key().is_per_thread() {
            *last_end = stream.fence().ok();
        }

        let mut lane = self.pool.lock();
        let overwrites = lane.pool_mut().overwrites_mut();
        launched.inspect_err(|_| overwrites.replay_failed(&self.writer))?;
        let run = overwrites.replayed(&self.writer);
        Ok(then(&mut LockedPool::new(lane), run))
    }

    /// Fails if the graph's pool is asleep, or that of any block that it has pinned.
    fn refuse_asleep(&self) -> Result<()> {
        let lanes = self.pins.iter().map(|pin| pin.lane).chain([self.pool.lane()]);
        lanes.filter_map(LaneRef::lock).try_for_each(|lane| lane.refuse_asleep())
    }

    #[inline]
    fn use_foreign_inputs(&self, stream: &Stream) -> Result<()> {
        for input in &self.foreign_inputs {
            let Some(mut lane) = input.lane.lock() else { continue };
            lane.refuse_discarded(lane.memory().id(input.slot), None)?;
            lane.use_output(input.slot, stream, Some(self.name()))?;
        }
        Ok(())
    }

    /// Checks the inputs in the graph's own pool, and makes `stream` wait for its turn.
    #[inline]
    fn begin_run(&self, stream: &Stream, last_end: &mut Option<Fence>) -> Result<()> {
        let mut lane = self.pool.lock();
        if lane.pool().is_warming_up() {
            lane.refuse_recording()?;
        }
        for (&id, input) in &self.inputs {
            lane.refuse_discarded(id, Some(input))?;
            lane.pool_mut().check_written(input, Some(self.name()))?;
        }
        lane.pool_mut().order_mut().begin_run(stream, last_end)
    }

    /// Leaves the checking of these inputs to the caller.
    pub(crate) fn stop_checking(&mut self, inputs: impl Iterator<Item = BlockId>) {
        for input in inputs {
            self.inputs.remove(&input);
        }
    }

    /// Whether the earlier outputs that the graph reads still have an owner, and the bytes that it expects.
    #[inline]
    pub(crate) fn inputs_are_intact(&self) -> bool {
        if self.inputs.is_empty() {
            return true;
        }
        let mut lane = self.pool.lock();
        let PoolParts { memory, pool, .. } = lane.parts();
        let mut inputs = self.inputs.iter();
        inputs.all(|(&id, input)| {
            memory.owned(id).is_some() && pool.check_written(input, None).is_ok()
        })
    }

    /// Whether an outside block that the graph uses has lost its last owner since the capture.
    pub(crate) fn has_lost_an_input(&self) -> bool {
        !self.owned_pins.iter().all(WeakBuffer::is_alive)
    }

    /// The outside blocks that the graph keeps, largest first.
    pub(crate) fn pins(&self) -> Vec<Pinned> {
        let mut symbols = Symbols::default();
        let describe = |pin: &BlockRef| {
            let lane = pin.lane.lock()?;
            let block = lane.memory().copy_of(pin.slot);
            let pool = lane.name().to_owned();
            let dropped = lane.memory()[pin.slot].owners == 0;
            drop(lane);
            Some(Pinned { block: symbols.block(block), pool, dropped })
        };
        let mut pins: Vec<_> = self.pins.iter().filter_map(describe).collect();
        pins.sort_by_key(|pin| (Reverse(pin.block.bytes), pin.block.address));
        pins
    }

    pub(crate) fn is_pinning(&self, buffer: &Buffer) -> bool {
        buffer.block().is_some_and(|block| self.pins.contains(&block))
    }

    /// The bytes of the pool that each replay overwrites.
    pub(crate) fn writes(&self) -> &RangeSet<u64> {
        self.writer.writes()
    }

    pub(crate) fn written_bytes(&self) -> u64 {
        self.writes().iter().map(|span| span.end - span.start).sum()
    }

    pub(crate) fn nodes(&self) -> usize {
        self.raw.nodes()
    }

    #[inline]
    pub(crate) fn name(&self) -> &str {
        self.writer.name()
    }
}

/// Orders the work that is about to be queued on `stream` as if it were the pool's next run.
pub(crate) fn order_after_last_run(pool: &PoolHandle, stream: &Stream) -> Result<()> {
    pool.shared().device().check_stream(stream)?;
    stream.refuse_capture("replay a graph")?;
    let mut last_end = pool.lock_replay_order();
    pool.lock().pool_mut().order_mut().begin_run(stream, &mut last_end)
}
