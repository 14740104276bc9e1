//! Which blocks keep their contents through a sleep, and which have lost them.

use std::sync::atomic::Ordering;

use ahash::AHashMap;
use rangemap::RangeSet;

use super::Buffer;
use super::block::{BlockId, Slot};
use super::lane::Lane;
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
            let serial = lane.blocks[block.slot].serial;
            let mark = lane.marks.0.entry(block.slot).or_default();
            if mark.serial != serial {
                *mark = Mark { serial, ..Mark::default() };
            }
            change(mark);
        }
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
        self.blocks.all().filter(|&(slot, _)| keeps(slot)).map(|(_, block)| block.span()).collect()
    }

    /// Notes that all but those are about to be lost.
    pub(super) fn discard(&mut self) {
        let runs = self.graphs.as_ref().map_or(0, |graphs| graphs.overwrites.runs());
        for (&slot, mark) in &mut self.marks.0 {
            if mark.on_sleep == OnSleep::Discard && mark.serial == self.blocks[slot].serial {
                mark.lost_after = Some(runs);
                self.blocks[slot].disarm();
                self.core.discards.store(true, Ordering::Relaxed);
            }
        }
    }

    /// Fails if the block `id` has been discarded, and not written since.
    #[inline]
    pub(super) fn refuse_discarded(&self, id: BlockId) -> Result<()> {
        let Some(lost_after) = self.mark(id).and_then(|mark| mark.lost_after) else {
            return Ok(());
        };
        let block = &self.blocks[id.slot];
        if block.run == 0 && block.writer().is_some_and(|writer| writer.latest() > lost_after) {
            return Ok(());
        }
        Err(Error::Discarded { bytes: block.requested, site: block.site })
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
        let Err(discarded) = self.refuse_discarded(id) else { return Ok(()) };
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
