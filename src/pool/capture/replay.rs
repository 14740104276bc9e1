//! Replaying a pool's graphs: one at a time, and only on inputs that are intact.

use std::cmp::Reverse;
use std::sync::Arc;

use ahash::AHashMap;
use rangemap::RangeSet;

use super::LockedPool;
use super::watched::WatchedInputs;
use crate::Result;
use crate::device::{Fence, RawGraph, Stream, Transfer};
use crate::pool::buffer::{Buffer, WeakBuffer};
use crate::pool::engine::PoolHandle;
use crate::pool::guards::wait_for_poison;
use crate::pool::lane::{BlockRef, BlockUse, LaneRef, Pin, PoolParts, Reason};
use crate::pool::memory::{BlockId, Missing, Symbols};
use crate::pool::private::{Inputs, Lease, PinnedBlock, RunLock, Writer};
use crate::report::{Pinned, Use};
use crate::sync::atomic::AtomicU64;
use crate::sync::atomic::Ordering::Relaxed;

/// The blocks that a graph uses but did not allocate.
#[derive(Default)]
pub(super) struct Links {
    pub inputs: Inputs,
    pub maybe_inputs: Vec<BlockId>,
    pub pins: Vec<(BlockRef, Pin)>,
}

/// Copies that are part of a run, though not of its graph.
#[derive(Default)]
pub(crate) struct Copies {
    pub before: Vec<Transfer>,
    pub after: Vec<Transfer>,
}

/// A graph, and its hold on a pool.
pub(crate) struct Replayer {
    raw: RawGraph,
    writer: Arc<Writer>,
    /// The earlier outputs of the pool that the graph reads.
    inputs: Inputs,
    /// The earlier outputs of the pool that it points into, and may or may not read.
    maybe_inputs: Vec<BlockId>,
    pins: AHashMap<BlockRef, Pin>,
    foreign: ForeignInputs,
    /// For each of `pins` that is guarded, the point at which its poison has been written.
    poisoned: Vec<Arc<Fence>>,
    /// Those of `pins` that can change their length, each with the address that it must reach.
    growables: Vec<(BlockRef, u64)>,
    /// Those of `pins` that had an owner when the capture ended.
    owned_pins: Vec<WeakBuffer>,
    watched: WatchedInputs,
    /// What the device's count of lost contents was when every pin was last found to be written.
    lost_contents: AtomicU64,
    /// This is dropped before the pool, which may be the last thing to hold the allocator.
    _lease: Arc<Lease>,
    pool: Arc<PoolHandle>,
}

/// The outputs of other pools that a graph is known to read.
#[derive(Default)]
struct ForeignInputs {
    blocks: Vec<(BlockRef, BlockUse)>,
    /// The run locks of those pools, in order of address.
    locks: Vec<Arc<RunLock>>,
}

impl Replayer {
    pub(super) fn new(
        pool: Arc<PoolHandle>,
        raw: RawGraph,
        writer: Arc<Writer>,
        lease: Arc<Lease>,
        Links { inputs, maybe_inputs, pins }: Links,
    ) -> Self {
        let mut foreign = ForeignInputs::default();
        let mut poisoned = Vec::new();
        let mut growables = Vec::new();
        let mut owned_pins = Vec::new();
        for &(block, ref pin) in &pins {
            let Some(lane) = block.lane.lock() else { continue };
            // A replay must not be refused over a word that may be padding.
            if let Some(other) = lane.private().filter(|_| pin.reason == Reason::Used) {
                foreign.blocks.push((block, BlockUse { run: pin.run, ..BlockUse::READ }));
                foreign.locks.push(other.order().lock().clone());
            }
            if let Some(reach) = &pin.reach {
                growables.push((block, reach.end(lane.memory()[block.slot].end())));
            } else {
                poisoned.extend(lane.guards().poisoned(block.slot).cloned());
            }
            owned_pins.extend(WeakBuffer::of(&lane, block.slot));
        }
        foreign.locks.sort_unstable_by_key(Arc::as_ptr);
        foreign.locks.dedup_by_key(|lock| Arc::as_ptr(lock));
        Self {
            raw,
            writer,
            inputs,
            maybe_inputs,
            pins: pins.into_iter().collect(),
            foreign,
            poisoned,
            growables,
            owned_pins,
            watched: WatchedInputs::default(),
            lost_contents: AtomicU64::new(0),
            _lease: lease,
            pool,
        }
    }

    /// Launches the graph between its `copies`, after all the work that uses the bytes that it will
    /// overwrite. Before any other replay can begin, `then` is called with the number of this run.
    #[inline]
    pub(crate) fn replay<T>(
        &self,
        stream: &Stream,
        copies: &Copies,
        mut then: impl FnMut(&mut LockedPool, u64) -> T,
    ) -> Result<T> {
        stream.device().despite_captures(|| self.try_replay(stream, copies, &mut then))
    }

    #[inline]
    fn try_replay<T>(
        &self,
        stream: &Stream,
        copies: &Copies,
        then: impl FnOnce(&mut LockedPool, u64) -> T,
    ) -> Result<T> {
        let shared = self.pool.shared();
        shared.device().check_stream(stream)?;
        stream.refuse_capture("replay a graph")?;
        shared.guard_log().poll()?;
        self.watched.check(shared, self.name())?;
        let _no_new_sleep = shared.sleep_barrier().enter();
        if shared.sleep_barrier().has_sleepers() {
            self.refuse_asleep()?;
        }
        for poisoned in &self.poisoned {
            wait_for_poison(stream, poisoned)?;
        }
        self.use_growables(stream)?;

        // The pools that the graph reads from must not replay between their checks and its launch.
        let own_lock = self.pool.run_lock();
        let locks = &self.foreign.locks;
        let split = locks.partition_point(|lock| Arc::as_ptr(lock) < Arc::as_ptr(own_lock));
        let _earlier: Vec<_> = locks[..split].iter().map(|lock| lock.read_among_others()).collect();
        let _own = own_lock.write();
        let _later: Vec<_> = locks[split..].iter().map(|lock| lock.read_among_others()).collect();

        let lost_contents = shared.routes().lost_contents();
        let is_unchecked = lost_contents != self.lost_contents.load(Relaxed);
        let to_be_written = if is_unchecked { self.refuse_missing_contents()? } else { Vec::new() };
        self.use_foreign_inputs(stream)?;
        self.begin_run(stream)?;
        let launched = (stream.copy(&copies.before))
            .and_then(|()| self.raw.launch_pooled(stream))
            .and_then(|()| stream.copy(&copies.after));
        let end = if stream.key().is_per_thread() { stream.fence().ok() } else { None };
        if is_unchecked && launched.is_ok() {
            mark_written(to_be_written);
            self.lost_contents.store(lost_contents, Relaxed);
        }

        let mut lane = self.pool.lock();
        lane.pool_mut().order_mut().end_run(end);
        let overwrites = lane.pool_mut().overwrites_mut();
        launched.inspect_err(|_| overwrites.replay_failed(&self.writer))?;
        let run = overwrites.replayed(&self.writer);
        Ok(then(&mut LockedPool::new(lane), run))
    }

    /// Fails if the graph's pool is asleep, or that of any block that it has pinned.
    fn refuse_asleep(&self) -> Result<()> {
        let lanes = self.pins.keys().map(|block| block.lane).chain([self.pool.lane()]);
        lanes.filter_map(LaneRef::lock).try_for_each(|lane| lane.refuse_asleep())
    }

    /// Fails if a block has shrunk from under the graph. One that has grown may have new poison to wait for.
    #[inline]
    fn use_growables(&self, stream: &Stream) -> Result<()> {
        for &(block, end) in &self.growables {
            let Some(lane) = block.lane.lock() else { continue };
            lane.refuse_shrunk(block.slot, end)?;
            if let Some(poisoned) = lane.guards().poisoned_apart_from(block.slot, stream) {
                wait_for_poison(stream, poisoned)?;
            }
        }
        Ok(())
    }

    /// Fails if the graph may read a block that nobody has written. Returns the blocks that have no
    /// contents now, and will get them from this replay.
    #[cold]
    fn refuse_missing_contents(&self) -> Result<Vec<BlockRef>> {
        let mut to_be_written = Vec::new();
        for (&block, pin) in &self.pins {
            let Some(lane) = block.lane.lock() else { continue };
            let id = lane.memory().id(block.slot);
            match lane.memory().missing(id) {
                None => {}
                Some(_) if pin.overwrites(lane.memory()[block.slot].requested) => {
                    to_be_written.push(block)
                }
                Some(Missing::AwaitsGraph(_)) if pin.is_first_fill() => to_be_written.push(block),
                Some(_) if pin.is_scratch() => {}
                Some(_) => lane.refuse_missing(id, None)?,
            }
        }
        let lane = self.pool.lock();
        self.maybe_inputs.iter().try_for_each(|&id| lane.refuse_missing(id, None))?;
        Ok(to_be_written)
    }

    #[inline]
    fn use_foreign_inputs(&self, stream: &Stream) -> Result<()> {
        let mut followed = None;
        for &(block, usage) in &self.foreign.blocks {
            let Some(mut lane) = block.lane.lock_pool() else { continue };
            lane.use_output(block.slot, stream, usage, Some(self.name()))?;
            if followed.replace(block.lane) != Some(block.lane) {
                lane.pool().order().follow_last_run(stream)?;
            }
        }
        Ok(())
    }

    /// Checks the inputs in the graph's own pool, and makes `stream` wait for its turn.
    #[inline]
    fn begin_run(&self, stream: &Stream) -> Result<()> {
        let mut lane = self.pool.lock();
        if lane.pool().is_warming_up() {
            lane.refuse_recording()?;
        }
        for (&id, input) in &self.inputs {
            lane.refuse_missing(id, Some(input))?;
            lane.pool_mut().check_written(input, Some(self.name()))?;
        }
        lane.pool_mut().order_mut().begin_run(stream)
    }

    /// Leaves the checking of these inputs to the caller.
    pub(crate) fn stop_checking(&mut self, inputs: impl Iterator<Item = BlockId>) {
        for input in inputs {
            self.inputs.remove(&input);
            self.maybe_inputs.retain(|&other| other != input);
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

    /// Has replays fail once a pinned block that `is_input` accepts has lost its last owner.
    pub(crate) fn watch_inputs(&mut self, mut is_input: impl FnMut(Option<&Use>) -> bool) {
        self.watched = WatchedInputs::default();
        for (&block, pin) in &self.pins {
            let first_use = pin.first_use();
            if is_input(first_use.as_ref()) {
                self.watched.add(block, first_use);
            }
        }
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
        let mut pins: Vec<_> = self.pins.keys().filter_map(describe).collect();
        pins.sort_by_key(|pin| (Reverse(pin.block.bytes), pin.block.address));
        pins
    }

    pub(crate) fn is_pinning(&self, buffer: &Buffer) -> bool {
        buffer.block().is_some_and(|block| self.pins.contains_key(&block))
    }

    /// Whether the graph has the address of the block of `buffer`, other than as an input that its caller checks.
    #[inline]
    pub(crate) fn points_into(&self, buffer: &Buffer) -> bool {
        match buffer.block() {
            Some(block) if block.lane == self.pool.lane() => {
                self.inputs.keys().chain(&self.maybe_inputs).any(|input| input.slot == block.slot)
            }
            _ => self.is_pinning(buffer),
        }
    }

    /// About how much host memory this takes, beside the driver's.
    pub(crate) fn host_bytes(&self) -> u64 {
        let pins = self.pins.capacity() * size_of::<(BlockRef, Pin, WeakBuffer, PinnedBlock)>();
        // The pool has the graph's footprint, which is about as long as its writes.
        let spans = 2 * self.writes().len() * size_of::<[u64; 4]>();
        (size_of::<Self>() + pins + spans) as u64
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

fn mark_written(blocks: Vec<BlockRef>) {
    for block in blocks {
        if let Some(mut lane) = block.lane.lock() {
            lane.memory_mut().mark_written(block.slot);
        }
    }
}

/// Orders the work that is about to be queued on `stream` as if it were the pool's next run.
pub(crate) fn order_after_last_run(pool: &PoolHandle, stream: &Stream) -> Result<()> {
    pool.shared().device().check_stream(stream)?;
    stream.refuse_capture("replay a graph")?;
    stream.device().despite_captures(|| {
        let _run = pool.run_lock().write();
        pool.lock().pool_mut().order_mut().begin_run(stream)
    })
}
