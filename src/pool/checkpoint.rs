//! Checkpoints: choosing which outputs have their bytes to themselves.
//!
//! A restore copies no bytes and ends no handle. It moves outputs between *held*, where later captures
//! avoid them, and *transient*, where those may reuse them and each use is checked.

use std::fmt;

use super::lane::{Block, BlockId, Lane, LaneRef, Slot};
use super::ledger::Tally;
use super::{Pool, leak_check, reclaim};
use crate::device::Patience;
use crate::{Error, Result};

/// The blocks that were live in a pool at one moment. It keeps none of them alive.
#[derive(Clone)]
pub struct Checkpoint {
    lane: LaneRef,
    blocks: Vec<BlockId>,
}

impl Pool {
    /// Notes which of the pool's blocks are live, so that [`restore`](Self::restore) can return to that.
    pub fn checkpoint(&self) -> Result<Checkpoint> {
        let lane = self.lane();
        lane.refuse_recording()?;
        let mut blocks = Vec::with_capacity(lane.addresses.len());
        lane.for_each_live(|slot, block| blocks.push(BlockId { slot, serial: block.serial }));
        Ok(Checkpoint { lane: lane.this, blocks })
    }

    /// Makes the live blocks those of `checkpoint` that still have an owner, so that the next capture
    /// can follow the graphs that came before it and overlay those that came after.
    ///
    /// Every other output becomes transient: its handles stay, and work until a replay overwrites it.
    /// Raw addresses and the outputs of attached captures cannot be checked in that way, so they stay
    /// live, and it is an [`Error::RestoreConflict`] if one is in the way. A block that is nobody's
    /// output is an [`Error::Leak`]. A restore that fails changes nothing.
    ///
    /// ```
    /// # let alloc = graphpool::Allocator::for_device(0)?;
    /// # let (stream, pool) = (alloc.device().new_stream()?, alloc.private_pool());
    /// let (_trunk, _features) = pool.capture(&stream, |_| alloc.allocate(4096, &stream))?;
    /// let fork = pool.checkpoint()?;
    /// let (_left, a) = pool.capture(&stream, |_| alloc.allocate(4096, &stream))?;
    /// pool.restore(&fork)?;
    /// let (_right, b) = pool.capture(&stream, |_| alloc.allocate(4096, &stream))?;
    /// assert_eq!(a.address(), b.address());
    /// # Ok::<(), graphpool::Error>(())
    /// ```
    pub fn restore(&self, checkpoint: &Checkpoint) -> Result<()> {
        if checkpoint.lane != self.0.lane {
            return Err(Error::ForeignCheckpoint);
        }
        self.hold_only(&checkpoint.blocks).map(drop)
    }

    /// Restores the checkpoint that lists `blocks`, and says whether that changed anything.
    pub(crate) fn hold_only(&self, blocks: &[BlockId]) -> Result<bool> {
        self.lane().refuse_recording()?;
        reclaim::finish_frees(self.0.lane, Patience::Endless)?;
        let mut lane = leak_check::check_claimed(self.lane())?;
        lane.refuse_recording()?;

        let mut wanted = vec![false; lane.blocks.slots()];
        let mut promoted = Vec::with_capacity(blocks.len());
        for &id in blocks {
            if let Some(block) = lane.blocks.owned(id)
                && !std::mem::replace(&mut wanted[id.slot.index()], true)
                && block.transient
            {
                promoted.push((block.address, id.slot));
            }
        }
        let mut demoted = Vec::with_capacity(lane.addresses.len());
        lane.for_each_live(|slot, block| {
            if !wanted[slot.index()] && can_be_transient(block) {
                demoted.push((block.address, slot));
            }
        });

        lane.detach(&demoted);
        if let Err(done) = lane.attach(&mut promoted) {
            lane.detach(&promoted[..done]);
            let undone = lane.attach(&mut demoted);
            debug_assert!(undone.is_ok());
            return Err(Error::RestoreConflict { address: promoted[done].0 });
        }
        lane.account_for(&demoted, &promoted);
        Ok(!demoted.is_empty() || !promoted.is_empty())
    }
}

/// Blocks, each with its address.
type Moved = [(u64, Slot)];

/// A transient block has no address to be freed by, and is only safe if each use is checked.
fn can_be_transient(block: &Block) -> bool {
    block.is_checked() && !block.raw
}

impl Lane {
    /// Lets later captures reuse those of `outputs` that are still owned and can be checked.
    pub(super) fn make_transient(&mut self, outputs: &[BlockId]) {
        let live = |&id: &BlockId| {
            let block = self.blocks.owned(id).filter(|block| can_be_transient(block))?;
            Some((block.address, id.slot))
        };
        let demoted: Vec<_> = outputs.iter().filter_map(live).collect();
        self.detach(&demoted);
        self.account_for(&demoted, &[]);
    }

    /// Goes through the heaps and not the index of addresses: in that order a restore has next to
    /// nothing to sort, and each span that it frees merges with the last.
    fn for_each_live(&self, mut visit: impl FnMut(Slot, &Block)) {
        for (index, arena) in self.arenas.iter().enumerate() {
            let slots = arena.heap.used_spans().map(|node| Slot { arena: index, node });
            slots.for_each(|slot| {
                self.blocks.live_at(slot).into_iter().for_each(|block| visit(slot, block))
            });
        }
    }

    fn detach(&mut self, blocks: &Moved) {
        for &(_, slot) in blocks {
            self.arenas[slot.arena].heap.detach(slot.node);
        }
    }

    /// Gives `blocks` their spans back, lowest first. If one is not free, says how many were.
    fn attach(&mut self, blocks: &mut Moved) -> Result<(), usize> {
        if blocks.is_empty() {
            return Ok(());
        }
        blocks.sort_by_key(|&(address, _)| address);
        // Highest first, so that the next one to look at is the last.
        let mut free = self.arenas.each_ref().map(|arena| {
            let mut free: Vec<_> = arena.heap.free_spans(0).collect();
            free.sort_unstable_by_key(|&node| std::cmp::Reverse(arena.heap.span(node).start));
            free
        });
        for (done, &(_, slot)) in blocks.iter().enumerate() {
            let (heap, free) = (&mut self.arenas[slot.arena].heap, &mut free[slot.arena]);
            let span = self.blocks[slot].span();
            while free.pop_if(|&mut node| heap.span(node).end < span.end).is_some() {}
            let node = free.pop_if(|&mut node| heap.span(node).start <= span.start).ok_or(done)?;
            let taken = heap.allocate_at(node, span);
            heap.attach(slot.node, taken);
            free.extend(heap.free_above(slot.node));
        }
        Ok(())
    }

    /// Does the bookkeeping for blocks whose spans have been moved.
    fn account_for(&mut self, demoted: &Moved, promoted: &Moved) {
        let mut mark = |blocks: &Moved, transient| {
            let mut tally = Tally { blocks: blocks.len() as u64, ..Tally::default() };
            for &(_, slot) in blocks {
                let block = &mut self.blocks[slot];
                // The pool's readers include these.
                block.users.clear();
                block.transient = transient;
                (tally.requested, tally.len) =
                    (tally.requested + block.requested, tally.len + block.len());
            }
            tally
        };
        let (freed, allocated) = (mark(demoted, true), mark(promoted, false));
        self.account.exchanged(freed, allocated);
        if demoted.len() == self.addresses.len() {
            self.addresses.clear();
        } else {
            demoted.iter().for_each(|(address, _)| _ = self.addresses.remove(address));
        }
        self.addresses.extend(promoted.iter().copied());
        let graphs = self.graphs_mut();
        graphs.transient = graphs.transient + demoted.len() - promoted.len();
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoint").field("blocks", &self.blocks.len()).finish()
    }
}
