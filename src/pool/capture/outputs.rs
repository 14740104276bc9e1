//! Looking at a pool's outputs and making handles to them, without touching its heaps. Trees do this.

use std::ops::Range;

use crate::pool::buffer::Buffer;
use crate::pool::engine::PoolHandle;
use crate::pool::lane::{PoolLane, PoolParts};
use crate::pool::memory::{BlockId, Request};

/// Where each replay of a graph puts one of its outputs.
#[derive(Clone)]
pub(crate) struct OutputPlace {
    pub span: Range<u64>,
    arena: usize,
    request: Request,
}

/// Dropping one of the pool's buffers while this lives would deadlock.
pub(crate) struct LockedPool(PoolLane);

impl LockedPool {
    #[inline]
    pub(super) fn new(lane: PoolLane) -> Self {
        Self(lane)
    }

    #[inline]
    pub(in crate::pool) fn of(pool: &PoolHandle) -> Self {
        Self(pool.lock())
    }

    /// The block of `buffer`, if it is in this pool.
    #[inline]
    pub(crate) fn id(&self, buffer: &Buffer) -> Option<BlockId> {
        let block = buffer.block().filter(|block| block.lane == self.0.this())?;
        Some(self.0.memory().id(block.slot))
    }

    /// How many owners the block has.
    #[inline]
    pub(crate) fn owners(&self, id: BlockId) -> u64 {
        self.0.memory().owned(id).map_or(0, |block| block.owners)
    }

    /// The run whose result an owned block is, or `None` if the block has only been captured.
    #[inline]
    pub(crate) fn run(&self, id: BlockId) -> Option<u64> {
        self.0.pool().overwrites().run_of(id.slot)
    }

    /// The number of the pool's latest run.
    pub(crate) fn last_run(&self) -> u64 {
        self.0.pool().overwrites().runs()
    }

    /// Ties a block that has just been replayed to that one run.
    pub(crate) fn set_run(&mut self, id: BlockId, run: u64) {
        self.0.pool_mut().overwrites_mut().written_once(id.slot, run);
    }

    /// Where an owned block is.
    pub(crate) fn place(&self, id: BlockId) -> OutputPlace {
        let block = &self.0.memory()[id.slot];
        OutputPlace { span: block.span(), arena: id.slot.arena(), request: block.request() }
    }

    /// Makes a transient block for what `run` has written at `place`. The block has one owner, which is
    /// still to be given its [`handle`](Self::handle).
    #[inline]
    pub(crate) fn add_output(&mut self, place: &OutputPlace, run: u64) -> BlockId {
        let PoolParts { memory, pool, .. } = self.0.parts();
        let slot = memory.add_transient(place.arena, place.span.start, place.request);
        pool.overwrites_mut().written_once(slot, run);
        memory.id(slot)
    }

    /// Another handle to an owned block, for `len` bytes from `address`.
    #[inline]
    pub(crate) fn share(&mut self, id: BlockId, address: u64, len: usize) -> Buffer {
        self.0.memory_mut().add_owner(id.slot);
        self.handle(id, address, len)
    }

    /// The handle for an owner that has been counted already.
    #[inline]
    pub(crate) fn handle(&self, id: BlockId, address: u64, len: usize) -> Buffer {
        Buffer::new(Some((self.0.block_ref(id.slot), address)), len)
    }
}
