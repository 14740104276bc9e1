//! A heap whose free spans are all backed by device memory.

use std::collections::BTreeMap;
use std::ops::Range;

use super::directory;
use super::lane::LaneRef;
use crate::device::{Device, DeviceResult, PAGE};
use crate::heap::{Heap, NodeId};
use crate::snapshot::Action;

const MAX_CHUNK: u64 = 32 << 20;

/// How much an arena takes at a time.
#[derive(Clone, Copy)]
pub(super) struct Pace {
    /// Of addresses.
    pub region: u64,
    /// Of memory, in one mapping.
    chunk: u64,
}

impl Pace {
    /// Larger chunks are quicker to map. But a chunk is released whole or not at all, so each hole can strand
    /// most of two, and that must be little beside the `ceiling` on all memory.
    pub(super) fn new(region: u64, ceiling: u64) -> Self {
        Self { region, chunk: (ceiling / 1024 / PAGE * PAGE).clamp(PAGE, MAX_CHUNK) }
    }
}

/// Where a pool's memory comes from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backing {
    /// A large range of addresses, backed as needed, so that free blocks always merge. A device
    /// with no virtual memory support uses segments instead.
    #[default]
    Virtual,
    /// Separate `cuMemAlloc` segments, as legacy IPC needs. Blocks never span segments, so sizes
    /// that keep growing waste memory.
    Segments,
}

impl Backing {
    /// The events for memory that is taken, and for memory that is given back.
    pub(super) fn actions(self) -> [Action; 2] {
        match self {
            Self::Virtual => [Action::SegmentMap, Action::SegmentUnmap],
            Self::Segments => [Action::SegmentAlloc, Action::SegmentFree],
        }
    }

    /// Gives one chunk back to the device.
    pub(super) fn release(self, device: &Device, chunk: Range<u64>) -> DeviceResult<()> {
        match self {
            Self::Virtual => device.unmap(chunk),
            Self::Segments => directory::remove(chunk, |segment| device.free_segment(segment)),
        }
    }
}

/// The addresses that are not backed are *gaps*, which the heap counts as used. So allocation never
/// has to ask whether a span is backed.
///
/// ```text
/// gaps and chunks tile the heap's regions        no two gaps are neighbours
/// ```
pub(super) struct Arena {
    pub heap: Heap,
    backing: Backing,
    /// By start.
    gaps: BTreeMap<u64, NodeId>,
    /// By start.
    chunks: BTreeMap<u64, Chunk>,
    /// Oldest first. Segments are not listed.
    regions: Vec<Range<u64>>,
}

/// One mapping, or one segment.
struct Chunk {
    end: u64,
    /// How many spans of surviving graphs' footprints touch it.
    holds: usize,
}

/// The cheapest way to make room for a block.
#[derive(Clone, Copy)]
pub(super) struct Growth {
    /// The gap to back part of, or `None` for a new region.
    gap: Option<NodeId>,
    /// How far into it.
    skip: u64,
    pub bytes: u64,
}

impl Arena {
    pub(super) fn new(backing: Backing) -> Self {
        Self {
            heap: Heap::new(),
            backing,
            gaps: BTreeMap::new(),
            chunks: BTreeMap::new(),
            regions: Vec::new(),
        }
    }

    pub(super) fn backing(&self) -> Backing {
        self.backing
    }

    pub(super) fn first_region(&self) -> Option<Range<u64>> {
        self.regions.first().cloned()
    }

    /// The first region, which is made `len` long if there is none.
    pub(super) fn reserve_first(
        &mut self,
        device: &Device,
        lane: LaneRef,
        len: u64,
    ) -> DeviceResult<Range<u64>> {
        if self.regions.is_empty() {
            self.reserve(device, lane, len)?;
        }
        Ok(self.regions[0].clone())
    }

    /// Adds a region, and returns the gap that covers it.
    fn reserve(&mut self, device: &Device, lane: LaneRef, len: u64) -> DeviceResult<NodeId> {
        let span = device.reserve(len.next_multiple_of(PAGE))?;
        directory::insert(span.clone(), lane);
        self.regions.push(span.clone());
        Ok(*self.gaps.entry(span.start).or_insert(self.heap.add_region(span)))
    }

    /// By address, each with whether a graph holds it.
    pub(super) fn chunks(&self) -> impl Iterator<Item = (Range<u64>, bool)> {
        self.chunks.iter().map(|(&start, chunk)| (start..chunk.end, chunk.holds > 0))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.gaps.is_empty() && self.chunks.is_empty()
    }

    /// How to get a free span of `len` bytes, when the heap has none.
    pub(super) fn growth_for(&self, len: u64) -> Growth {
        let in_gap = |&gap: &NodeId| {
            let ([below, above], span) = (self.heap.free_beside(gap), self.heap.span(gap));
            let (room, missing) = (span.end - span.start, len.saturating_sub(below).max(1));
            let bytes = missing.next_multiple_of(PAGE).min(room);
            (missing <= room + above).then_some(Growth { gap: Some(gap), skip: 0, bytes })
        };
        let cheapest = self.gaps.values().filter_map(in_gap).min_by_key(|growth| growth.bytes);
        cheapest.unwrap_or(Growth { gap: None, skip: 0, bytes: len.next_multiple_of(PAGE) })
    }

    /// How to back exactly `pages`, if they lie in one gap.
    pub(super) fn growth_at(&self, pages: Range<u64>) -> Option<Growth> {
        let (&start, &gap) = self.gaps.range(..=pages.start).next_back()?;
        let growth =
            Growth { gap: Some(gap), skip: pages.start - start, bytes: pages.end - pages.start };
        (pages.end <= self.heap.span(gap).end).then_some(growth)
    }

    /// Carries out `growth`, reserving addresses for `lane` if it needs new ones. What it
    /// backs goes in `added`, which even after a failure may not be empty.
    pub(super) fn grow(
        &mut self,
        device: &Device,
        lane: LaneRef,
        growth: Growth,
        pace: Pace,
        added: &mut Range<u64>,
    ) -> DeviceResult<()> {
        if self.backing == Backing::Segments {
            let span = device.allocate_segment(growth.bytes)?;
            directory::insert(span.clone(), lane);
            let node = self.heap.add_region(span.clone());
            self.heap.free(node);
            *added = span.clone();
            self.add_chunk(span);
            return Ok(());
        }
        let mut gap = growth
            .gap
            .map_or_else(|| self.reserve(device, lane, pace.region.max(growth.bytes)), Ok)?;
        let start = self.heap.span(gap).start + growth.skip;
        let (mapped, result) = map_all_or_none(device, start..start + growth.bytes, pace.chunk);
        if let Some(end) = mapped.last().map(|chunk| chunk.end) {
            *added = start..end;
            match growth.skip {
                0 => _ = self.gaps.remove(&start),
                skip => gap = self.heap.split(gap, skip),
            }
            if end < self.heap.span(gap).end {
                let rest = self.heap.split(gap, end - start);
                self.note_gap(rest);
            }
            self.heap.free(gap);
            mapped.into_iter().for_each(|chunk| self.add_chunk(chunk));
        }
        result
    }

    fn add_chunk(&mut self, span: Range<u64>) {
        self.chunks.insert(span.start, Chunk { end: span.end, holds: 0 });
    }

    /// Keeps the chunks that `span` touches, or with a `change` of -1, stops keeping them.
    pub(super) fn hold(&mut self, span: &Range<u64>, change: isize) {
        let touched = self.chunks.range_mut(..span.end).rev().map(|(_, chunk)| chunk);
        for chunk in touched.take_while(|chunk| chunk.end > span.start) {
            chunk.holds = chunk.holds.wrapping_add_signed(change);
        }
    }

    /// The size of the chunks that graphs hold.
    pub(super) fn held_bytes(&self) -> u64 {
        let held = self.chunks.iter().filter(|(_, chunk)| chunk.holds > 0);
        held.map(|(start, chunk)| chunk.end - start).sum()
    }

    /// The free bytes in chunks that a graph holds, or that are `in_use`.
    pub(super) fn held_free_bytes(&self, in_use: impl Fn(&Range<u64>) -> bool) -> u64 {
        let held_in = |free: Range<u64>| -> u64 {
            (self.chunks.range(..free.end).rev())
                .take_while(|(_, chunk)| chunk.end > free.start)
                .filter(|&(&start, chunk)| chunk.holds > 0 || in_use(&(start..chunk.end)))
                .map(|(&start, chunk)| chunk.end.min(free.end) - start.max(free.start))
                .sum()
        };
        self.heap.free_spans(0).map(|node| held_in(self.heap.span(node))).sum()
    }

    /// Takes free chunks out of the heap until they make up `wanted` bytes, which it counts down.
    /// Each is then to be released, or else freed again.
    pub(super) fn withdraw(
        &mut self,
        wanted: &mut u64,
        in_use: impl Fn(&Range<u64>) -> bool,
    ) -> Vec<NodeId> {
        let mut withdrawn = Vec::new();
        for node in self.heap.free_spans(PAGE).collect::<Vec<_>>() {
            let free = self.heap.span(node);
            // From the top down, so that `node` goes on naming what is left below.
            for (&start, chunk) in self.chunks.range(free.clone()).rev() {
                if *wanted > 0
                    && chunk.end <= free.end
                    && chunk.holds == 0
                    && !in_use(&(start..chunk.end))
                {
                    *wanted = wanted.saturating_sub(chunk.end - start);
                    withdrawn.push(self.heap.allocate_at(node, start..chunk.end));
                }
            }
        }
        withdrawn
    }

    /// Notes that a withdrawn chunk has been given back to the device.
    pub(super) fn released(&mut self, node: NodeId) {
        let span = self.heap.span(node);
        match self.backing {
            Backing::Virtual => self.add_gap(node),
            Backing::Segments => self.heap.remove_region(node),
        }
        self.chunks.remove(&span.start);
    }

    fn add_gap(&mut self, node: NodeId) {
        let span = self.heap.span(node);
        if let Some(&above) = self.gaps.get(&span.end)
            && self.heap.below(above) == Some(node)
        {
            self.gaps.remove(&span.end);
            self.heap.join(node, above);
        }
        match self.heap.below(node) {
            Some(below) if self.gaps.contains_key(&self.heap.span(below).start) => {
                self.heap.join(below, node);
                self.note_gap(below);
            }
            _ => self.note_gap(node),
        }
    }

    fn note_gap(&mut self, gap: NodeId) {
        self.gaps.insert(self.heap.span(gap).start, gap);
        if self.heap.is_highest(gap) {
            self.heap.set_frontier(gap);
        }
    }

    /// Gives back the addresses of the regions that have no chunk left.
    pub(super) fn release_empty_regions(&mut self, device: &Device) -> DeviceResult<()> {
        let empty: Vec<_> =
            self.gaps.values().copied().filter(|&gap| self.heap.is_region(gap)).collect();
        for gap in empty {
            let span = self.heap.span(gap);
            directory::remove(span.clone(), |span| device.unreserve(span))?;
            self.regions.retain(|region| *region != span);
            self.gaps.remove(&span.start);
            self.heap.remove_region(gap);
        }
        Ok(())
    }
}

/// Maps `span` in chunks. After a failure, only those that could not be unmapped again remain.
fn map_all_or_none(
    device: &Device,
    span: Range<u64>,
    chunk: u64,
) -> (Vec<Range<u64>>, DeviceResult<()>) {
    let mut mapped = Vec::new();
    let result = span.clone().step_by(chunk as usize).try_for_each(|start| {
        let chunk = start..span.end.min(start + chunk);
        device.map(chunk.clone()).map(|()| mapped.push(chunk))
    });
    while result.is_err() && mapped.pop_if(|chunk| device.unmap(chunk.clone()).is_ok()).is_some() {}
    (mapped, result)
}
