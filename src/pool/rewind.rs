//! Checkpoints of the address layer, where a restore frees some addresses and allocates others anew.

use std::fmt;

use ahash::AHashSet;

use super::block::{Birth, Request, Slot};
use super::free::disown;
use super::lane::{Lane, LaneRef};
use super::waitlist::add_bound_once;
use super::{Pool, reclaim};
use crate::device::Patience;
use crate::{Error, Result};

/// The addresses that were live in a pool at one moment. It keeps none of them alive.
///
/// This is for a framework that tracks its outputs itself, and frees them while their graphs replay. Before it
/// captures after such a graph, it brings back the blocks that the graph left.
///
/// ```
/// use graphpool::{Allocator, raw};
///
/// let alloc = Allocator::for_device(0)?;
/// let (stream, pool) = (alloc.device().new_stream()?, alloc.private_pool());
/// let scope = raw::Scope::open(&pool, |_| true)?;
/// let output = raw::allocate(&alloc, 4096, &stream)?;
/// drop(scope);
///
/// let checkpoint = raw::Checkpoint::take(&pool)?;
/// raw::free(output)?;
/// assert_eq!(checkpoint.restore(&pool)?.live, [output]);
/// raw::free(output)?;
/// # Ok::<(), graphpool::Error>(())
/// ```
#[derive(Clone)]
pub struct Checkpoint {
    lane: LaneRef,
    blocks: Vec<Saved>,
}

/// All that it takes to make a block again.
#[derive(Clone)]
struct Saved {
    address: u64,
    arena: usize,
    serial: u64,
    request: Request,
    birth: Option<Box<Birth>>,
}

/// What a [restore](Checkpoint::restore) has done. Each list ascends, and an address can be in both.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Restored {
    /// The addresses that it freed. Their holders must not free them again.
    pub freed: Vec<u64>,
    /// The addresses that are now live, each of which is to be freed once.
    pub live: Vec<u64>,
}

impl Checkpoint {
    /// Notes the pool's live addresses, but not their contents. It must have no scope or capture open.
    pub fn take(pool: &Pool) -> Result<Self> {
        let lane = pool.lane();
        lane.refuse_recording()?;
        let mut blocks = Vec::with_capacity(lane.addresses.iter().len());
        lane.for_each_live(|slot, block| {
            let (bytes, site, guarded) = (block.requested, block.site, block.guarded);
            blocks.extend(block.raw.then(|| Saved {
                address: block.address,
                arena: slot.arena(),
                serial: block.serial,
                request: Request { bytes, site, guarded, raw: true, ..Request::new(0) },
                birth: block.birth.clone(),
            }));
        });
        lane.account.update(|stats| stats.raw_checkpoints += 1);
        Ok(Self { lane: lane.this, blocks })
    }

    /// Makes the pool's live addresses those of the checkpoint. It frees the others, and allocates anew those
    /// that have been freed since, with their sizes and stacks. No contents change.
    ///
    /// It is an [`Error::RestoreConflict`] if the bytes of one have been released, or are held by a
    /// [`Buffer`](crate::Buffer), a loan or a graph's pin. A restore that fails changes nothing.
    pub fn restore(&self, pool: &Pool) -> Result<Restored> {
        if self.lane != pool.0.lane {
            return Err(Error::ForeignCheckpoint);
        }
        pool.lane().refuse_recording()?;
        reclaim::finish_frees(self.lane, Patience::Endless)?;
        let mut lane = pool.lane();
        lane.refuse_recording()?;

        let is_live = |saved: &&Saved| {
            let slot = lane.addresses.get(saved.address);
            slot.is_some_and(|slot| lane.blocks[slot].serial == saved.serial)
        };
        let (kept, gone): (Vec<_>, Vec<_>) = self.blocks.iter().partition(is_live);
        let kept: AHashSet<_> = kept.iter().map(|saved| saved.address).collect();
        let later = lane.addresses.iter().filter(|(address, _)| !kept.contains(address));
        let mut later: Vec<_> = later.collect();
        later.sort_unstable_by_key(|&(address, _)| address);
        lane.replace(&later, &gone)?;
        lane.account.update(|stats| stats.raw_restores += 1);
        drop(lane);

        // Each still has the owner that was its address.
        later.iter().for_each(|&(_, slot)| disown(pool.lane(), slot));
        let mut live: Vec<_> = self.blocks.iter().map(|saved| saved.address).collect();
        live.sort_unstable();
        Ok(Restored { freed: later.iter().map(|&(address, _)| address).collect(), live })
    }
}

impl Lane {
    /// Takes their addresses from the blocks in `later`, and makes those in `gone` again, or does neither.
    fn replace(&mut self, later: &[(u64, Slot)], gone: &[&Saved]) -> Result<()> {
        // One that something else holds keeps its bytes.
        let is_unshared = |slot| self.blocks[slot].owners == 1 && self.blocks[slot].pins == 0;
        let mut demoted: Vec<_> =
            later.iter().copied().filter(|&(_, slot)| is_unshared(slot)).collect();
        let slots: Vec<_> = (gone.iter())
            .map(|saved| Slot::new(saved.arena, self.arenas[saved.arena].heap.placeholder()))
            .collect();
        for (saved, &slot) in gone.iter().zip(&slots) {
            self.new_block(slot, saved.address, saved.request);
        }
        let mut promoted: Vec<_> =
            gone.iter().map(|saved| saved.address).zip(slots.clone()).collect();
        if let Err(conflict) = self.exchange(&mut demoted, &mut promoted) {
            for slot in slots {
                self.blocks[slot].owners = 0;
                self.arenas[slot.arena()].heap.remove_region(slot.node());
            }
            return Err(conflict);
        }

        for &(address, slot) in later {
            self.addresses.remove(address);
            self.blocks[slot].raw = false;
        }
        for &(_, slot) in &demoted {
            let block = &mut self.blocks[slot];
            let (birth, users) = (block.birth.take(), std::mem::take(&mut block.users));
            let graphs = self.graphs_mut();
            graphs.unclaimed -= usize::from(birth.as_ref().is_some_and(|birth| !birth.claimed));
            let streams = users.into_iter().chain(birth.map(|birth| birth.stream));
            streams.for_each(|stream| add_bound_once(&mut graphs.readers, stream));
        }
        for (saved, slot) in gone.iter().zip(slots) {
            let block = &mut self.blocks[slot];
            (block.birth, block.epoch) = (saved.birth.clone(), 0);
            block.birth.iter_mut().for_each(|birth| (birth.claimed, birth.writer) = (true, None));
            self.addresses.insert(saved.address, slot);
        }
        self.graphs_mut().transient += promoted.len();
        self.account_for(&demoted, &promoted);
        Ok(())
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoint").field("addresses", &self.blocks.len()).finish()
    }
}
