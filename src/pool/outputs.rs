//! Handles to outputs that are made without touching the heap, for trees.

use std::ops::Range;

use super::block::{BlockId, BlockRef, Request, Slot};
use super::lane::LaneGuard;
use super::{Buffer, Pool};

/// Where each replay of a graph puts one of its outputs.
#[derive(Clone)]
pub(crate) struct Place {
    pub span: Range<u64>,
    arena: usize,
    request: Request,
}

/// A locked pool. Dropping one of the pool's buffers while this lives would deadlock.
pub(crate) struct Inspector(pub(super) LaneGuard);

impl Pool {
    #[inline]
    pub(crate) fn inspect(&self) -> Inspector {
        Inspector(self.lane())
    }

    /// Whether `buffer` is one of this pool's.
    #[inline]
    pub fn contains(&self, buffer: &Buffer) -> bool {
        buffer.block.is_some_and(|block| block.lane == self.0.lane)
    }

    /// Changes whenever a block that some graph of the device has pinned loses its last owner.
    #[inline]
    pub(crate) fn orphaned_pins(&self) -> u64 {
        self.allocator().core().routes.orphaned_pins()
    }
}

impl Inspector {
    /// The block of `buffer`, if it is in this pool.
    #[inline]
    pub(crate) fn id(&self, buffer: &Buffer) -> Option<BlockId> {
        buffer
            .block
            .filter(|block| block.lane == self.0.this)
            .map(|block| self.0.blocks.id(block.slot))
    }

    /// How many handles the block has.
    #[inline]
    pub(crate) fn owners(&mut self, id: BlockId) -> u64 {
        self.0.blocks.owned(id).map_or(0, |block| block.owners)
    }

    /// The run whose result an owned block is, or 0 if it has only been captured.
    #[inline]
    pub(crate) fn run(&self, id: BlockId) -> u64 {
        self.0.blocks[id.slot].run
    }

    /// The number of the pool's latest run.
    pub(crate) fn last_run(&mut self) -> u64 {
        self.0.graphs_mut().overwrites.runs()
    }

    /// Ties a block that has just been replayed to that one run.
    pub(crate) fn set_run(&mut self, id: BlockId, run: u64) {
        self.0.blocks[id.slot].run = run;
    }

    /// Where an owned block is.
    pub(crate) fn place(&self, id: BlockId) -> Place {
        let block = &self.0.blocks[id.slot];
        Place {
            span: block.span(),
            arena: id.slot.arena(),
            request: Request {
                site: block.site,
                guarded: block.guarded,
                ..Request::new(block.requested as usize)
            },
        }
    }

    /// A new transient block for what `run` wrote at `place`, with one owner that is still to be given
    /// its [`handle`](Self::handle).
    #[inline]
    pub(crate) fn lend(&mut self, place: &Place, run: u64) -> BlockId {
        let lane = &mut *self.0;
        let slot = Slot::new(place.arena, lane.arenas[place.arena].heap.placeholder());
        let block = lane.new_block(slot, place.span.start, place.request);
        (block.transient, block.checked, block.run) = (true, true, run);
        let id = BlockId { slot, serial: block.serial };
        lane.graphs_mut().transient += 1;
        id
    }

    /// Another handle to an owned block, for `len` bytes from `address`.
    #[inline]
    pub(crate) fn share(&mut self, id: BlockId, address: u64, len: usize) -> Buffer {
        self.0.blocks[id.slot].owners += 1;
        self.handle(id, address, len)
    }

    /// The handle for an owner that has been counted already.
    #[inline]
    pub(crate) fn handle(&self, id: BlockId, address: u64, len: usize) -> Buffer {
        Buffer::new(Some((BlockRef { lane: self.0.this, slot: id.slot }, address)), len)
    }
}
