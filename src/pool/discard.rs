//! Which blocks keep their contents through a sleep, and which have lost them.

use std::panic::Location;
use std::sync::atomic::Ordering;

use ahash::AHashMap;
use rangemap::RangeSet;

use super::block::{Block, BlockId, Slot};
use super::lane::Lane;
use super::overwrites::Provenance;
use super::{Buffer, Pool};
use crate::device::CaptureStatus;
use crate::{Error, Result, Stream};

/// What becomes of a block's contents when its pool [sleeps](crate::Pool::sleep).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnSleep {
    /// They wait in host memory.
    #[default]
    Keep,
    /// They are lost, and using the block is an [`Error::Discarded`] until it has been written again.
    Discard,
}

/// The blocks that have ever been marked. An entry may be left from an earlier block in the same slot.
#[derive(Default)]
pub(super) struct Marks(AHashMap<Slot, Mark>);

#[derive(Default)]
struct Mark {
    serial: u64,
    bytes: u64,
    site: Option<&'static Location<'static>>,
    on_sleep: OnSleep,
    /// If its contents have been lost, how many runs its pool had had by then.
    lost_after: Option<u64>,
}

impl Buffer {
    /// Chooses what a sleep does with the block's contents. For a raw address, use [`raw::share`](crate::raw::share).
    pub fn set_on_sleep(&self, on_sleep: OnSleep) {
        self.with_mark(|mark| mark.on_sleep = on_sleep);
    }

    /// Makes a discarded block usable again, for a kernel or a graph that is about to write it.
    ///
    /// There is no need after filling, writing or copying to all of it, or after a replay of the graph whose
    /// output it is.
    pub fn mark_written(&self) {
        self.with_mark(|mark| mark.lost_after = None);
    }

    fn with_mark(&self, change: impl FnOnce(&mut Mark)) {
        if let Some(block) = self.block
            && let Some(mut lane) = block.lane.lock()
        {
            let Block { serial, requested: bytes, site, .. } = lane.blocks[block.slot];
            let mark = lane.marks.0.entry(block.slot).or_default();
            if mark.serial != serial {
                *mark = Mark { serial, bytes, site: Some(site), ..Mark::default() };
            }
            change(mark);
        }
    }
}

impl Pool {
    /// Whether any block of its allocator has ever been discarded.
    #[inline]
    pub(crate) fn may_have_discards(&self) -> bool {
        self.allocator().core().discards.load(Ordering::Relaxed)
    }
}

impl Lane {
    fn mark(&self, id: BlockId) -> Option<&Mark> {
        self.marks.0.get(&id.slot).filter(|mark| mark.serial == id.serial)
    }

    /// The bytes that a sleep has to save.
    pub(super) fn kept(&self) -> RangeSet<u64> {
        let keeps = |slot| {
            self.mark(self.blocks.id(slot)).is_none_or(|mark| mark.on_sleep == OnSleep::Keep)
        };
        let (kept, lost): (Vec<_>, Vec<_>) = self.blocks.all().partition(|&(slot, _)| keeps(slot));
        let records = self.graphs.iter().flat_map(|graphs| graphs.surviving());
        let mut spans: RangeSet<_> =
            records.flat_map(|record| record.reads.iter().cloned()).collect();
        lost.into_iter().for_each(|(_, block)| spans.remove(block.span()));
        spans.extend(kept.into_iter().map(|(_, block)| block.span()));
        spans
    }

    /// Notes that all but those are about to be lost.
    pub(super) fn discard(&mut self) {
        let runs = self.graphs.as_ref().map_or(0, |graphs| graphs.overwrites.runs());
        for (&slot, mark) in &mut self.marks.0 {
            if mark.on_sleep == OnSleep::Discard
                && self.blocks.at(slot).is_some_and(|block| block.serial == mark.serial)
            {
                mark.lost_after = Some(runs);
                self.blocks[slot].disarm();
                self.core.discards.store(true, Ordering::Relaxed);
            }
        }
    }

    /// Fails if the block `id` has been discarded, and not written since. If it may have gone, give it as `output`.
    #[inline]
    pub(super) fn refuse_discarded(&self, id: BlockId, output: Option<&Provenance>) -> Result<()> {
        let Some(Mark { lost_after: Some(run), bytes, site: Some(site), .. }) = self.mark(id)
        else {
            return Ok(());
        };
        let output = output.cloned().or_else(|| self.blocks[id.slot].provenance());
        if output.is_some_and(|output| output.is_rewritten_after(*run)) {
            return Ok(());
        }
        Err(Error::Discarded { bytes: *bytes, site })
    }

    /// Fails unless work on `stream` can have the block at `slot`. If that only writes, `written` says how much.
    #[inline]
    pub(super) fn check_present(
        &mut self,
        slot: Slot,
        stream: &Stream,
        written: Option<u64>,
    ) -> Result<()> {
        self.refuse_asleep()?;
        let id = self.blocks.id(slot);
        let Err(discarded) = self.refuse_discarded(id, None) else { return Ok(()) };
        match written {
            // A capture runs nothing.
            _ if stream.status()? != CaptureStatus::None => {}
            Some(len) if len == self.blocks[slot].requested => {
                self.marks.0.entry(slot).and_modify(|mark| mark.lost_after = None);
            }
            Some(_) => {}
            None => return Err(discarded),
        }
        Ok(())
    }
}
