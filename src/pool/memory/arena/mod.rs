//! A heap whose free spans are all backed by device memory.

mod chunks;
mod gaps;
mod mapper;

use std::ops::Range;

pub(crate) use chunks::Chunk;
use chunks::Chunks;
use gaps::Gaps;
pub use mapper::MapEvent;
pub(crate) use mapper::{MapCallback, Mapper};

use super::LaneCounters;
use crate::device::{Device, DeviceResult, PAGE};
use crate::heap::{Heap, NodeId};
use crate::pool::options::Backing;

const MAX_CHUNK: u64 = 32 << 20;

/// A quick search looks at all of an arena's gaps if it has no more than this many.
const FEW_GAPS: usize = 48;

/// How hard to look for the cheapest growth.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Search {
    /// Among a bounded number of likely gaps.
    Quick,
    Thorough,
}

/// How much an arena takes from the device at a time.
#[derive(Clone, Copy)]
pub(crate) struct Pace {
    /// The length of a new region of addresses.
    region: u64,
    /// The most memory in one mapping.
    chunk: u64,
}

impl Pace {
    /// Larger chunks are quicker to map. But a chunk is released whole or not at all, so each hole can
    /// strand most of two chunks, and that must be little beside the `ceiling` on all memory.
    pub(crate) fn new(region: u64, ceiling: u64) -> Self {
        Self { region, chunk: (ceiling / 1024 / PAGE * PAGE).clamp(PAGE, MAX_CHUNK) }
    }

    /// The length of a growable block's next chunk, after `backed` bytes of others. A shrink cannot release part
    /// of a chunk, so each is small beside what comes before it.
    pub(crate) fn chunk_after(self, backed: u64) -> u64 {
        (backed / 16 / PAGE * PAGE).clamp(PAGE, self.chunk)
    }

    /// The pace for one huge block of `bytes`, which has eight coarse chunks to itself. The page that it may
    /// share with the next block is left over for a fine one.
    pub(crate) fn coarse(self, bytes: u64) -> Self {
        Self { chunk: ((bytes - PAGE) / 8 / PAGE * PAGE).max(self.chunk), ..self }
    }
}

/// Addresses that have no chunk are *gaps*, which the heap counts as used. So allocation never has to
/// ask whether a span is backed.
///
/// ```text
/// gaps and chunks tile the heap's regions        no two gaps are neighbours
/// ```
pub(super) struct Arena {
    pub heap: Heap,
    pub chunks: Chunks,
    backing: Backing,
    gaps: Gaps,
    /// The ranges of addresses that have been reserved, oldest first. Segments are not listed.
    regions: Vec<Range<u64>>,
}

/// A way to add backed memory to an arena.
#[derive(Clone, Copy)]
pub(crate) struct Growth {
    /// The gap to back a part of, or `None` for a new region.
    gap: Option<NodeId>,
    /// How far into the gap that part starts.
    skip: u64,
    pub bytes: u64,
    /// The most that `bytes` could be.
    room: u64,
}

impl Growth {
    /// The same growth, made up to `bytes` as far as one chunk and its gap allow.
    ///
    /// Each mapping costs the same whatever its size, so an arena that is filling up takes more than it needs.
    pub(crate) fn ahead(self, bytes: u64, pace: Pace) -> Self {
        let ahead = bytes.min(pace.chunk).min(self.room) / PAGE * PAGE;
        Self { bytes: self.bytes.max(ahead), ..self }
    }
}

/// What a growth has added to an arena. Even one that fails may add something.
#[derive(Default)]
pub(crate) struct Grown {
    /// A new region or segment, which the caller must enter in the directory.
    pub region: Option<Range<u64>>,
    pub backed: Option<Range<u64>>,
}

impl Arena {
    pub(super) fn new(backing: Backing) -> Self {
        Self {
            heap: Heap::new(),
            chunks: Chunks::default(),
            backing,
            gaps: Gaps::default(),
            regions: Vec::new(),
        }
    }

    pub(super) fn backing(&self) -> Backing {
        self.backing
    }

    pub(super) fn first_region(&self) -> Option<Range<u64>> {
        self.regions.first().cloned()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.gaps.is_empty() && self.chunks.is_empty()
    }

    pub(super) fn gaps(&self) -> impl ExactSizeIterator<Item = NodeId> {
        self.gaps.iter()
    }

    /// Adds a region of at least `len` addresses, and returns the gap that covers it.
    pub(super) fn reserve(&mut self, device: &Device, len: u64) -> DeviceResult<NodeId> {
        let span = device.reserve(len.next_multiple_of(PAGE))?;
        let gap = self.heap.add_region(span.clone());
        self.gaps.insert(gap, span.clone());
        self.regions.push(span);
        Ok(gap)
    }

    /// The cheapest way to get a free span of `len` bytes, when the heap has none.
    pub(super) fn growth_for(&self, len: u64, search: Search) -> Growth {
        let in_gap = |gap: NodeId| {
            let [free_below, free_above] = self.heap.free_beside(gap);
            let span = self.heap.span(gap);
            let room = span.end - span.start;
            let missing = len.saturating_sub(free_below).max(1);
            let bytes = missing.next_multiple_of(PAGE).min(room);
            (missing <= room + free_above).then_some(Growth {
                gap: Some(gap),
                skip: 0,
                bytes,
                room,
            })
        };
        let bytes = |growth: &Growth| growth.bytes;
        let cheapest = if search == Search::Thorough || self.gaps().len() <= FEW_GAPS {
            self.gaps().filter_map(in_gap).min_by_key(bytes)
        } else {
            self.gaps.likely_for(len, FEW_GAPS / 3).filter_map(in_gap).min_by_key(bytes)
        };
        cheapest.unwrap_or(Growth {
            gap: None,
            skip: 0,
            bytes: len.next_multiple_of(PAGE),
            room: 0,
        })
    }

    /// The way to back exactly `pages`, if they lie in one gap.
    pub(super) fn growth_at(&self, pages: Range<u64>) -> Option<Growth> {
        let gap = self.gaps.last_from(pages.start)?;
        let start = self.heap.span(gap).start;
        let growth = Growth {
            gap: Some(gap),
            skip: pages.start - start,
            bytes: pages.end - pages.start,
            room: 0,
        };
        (pages.end <= self.heap.span(gap).end).then_some(growth)
    }

    /// Carries out `growth`, and notes in `grown` how far that got.
    pub(super) fn grow(
        &mut self,
        mapper: &Mapper,
        counters: &LaneCounters,
        growth: Growth,
        pace: Pace,
        grown: &mut Grown,
    ) -> DeviceResult<()> {
        if self.backing == Backing::Segments {
            let span = mapper.allocate_segment(growth.bytes)?;
            let node = self.heap.add_region(span.clone());
            self.heap.free(node);
            self.chunks.mapped(span.clone(), counters);
            *grown = Grown { region: Some(span.clone()), backed: Some(span) };
            return Ok(());
        }
        let gap = match growth.gap {
            Some(gap) => gap,
            None => {
                let gap = self.reserve(mapper.device(), pace.region.max(growth.bytes))?;
                grown.region = Some(self.heap.span(gap));
                gap
            }
        };
        let start = self.heap.span(gap).start + growth.skip;
        let (mapped, result) = map_all_or_none(mapper, start..start + growth.bytes, pace.chunk);
        if let Some(last) = mapped.last() {
            self.fill_gap(gap, start..last.end);
            grown.backed = Some(start..last.end);
        }
        for chunk in mapped {
            self.chunks.mapped(chunk, counters);
        }
        result
    }

    /// Adds a chunk that the caller has mapped in a gap.
    pub(super) fn adopt_chunk(&mut self, span: Range<u64>, counters: &LaneCounters) {
        if let Some(gap) = self.gaps.last_from(span.start) {
            self.fill_gap(gap, span.clone());
            self.chunks.mapped(span, counters);
        }
    }

    /// Turns `part` of a gap into a free span.
    fn fill_gap(&mut self, gap: NodeId, part: Range<u64>) {
        let whole = self.heap.span(gap);
        let node = if part.start == whole.start {
            self.gaps.remove(whole.start);
            gap
        } else {
            self.gaps.insert(gap, whole.start..part.start);
            self.heap.split(gap, part.start - whole.start)
        };
        if part.end < whole.end {
            let rest = self.heap.split(node, part.end - part.start);
            self.note_gap(rest);
        }
        // The span below may be the free one that moves up as blocks are cut from it.
        if let Some(block) = self.heap.below(node).and_then(|below| self.heap.below(below)) {
            self.heap.add_signpost(block);
        }
        self.heap.free(node);
    }

    /// Takes chunks that are wholly free out of the heap, until they make up `wanted` bytes, and counts
    /// `wanted` down. The caller must either release each one or free it again.
    pub(super) fn withdraw(
        &mut self,
        wanted: &mut u64,
        must_stay: impl Fn(&Chunk) -> bool,
    ) -> Vec<(NodeId, Chunk)> {
        let mut withdrawn = Vec::new();
        for node in self.heap.free_spans(PAGE).collect::<Vec<_>>() {
            let free = self.heap.span(node);
            // Chunks are taken from the top down, so `node` goes on naming what is left below them.
            for chunk in self.chunks.touching(free.clone()) {
                let is_free = free.start <= chunk.span.start && chunk.span.end <= free.end;
                if *wanted > 0 && is_free && !must_stay(chunk) {
                    *wanted = wanted.saturating_sub(chunk.len());
                    let taken = self.heap.allocate_at(node, chunk.span.clone());
                    withdrawn.push((taken, chunk.clone()));
                }
            }
        }
        withdrawn
    }

    /// Notes that a withdrawn chunk has been given back to the device.
    pub(super) fn released(&mut self, node: NodeId, counters: &LaneCounters) {
        self.chunks.remove(self.heap.span(node).start, counters);
        match self.backing {
            Backing::Virtual => self.add_gap(node),
            Backing::Segments => self.heap.remove_region(node),
        }
    }

    /// Makes a used span a gap, and joins it to the gaps beside it.
    fn add_gap(&mut self, node: NodeId) {
        let span = self.heap.span(node);
        if let Some(above) = self.gaps.starting_at(span.end)
            && self.heap.below(above) == Some(node)
        {
            self.gaps.remove(span.end);
            self.heap.join(node, above);
        }
        match self.heap.below(node) {
            Some(below) if self.gaps.starting_at(self.heap.span(below).start).is_some() => {
                self.heap.join(below, node);
                self.note_gap(below);
            }
            _ => self.note_gap(node),
        }
    }

    fn note_gap(&mut self, gap: NodeId) {
        self.gaps.insert(gap, self.heap.span(gap));
        if self.heap.is_highest(gap) {
            self.heap.set_frontier(gap);
        }
    }

    /// The regions that have no chunk left.
    pub(super) fn empty_regions(&self) -> impl Iterator<Item = Range<u64>> {
        self.gaps().filter(|&gap| self.heap.is_region(gap)).map(|gap| self.heap.span(gap))
    }

    /// Notes that an empty region's addresses have been given back, if it was this arena's.
    pub(super) fn forget_region(&mut self, region: &Range<u64>) {
        if let Some(gap) = self.gaps.remove(region.start) {
            self.regions.retain(|other| other != region);
            self.heap.remove_region(gap);
            self.heap.forget_signposts();
        }
    }
}

/// Maps `span` in chunks, and returns those that are mapped in the end. After a failure, those are
/// only the ones that could not be unmapped again.
fn map_all_or_none(
    mapper: &Mapper,
    span: Range<u64>,
    chunk_len: u64,
) -> (Vec<Range<u64>>, DeviceResult<()>) {
    let mut mapped = Vec::new();
    let result = span.clone().step_by(chunk_len as usize).try_for_each(|start| {
        let chunk = start..span.end.min(start + chunk_len);
        mapper.map(chunk.clone()).map(|()| mapped.push(chunk))
    });
    if result.is_err() {
        while mapped.pop_if(|chunk| mapper.undo_map(chunk.clone()).is_ok()).is_some() {}
    }
    (mapped, result)
}
