//! Owning and weak handles to a block.

use std::fmt;
use std::num::NonZeroU64;
use std::ops::Range;
use std::panic::Location;
use std::sync::Arc;

use bytemuck::Pod;
use smallvec::SmallVec;

use super::engine::disown;
use super::guards::{CloneId, CloneOrigin};
use super::lane::{Access, BlockRef, BlockUse, Lane, LaneGuard, LaneRef, Shared, Taken};
use super::memory::{BlockId, Extras, Slot};
use super::options::OnSleep;
use crate::device::{Stream, Transfer};
use crate::history::Stack;
use crate::{Error, Result};

/// A shared owner of one block of device memory, or of a [`view`](Self::view) of one. The block is
/// freed when the last clone or view is dropped, which is safe on any thread and at any time.
///
/// The methods that take a stream tell the allocator about that use, and refuse a graph's output that
/// is unwritten or overwritten. Those that queue work make it wait for the output's replay. Otherwise they
/// do not order work between streams: use [`Stream::wait_for`].
///
/// The handle that a capture returns follows every replay of its graph. A clone or a view that is made
/// after a replay belongs to that one, so the next replay makes it an [`Error::Overwritten`] to use.
pub struct Buffer {
    /// `None` if zero bytes were allocated.
    block: Option<BlockRef>,
    address: u64,
    len: usize,
    /// For a clone of a guarded block, the entry that says where the clone was made.
    clone_id: Option<CloneId>,
    /// For a clone of a graph's output, the replay whose result it is.
    run: Option<NonZeroU64>,
}

/// A reference to a [`Buffer`] that does not keep it alive. It never comes back to life, not even
/// when the address is allocated again.
#[derive(Clone)]
pub struct WeakBuffer {
    block: Option<(LaneRef, BlockId)>,
    address: u64,
    len: usize,
    run: Option<NonZeroU64>,
}

impl Buffer {
    /// The handle for an owner that the block has counted already.
    #[inline]
    pub(super) fn new(taken: Option<Taken>, len: usize) -> Self {
        Self {
            block: taken.map(|(block, _)| block),
            address: taken.map_or(0, |(_, address)| address),
            len,
            clone_id: None,
            run: None,
        }
    }

    #[inline]
    pub(super) fn block(&self) -> Option<BlockRef> {
        self.block
    }

    /// Has the handle of a growable block follow its length.
    pub(super) fn set_len(&mut self, len: usize) {
        self.len = len;
    }

    /// Locks the block's lane, if there is a block.
    #[inline]
    pub(super) fn lock(&self) -> Option<(LaneGuard, Slot)> {
        let block = self.block?;
        Some((block.lane.lock()?, block.slot))
    }

    /// The device address, or 0 if no bytes were allocated. This checks and records nothing, so it is
    /// for work on the stream that the buffer was allocated on. For other streams, and for a graph's
    /// outputs, use [`address_on`](Self::address_on).
    #[inline]
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The size that was asked for, in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The device address, for work that is about to be queued on `stream`.
    ///
    /// The bytes are then not reused until `stream` has passed the point at which the buffer is
    /// dropped. If `stream` is capturing into another pool, they stay until that graph has gone.
    ///
    /// For a graph's output this is [`Error::Unwritten`] before the first replay, and
    /// [`Error::Overwritten`] after a replay that reused its bytes. A capturing stream runs nothing, so
    /// there the check is left to each replay of the new graph.
    #[inline]
    pub fn address_on(&self, stream: &Stream) -> Result<u64> {
        self.use_on(stream, Access::Read)?;
        Ok(self.address)
    }

    #[inline]
    fn use_on(&self, stream: &Stream, access: Access) -> Result<()> {
        self.lock().map_or(Ok(()), |(mut lane, slot)| lane.used(slot, stream, self.usage(access)))
    }

    /// A use of all the bytes that this handle covers.
    #[inline]
    pub(super) fn usage(&self, access: Access) -> BlockUse {
        BlockUse { access, address: self.address, len: self.len as u64, run: self.run }
    }

    /// A reference that does not keep the block alive.
    pub fn downgrade(&self) -> WeakBuffer {
        let mut weak = WeakBuffer { block: None, address: self.address, len: self.len, run: None };
        if let Some((lane, slot)) = self.lock() {
            weak.block = Some((lane.this(), lane.memory().id(slot)));
            weak.run = run_of_new_handle(self.run, &lane, slot);
        }
        weak
    }

    /// Another owner of the same block, which covers only the bytes at the offsets in `range`.
    #[track_caller]
    pub fn view(&self, range: Range<usize>) -> Result<Buffer> {
        if range.start > range.end || range.end > self.len {
            return Err(Error::OutOfBounds { range, buffer: self.len });
        }
        let mut view = self.clone();
        view.address += range.start as u64;
        view.len = range.len();
        Ok(view)
    }

    /// Whether the two are clones or views of one block.
    #[inline]
    pub fn shares_block(&self, other: &Buffer) -> bool {
        self.block.is_some() && self.block == other.block
    }

    /// A value that is equal for the clones and views of one block, and can be sorted.
    #[inline]
    pub(crate) fn block_key(&self) -> Option<(u64, Slot)> {
        self.block.map(|block| (block.lane.number(), block.slot))
    }

    /// Whether this handle belongs to one replay of a graph.
    #[inline]
    pub(crate) fn is_of_one_run(&self) -> bool {
        self.run.is_some()
    }

    /// A clone that follows every replay, whichever this handle belongs to.
    #[track_caller]
    pub(crate) fn following(&self) -> Buffer {
        let mut clone = self.clone();
        clone.run = None;
        clone
    }

    /// Whether the block is a private pool's, so that a replay may overwrite it.
    pub(crate) fn is_output(&self) -> bool {
        self.lock().is_some_and(|(lane, _)| lane.is_private())
    }

    /// How many clones and views there are, this one included.
    pub(crate) fn owners(&self) -> Option<u64> {
        self.lock().map(|(lane, slot)| lane.memory()[slot].owners)
    }

    /// Queues setting every byte to `byte`. This can be captured.
    pub fn fill(&self, stream: &Stream, byte: u8) -> Result<()> {
        use_undisturbed(&[self], stream, || match self.span_to_write(stream)? {
            Some(span) => Ok(stream.fill(span, byte)?),
            None => Ok(()),
        })
    }

    /// Queues a copy from `source`, which must be as long. This can be captured.
    pub fn copy_from(&self, stream: &Stream, source: &Buffer) -> Result<()> {
        self.check_len(source.len)?;
        use_undisturbed(&[self, source], stream, || {
            let from = source.address_on(stream)?;
            match self.span_to_write(stream)? {
                Some(to) => Ok(stream.copy(&[Transfer { to, from }])?),
                None => Ok(()),
            }
        })
    }

    /// Waits for `stream`, and copies in `values`, which must be as long. This cannot be captured.
    pub fn write<T: Pod>(&self, stream: &Stream, values: &[T]) -> Result<()> {
        self.check_len(size_of_val(values))?;
        stream.refuse_capture("write from host memory")?;
        use_undisturbed(&[self], stream, || match self.span_to_write(stream)? {
            Some(span) => Ok(stream.upload(span.start, bytemuck::cast_slice(values))?),
            None => Ok(()),
        })
    }

    /// Waits for `stream`, and copies out the contents. This cannot be captured.
    ///
    /// It reports the [`Error::Corruption`] of any work that has run by then.
    pub fn read<T: Pod>(&self, stream: &Stream) -> Result<Vec<T>> {
        let count = self.len.checked_div(size_of::<T>()).unwrap_or(0);
        self.check_len(count * size_of::<T>())?;
        stream.refuse_capture("read into host memory")?;
        let mut values = bytemuck::zeroed_vec(count);
        use_undisturbed(&[self], stream, || match self.address_on(stream)? {
            _ if self.is_empty() => Ok(()),
            address => Ok(stream.download(bytemuck::cast_slice_mut(&mut values), address)?),
        })?;
        if let Some(shared) = self.shared() {
            shared.guard_log().poll()?;
        }
        Ok(values)
    }

    /// Chooses what a sleep does with the block's contents. For a raw address, use
    /// [`raw::share`](crate::raw::share).
    pub fn set_on_sleep(&self, on_sleep: OnSleep) {
        if let Some((mut lane, slot)) = self.lock() {
            lane.memory_mut().set_on_sleep(slot, on_sleep);
        }
    }

    /// Makes a discarded or unwritten block usable, for a kernel or a graph that is about to write it.
    ///
    /// There is no need after filling, writing or copying to all of it, or after a replay of a graph
    /// that does so or whose output it is.
    pub fn mark_written(&self) {
        if let Some((mut lane, slot)) = self.lock() {
            lane.memory_mut().mark_written(slot);
        }
    }

    fn shared(&self) -> Option<Arc<Shared>> {
        self.lock().map(|(lane, _)| lane.shared().clone())
    }

    /// Notes that `stream` is about to write all of the buffer. Returns its span, unless that is empty.
    fn span_to_write(&self, stream: &Stream) -> Result<Option<Range<u64>>> {
        self.use_on(stream, Access::Write)?;
        Ok((!self.is_empty()).then(|| self.span()))
    }

    pub(crate) fn span(&self) -> Range<u64> {
        self.address..self.address + self.len as u64
    }

    pub(crate) fn check_len(&self, other: usize) -> Result<()> {
        if other != self.len {
            return Err(Error::SizeMismatch { buffer: self.len, other });
        }
        Ok(())
    }
}

impl Clone for Buffer {
    #[track_caller]
    fn clone(&self) -> Self {
        let Some((lane, slot)) = self.lock() else { return Self { clone_id: None, ..*self } };
        let run = run_of_new_handle(self.run, &lane, slot);
        Self { clone_id: add_handle(lane, slot), run, ..*self }
    }
}

/// The replay that a new handle belongs to, when it is made from one that belongs to `run`.
#[inline]
fn run_of_new_handle(run: Option<NonZeroU64>, lane: &Lane, slot: Slot) -> Option<NonZeroU64> {
    let latest = lane.private()?.overwrites().latest_replay_of(slot);
    // Code under capture stands for all the replays to come, and not for the present moment.
    run.or_else(|| latest.filter(|_| !lane.shared().routes().is_this_thread_capturing()))
}

/// Runs `body`, which checks `buffers` and then queues work on them, as one step. No sleep and no replay
/// of their pools can begin meanwhile, and `stream` first waits for the replays that have begun.
fn use_undisturbed(
    buffers: &[&Buffer],
    stream: &Stream,
    body: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let mut allocators = SmallVec::<[_; 2]>::new();
    let mut pools = SmallVec::<[_; 2]>::new();
    for (lane, _) in buffers.iter().filter_map(|buffer| buffer.lock()) {
        lane.is_peer_stream(stream)?;
        allocators.push(lane.shared().clone());
        pools.extend(lane.private().map(|pool| (pool.order().lock().clone(), lane.this())));
    }
    allocators.sort_unstable_by_key(|shared| std::ptr::from_ref(shared.sleep_barrier()));
    allocators.dedup_by(|one, other| one.device() == other.device());
    pools.sort_unstable_by_key(|(lock, _)| Arc::as_ptr(lock));
    pools.dedup_by_key(|(_, lane)| *lane);

    let is_eager_output = !pools.is_empty() && stream.runs()?;
    let (_undisturbed, newly_read) = stream.device().despite_captures(|| {
        let no_new_sleep: SmallVec<[_; 2]> =
            allocators.iter().map(|shared| shared.sleep_barrier().enter_among_others()).collect();
        let no_new_run: SmallVec<[_; 2]> =
            pools.iter().map(|(lock, _)| lock.read_among_others()).collect();
        let mut newly_read = SmallVec::<[_; 2]>::new();
        for lane in
            pools.iter().filter(|_| is_eager_output).filter_map(|(_, lane)| lane.lock_pool())
        {
            let order = lane.pool().order();
            order.follow_last_run(stream)?;
            if stream.key().is_per_thread() && !order.has_reader(stream.key()) {
                newly_read.push(lane.this());
            }
        }
        Ok(((no_new_run, no_new_sleep), newly_read))
    })?;
    let result = body();
    // Only this thread can fence its per-thread stream, whatever other threads capture.
    for lane in newly_read {
        if let (Ok(end), Some(mut lane)) = (stream.fence(), lane.lock_pool()) {
            lane.pool_mut().order_mut().end_reading(stream.key(), end);
        }
    }
    result
}

/// Counts a new handle as an owner of the block at `slot`. If the block is guarded, this also notes where
/// the caller is.
#[inline]
#[track_caller]
fn add_handle(mut lane: LaneGuard, slot: Slot) -> Option<CloneId> {
    lane.memory_mut().add_owner(slot);
    if !lane.memory()[slot].extras.has(Extras::GUARD) {
        return None;
    }
    std::hint::cold_path();
    let this = lane.this();
    drop(lane);
    let origin = CloneOrigin { site: Location::caller(), stack: Stack::take() };
    this.lock()?.guards_mut().0.add_clone(slot, origin)
}

impl Drop for Buffer {
    /// This passes on values and not a reference, so that a caller can keep a new buffer in registers.
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(BlockRef { lane, slot }) = self.block {
            remove_handle(lane, slot, self.clone_id);
        }
    }
}

#[inline(never)]
fn remove_handle(lane: LaneRef, slot: Slot, clone_id: Option<CloneId>) {
    let Some(mut lane) = lane.lock() else { return };
    if let Some(clone_id) = clone_id {
        lane.guards_mut().0.remove_clone(slot, clone_id);
    }
    disown(lane, slot);
}

impl WeakBuffer {
    /// A reference to all of the block at `slot`, or `None` if that has no owner.
    pub(super) fn of(lane: &Lane, slot: Slot) -> Option<Self> {
        let id = lane.memory().id(slot);
        let block = lane.memory().owned(id)?;
        let len = block.requested as usize;
        Some(Self { block: Some((lane.this(), id)), address: block.address, len, run: None })
    }

    /// A new owner, if the block still has one. A buffer that has no block never dies.
    #[track_caller]
    pub fn upgrade(&self) -> Option<Buffer> {
        let Some((lane, id)) = self.block else { return Some(Buffer::new(None, 0)) };
        let lane = lane.lock()?;
        lane.memory().owned(id)?;
        let block = Some(lane.block_ref(id.slot));
        let run = run_of_new_handle(self.run, &lane, id.slot);
        let clone_id = add_handle(lane, id.slot);
        Some(Buffer { block, address: self.address, len: self.len, clone_id, run })
    }

    /// Whether `buffer` is the very view that this was made from, given that its block still exists.
    #[inline]
    pub(crate) fn is(&self, buffer: &Buffer) -> bool {
        let block = self.block.map(|(lane, id)| BlockRef { lane, slot: id.slot });
        block == buffer.block && self.address == buffer.address && self.len == buffer.len
    }

    pub(crate) fn is_same_view(&self, other: &Self) -> bool {
        self.block == other.block && self.address == other.address && self.len == other.len
    }

    pub(crate) fn is_alive(&self) -> bool {
        let Some((lane, id)) = self.block else { return true };
        lane.lock().is_some_and(|lane| lane.memory().owned(id).is_some())
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes at {:#x})", self.len, self.address)
    }
}

impl fmt::Debug for WeakBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("WeakBuffer")
    }
}
