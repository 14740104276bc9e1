//! What a lane keeps while it sleeps, and which of its blocks have contents that nobody has written.

use std::collections::hash_map::Entry;
use std::ops::Range;
use std::panic::Location;
use std::sync::Arc;

use ahash::AHashMap;
use rangemap::RangeSet;

use super::{BlockId, Chunk, Memory, Slot};
use crate::Error;
use crate::device::HostCopy;
use crate::pool::options::OnSleep;

#[derive(Default)]
pub(super) struct SleepState {
    asleep: Option<Asleep>,
    /// Unless the lane is [`Asleep::Saved`], this is only pages that are kept for the next sleep.
    copy: HostCopy,
    /// The bytes that were shared with other processes as the contents were saved. Their chunks stay mapped.
    shared: RangeSet<u64>,
    /// A mark outlives its block, because a graph may still read the bytes of an output that has gone.
    /// So an entry may be left from an earlier block in the same slot.
    marks: AHashMap<Slot, Mark>,
}

/// A failure can leave a sleeping lane partly mapped, either on its way to sleep or on its way back.
enum Asleep {
    /// New uses are refused, but the contents are still on the device.
    Falling,
    Saved,
}

struct Mark {
    serial: u64,
    on_sleep: OnSleep,
    missing: Option<Missing>,
}

/// Why a block's contents must not be read.
pub(crate) enum Missing {
    Discarded {
        /// How many runs the block's pool had had at the sleep. A later run may have written it again.
        after_run: u64,
        bytes: u64,
        site: &'static Location<'static>,
    },
    /// The block is persistent, and its first fill was captured into this graph, which has yet to run.
    AwaitsGraph(Arc<str>),
}

impl Missing {
    pub(crate) fn error(&self) -> Error {
        match *self {
            Self::Discarded { bytes, site, .. } => Error::Discarded { bytes, site },
            Self::AwaitsGraph(ref graph) => Error::Unwritten { graph: graph.to_string() },
        }
    }
}

impl SleepState {
    #[inline]
    fn mark(&self, id: BlockId) -> Option<&Mark> {
        self.marks.get(&id.slot).filter(|mark| mark.serial == id.serial)
    }
}

impl Memory {
    #[inline]
    pub(crate) fn is_asleep(&self) -> bool {
        self.sleep.asleep.is_some()
    }

    /// Whether a sleep has begun, but has not yet moved the contents to host memory.
    pub(crate) fn is_falling_asleep(&self) -> bool {
        matches!(self.sleep.asleep, Some(Asleep::Falling))
    }

    /// Whether a sleep has moved the contents to host memory, so that no kernel may touch the blocks.
    pub(crate) fn is_saved(&self) -> bool {
        matches!(self.sleep.asleep, Some(Asleep::Saved))
    }

    /// The lane must be awake.
    pub(crate) fn begin_sleep(&mut self) {
        self.sleep.asleep = Some(Asleep::Falling);
    }

    /// The chunks that a sleep has yet to save, while other processes have the `shared` bytes.
    pub(crate) fn chunks_to_save(&self, shared: &RangeSet<u64>) -> Vec<Range<u64>> {
        let is_unsaved =
            |span: &&Range<u64>| self.is_falling_asleep() || self.sleep.shared.overlaps(span);
        let spans = self.chunks().map(|chunk| &chunk.span).filter(is_unsaved);
        spans.filter(|span| !shared.overlaps(span)).cloned().collect()
    }

    /// The chunks whose pages a sleep gives back.
    pub(crate) fn chunks_that_sleep(&self) -> impl Iterator<Item = &Chunk> {
        self.chunks().filter(|chunk| !self.sleep.shared.overlaps(&chunk.span))
    }

    pub(crate) fn end_sleep(&mut self) {
        self.sleep.asleep = None;
    }

    /// Adds `copy` to what has been saved, which is now all but the chunks under the `shared` bytes.
    pub(crate) fn set_saved(&mut self, copy: HostCopy, shared: RangeSet<u64>) {
        self.sleep.asleep = Some(Asleep::Saved);
        self.sleep.shared = shared;
        self.counters.add_host_copy(copy.bytes() as i64);
        self.sleep.copy.append(copy);
    }

    /// The copy is taken out whenever it is filled, read or released, so that the lane can be unlocked.
    pub(crate) fn replace_host_copy(&mut self, copy: HostCopy) -> HostCopy {
        self.counters.add_host_copy(copy.bytes() as i64 - self.sleep.copy.bytes() as i64);
        std::mem::replace(&mut self.sleep.copy, copy)
    }

    /// Drops what was saved from a chunk that has been released for good.
    pub(super) fn forget_saved(&mut self, chunk: Range<u64>) {
        let bytes = self.sleep.copy.forget(chunk);
        if bytes > 0 {
            self.counters.add_host_copy(-(bytes as i64));
        }
    }

    pub(crate) fn set_on_sleep(&mut self, slot: Slot, on_sleep: OnSleep) {
        self.mark_mut(slot).on_sleep = on_sleep;
    }

    /// Notes that the block has no contents until `graph` has run.
    pub(crate) fn mark_awaiting(&mut self, slot: Slot, graph: Arc<str>) {
        self.mark_mut(slot).missing = Some(Missing::AwaitsGraph(graph));
    }

    /// Makes a block whose contents were missing usable again.
    pub(crate) fn mark_written(&mut self, slot: Slot) {
        if self.missing(self.id(slot)).is_some() {
            self.mark_mut(slot).missing = None;
        }
    }

    fn mark_mut(&mut self, slot: Slot) -> &mut Mark {
        let blank = Mark { serial: self[slot].serial, on_sleep: OnSleep::Keep, missing: None };
        match self.sleep.marks.entry(slot) {
            Entry::Occupied(mark) if mark.get().serial == blank.serial => mark.into_mut(),
            entry => entry.insert_entry(blank).into_mut(),
        }
    }

    /// Why the block's contents must not be read, if there is a reason.
    #[inline]
    pub(crate) fn missing(&self, id: BlockId) -> Option<&Missing> {
        self.sleep.mark(id)?.missing.as_ref()
    }

    /// The bytes that a sleep has to save: those of each `OnSleep::Keep` block, and whatever else graphs
    /// `read` that is not in an `OnSleep::Discard` block.
    pub(crate) fn spans_to_save(&self, read: RangeSet<u64>) -> RangeSet<u64> {
        let (lost, kept): (Vec<_>, Vec<_>) =
            self.reachable().partition(|&(slot, _)| self.is_to_be_discarded(slot));
        let mut spans = read;
        for (_, block) in lost {
            spans.remove(block.span());
        }
        spans.extend(kept.into_iter().map(|(_, block)| block.span()));
        spans
    }

    /// Marks each `OnSleep::Discard` block as lost, and returns those. Call it just before unmapping.
    pub(crate) fn discard(&mut self, after_run: u64) -> Vec<Slot> {
        let mut lost = Vec::new();
        for (&slot, mark) in &mut self.sleep.marks {
            let block = &self.blocks[slot];
            if mark.on_sleep == OnSleep::Discard
                && mark.serial == block.serial
                && block.is_reachable()
            {
                mark.missing = Some(Missing::Discarded {
                    after_run,
                    bytes: block.requested,
                    site: block.site,
                });
                lost.push(slot);
            }
        }
        lost
    }

    fn is_to_be_discarded(&self, slot: Slot) -> bool {
        self.sleep.mark(self.id(slot)).is_some_and(|mark| mark.on_sleep == OnSleep::Discard)
    }
}

#[cfg(test)]
mod tests {
    use super::super::fixtures::{device, memory_of, take};
    use super::*;

    #[test]
    fn a_discarded_block_is_not_saved_even_if_a_graph_reads_it() {
        let mut memory = memory_of(&device(), 1);
        let kept = take(&mut memory, 512);
        let lost = take(&mut memory, 512);
        memory.set_on_sleep(lost, OnSleep::Discard);

        let read = RangeSet::from_iter([memory[lost].span()]);
        assert_eq!(memory.spans_to_save(read), RangeSet::from_iter([memory[kept].span()]));
        assert_eq!(memory.discard(7), [lost]);
        let missing = memory.missing(memory.id(lost));
        assert!(matches!(missing, Some(Missing::Discarded { after_run: 7, .. })));
        memory.mark_written(lost);
        assert!(memory.missing(memory.id(lost)).is_none());
    }

    #[test]
    fn a_mark_outlives_its_block_but_does_not_pass_to_the_next() {
        let mut memory = memory_of(&device(), 1);
        let slot = take(&mut memory, 512);
        let gone = memory.id(slot);
        memory.set_on_sleep(slot, OnSleep::Discard);
        memory.discard(0);
        memory.remove_owner(slot);
        memory.free_at_once(slot);

        assert_eq!(take(&mut memory, 512), slot);
        assert!(memory.missing(gone).is_some());
        assert!(memory.missing(memory.id(slot)).is_none());
        assert_eq!(memory.discard(0), []);
    }
}
