//! Checkpoints: choosing which outputs have their bytes to themselves.
//!
//! A restore copies no bytes and ends no handle. It moves outputs between *held*, where later captures
//! avoid them, and *transient*, where those may reuse them and each use is checked.

use std::fmt;

use super::block::{Block, BlockId, Slot};
use super::lane::{Lane, LaneRef};
use super::ledger::Tally;
use super::{Pool, leak_check, reclaim};
use crate::device::Patience;
use crate::snapshot::Action;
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
        let mut blocks = Vec::with_capacity(self.stats().live_blocks as usize);
        lane.for_each_live(|slot, block| blocks.push(BlockId { slot, serial: block.serial }));
        Ok(Checkpoint { lane: lane.this, blocks })
    }

    /// Makes the live blocks those of `checkpoint` that still have an owner, so that the next capture
    /// can follow the graphs that came before it and overlay those that came after.
    ///
    /// Every other output becomes transient: its handles stay, and work until a replay overwrites it.
    /// Raw addresses and the outputs of attached captures cannot be checked in that way, so they stay
    /// live, and it is an [`Error::RestoreConflict`] if one is in the way; [`raw::Checkpoint`](crate::raw::Checkpoint) frees and revives addresses. A block that is nobody's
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
        let mut demoted = Vec::with_capacity(self.stats().live_blocks as usize);
        // A dead output that another pool's graph has pinned must make way too. That graph checks it.
        lane.for_each_block(|slot, block| {
            if !wanted[slot.index()] && can_be_transient(block) {
                demoted.push((block.address, slot));
            }
        });

        lane.exchange(&mut demoted, &mut promoted)?;
        lane.account_for(&demoted, &promoted);
        Ok(!demoted.is_empty() || !promoted.is_empty())
    }
}

/// Blocks, each with its address.
type Moved = [(u64, Slot)];

/// A transient block has no address to be freed by, and is only safe if each use is checked.
fn can_be_transient(block: &Block) -> bool {
    block.checked && !block.raw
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

    /// In order of address, so that a restore has next to nothing to sort.
    #[inline]
    pub(super) fn for_each_live(&self, mut visit: impl FnMut(Slot, &Block)) {
        self.for_each_block(|slot, block| {
            if block.owners > 0 {
                visit(slot, block);
            }
        });
    }

    #[inline]
    fn for_each_block(&self, mut visit: impl FnMut(Slot, &Block)) {
        for (index, arena) in self.arenas.iter().enumerate() {
            arena.heap.for_each_used(|node| {
                let slot = Slot::new(index, node);
                if let Some(block) = self.blocks.at(slot) {
                    visit(slot, block);
                }
            });
        }
    }

    /// Takes their spans from `demoted` and gives `promoted` theirs, or does neither.
    pub(super) fn exchange(&mut self, demoted: &mut Moved, promoted: &mut Moved) -> Result<()> {
        self.detach(demoted);
        self.attach(promoted).map_err(|done| {
            self.detach(&promoted[..done]);
            let undone = self.attach(demoted);
            debug_assert!(undone.is_ok());
            Error::RestoreConflict { address: promoted[done].0 }
        })
    }

    fn detach(&mut self, blocks: &Moved) {
        for run in blocks.chunk_by(|a, b| a.1.arena() == b.1.arena()) {
            self.arenas[run[0].1.arena()].heap.detach(run.iter().map(|(_, slot)| slot.node()));
        }
    }

    /// Gives `blocks` their spans back, once sorted. If one is not free, says how many were.
    fn attach(&mut self, blocks: &mut Moved) -> Result<(), usize> {
        blocks.sort_by_key(|&(address, slot)| (slot.arena(), address));
        let mut done = 0;
        for run in blocks.chunk_by(|a, b| a.1.arena() == b.1.arena()) {
            let spans = run.iter().map(|&(_, slot)| (slot.node(), self.blocks[slot].span()));
            let attached = self.arenas[run[0].1.arena()].heap.attach(spans);
            done += attached;
            if attached < run.len() {
                return Err(done);
            }
        }
        Ok(())
    }

    /// Does the bookkeeping for blocks whose spans have been moved.
    pub(super) fn account_for(&mut self, demoted: &Moved, promoted: &Moved) {
        let mut mark = |blocks: &Moved, transient| {
            let mut tally = Tally::default();
            for &(_, slot) in blocks {
                let block = &mut self.blocks[slot];
                // The pool's readers include these.
                block.users.clear();
                (block.transient, block.pending) = (transient, false);
                if block.owners == 0 {
                    self.account.add_pending(-(block.len() as i64));
                } else {
                    tally.blocks += 1;
                    tally.requested += block.requested;
                    tally.len += block.len();
                }
            }
            tally
        };
        let (freed, allocated) = (mark(demoted, true), mark(promoted, false));
        self.account.exchanged(freed, allocated);
        if self.tape.is_on() {
            self.record_moves(demoted, promoted);
        }
        let graphs = self.graphs_mut();
        graphs.index.take_if(|_| !demoted.is_empty() || !promoted.is_empty());
        graphs.transient = graphs.transient + demoted.len() - promoted.len();
    }

    /// To the history, a block is allocated for as long as it has its bytes to itself.
    fn record_moves(&mut self, demoted: &Moved, promoted: &Moved) {
        for &(_, slot) in demoted {
            if self.blocks[slot].owners > 0 {
                self.record_free(slot, Action::FreeRequested, &[]);
            }
            self.record_free(slot, Action::FreeCompleted, &[]);
        }
        promoted.iter().for_each(|&(_, slot)| self.record_allocation(slot, &[]));
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoint").field("blocks", &self.blocks.len()).finish()
    }
}
