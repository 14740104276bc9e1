//! Turning a rehearsal's lifetimes into addresses, for a capture to follow or for an estimate.
//!
//! A plan lies in the first region of the pool's large arena, whatever the sizes of its blocks. So it
//! leaves at most two pages part empty: one above the scratch, and one below the outputs, which are at
//! the top of the region.

use std::ops::Range;

use ahash::{AHashMap, AHashSet};
use rangemap::{RangeMap, RangeSet};

use crate::device::{DeviceErrorKind, PAGE};
use crate::plan::{self, Space};
use crate::pool::engine::{Core, Goal, GrowthGuard, PoolHandle};
use crate::pool::lane::{PoolLane, PoolParts};
use crate::pool::memory::{BlockId, LARGE, Memory};
use crate::pool::options::Backing;
use crate::pool::private::{Coverage, Lifetimes, PlannedOffsets, PlannedSpan};
use crate::report::{Estimate, Share};
use crate::{Error, Result};

/// The region that a pool's plans lie in, and what is in it.
struct Region {
    /// These start at 0 if the region has yet to be reserved.
    addresses: Range<u64>,
    occupants: Vec<Occupant>,
    /// The addresses that graphs touch, but for the `feeders`.
    touched: Coverage,
    /// The footprints of the graphs whose outputs the planned captures free, by number.
    feeders: AHashMap<u64, RangeSet<u64>>,
    /// In offsets.
    backed: RangeSet<u64>,
}

/// Offsets that a plan must work around.
struct Occupant {
    span: Range<u64>,
    /// The block that has those bytes, if a planned capture frees it.
    block: Option<BlockId>,
    /// The number of the graph whose output that block is.
    graph: Option<u64>,
}

impl Region {
    /// The region as `captures` would find it, or `None` if the pool is made of segments. A region that is yet to
    /// be reserved has room for all their blocks.
    fn of(core: &Core, lane: &mut PoolLane, captures: &[&Lifetimes]) -> Option<Self> {
        let PoolParts { memory, pool, .. } = lane.parts();
        if memory.backing() != Backing::Virtual {
            return None;
        }
        let bytes: u64 = captures.iter().map(|lifetimes| lifetimes.bytes()).sum();
        let len = bytes.min(core.device().capacity()).next_multiple_of(PAGE);
        let mut region = Self {
            addresses: 0..len.max(core.region_len(LARGE, len.saturating_mul(16))),
            occupants: Vec::new(),
            touched: Coverage::default(),
            feeders: AHashMap::new(),
            backed: backed_offsets(memory),
        };
        let Some(addresses) = memory.first_region(LARGE) else { return Some(region) };
        region.addresses = addresses.clone();

        // Only the blocks that will be freed have to be told apart. The rest lie in a few long runs.
        let freed: AHashSet<_> =
            captures.iter().flat_map(|lifetimes| lifetimes.freed.keys()).collect();
        let mut not_fixed = memory.unoccupied(LARGE);
        for &id in freed {
            if let Some(block) = memory.still_occupying(id) {
                let graph = pool.captured().get(id.slot).map(|captured| captured.graph());
                region.add_occupant(&block.span(), Some(id), graph);
                not_fixed.insert(block.span());
            }
        }
        let read =
            pool.recording().into_iter().flat_map(|open| open.branches().off_limits().clone());
        for span in not_fixed.gaps(&addresses).chain(memory.lent_spans()).chain(read) {
            region.add_occupant(&span, None, None);
        }

        let feeders = region.occupants.iter().filter_map(|occupant| occupant.graph);
        let footprint = |number| Some((number, pool.graphs().get(number)?.footprint.clone()));
        region.feeders =
            feeders.collect::<AHashSet<_>>().into_iter().filter_map(footprint).collect();
        region.touched = pool.graphs_mut().coverage().clone();
        region.feeders.values().for_each(|footprint| region.touched.remove(footprint));
        Some(region)
    }

    fn add_occupant(&mut self, addresses: &Range<u64>, block: Option<BlockId>, graph: Option<u64>) {
        if let Some(span) = self.offsets(addresses) {
            self.occupants.push(Occupant { span, block, graph });
        }
    }

    fn len(&self) -> u64 {
        self.addresses.end - self.addresses.start
    }

    /// The offsets of the part of `span` that is in the region, if any is.
    fn offsets(&self, span: &Range<u64>) -> Option<Range<u64>> {
        let Range { start, end } = self.addresses;
        (span.start < end && start < span.end)
            .then(|| span.start.max(start) - start..span.end.min(end) - start)
    }

    /// The offsets of each item of `lifetimes`. With `outputs_apart`, outputs keep clear of other graphs.
    fn place(&self, lifetimes: &Lifetimes, outputs_apart: bool) -> Option<Vec<Range<u64>>> {
        let life_of = |occupant: &Occupant| lifetimes.freed.get(&occupant.block?);
        let occupants = self.occupants.iter().map(|it| (it.span.clone(), life_of(it).cloned()));
        let off_limits =
            lifetimes.off_limits.iter().filter_map(|span| Some((self.offsets(span)?, None)));
        // A graph whose outputs this one frees has to run just before it anyway, so the two can share.
        let freed = self.occupants.iter().filter(|occupant| life_of(occupant).is_some());
        let feeders: AHashSet<_> = freed.filter_map(|occupant| occupant.graph).collect();
        let others = self.feeders.iter().filter(|(graph, _)| !feeders.contains(graph));
        let touched =
            self.touched.spans().chain(others.flat_map(|(_, footprint)| footprint.iter()));
        let shared = touched.filter(|_| outputs_apart).filter_map(|span| self.offsets(span));
        let space = Space {
            len: self.len(),
            occupants: occupants.chain(off_limits).collect(),
            shared: shared.collect(),
        };
        let offsets = plan::plan(&lifetimes.items, &space)?.into_iter();
        Some(
            offsets.zip(&lifetimes.items).map(|(offset, item)| offset..offset + item.len).collect(),
        )
    }
}

/// The offsets in the first region that have memory behind them.
fn backed_offsets(memory: &Memory) -> RangeSet<u64> {
    let Some(region) = memory.first_region(LARGE) else { return RangeSet::new() };
    let chunks = memory.chunks_of(LARGE).filter(|chunk| region.contains(&chunk.span.start));
    chunks.map(|chunk| chunk.span.start - region.start..chunk.span.end - region.start).collect()
}

/// The whole pages that cover `spans`.
fn pages_under(spans: &[Range<u64>]) -> RangeSet<u64> {
    spans.iter().map(|span| span.start / PAGE * PAGE..span.end.next_multiple_of(PAGE)).collect()
}

fn total(spans: &RangeSet<u64>) -> u64 {
    spans.iter().map(|span| span.end - span.start).sum()
}

fn shifted(span: &Range<u64>, by: u64) -> Range<u64> {
    by + span.start..by + span.end
}

/// Gives the pool's open capture a plan. See [`Recorder::follow`](super::Recorder::follow).
pub(super) fn follow(pool: &PoolHandle, lifetimes: &Lifetimes, outputs_apart: bool) -> Result<()> {
    let region = Region::of(pool.core(), &mut pool.lock(), &[lifetimes]);
    let Some(region) = region else { return Ok(()) };
    let spans = region.place(lifetimes, outputs_apart).unwrap_or_default();
    let pages = pages_under(&spans);

    // Until the recording has the plan, only this lock keeps its pages from being released again.
    let growth = pool.core().lock_growth();
    let mut plan = PlannedOffsets::default();
    if !spans.is_empty()
        && let Some(start) = back(pool, &growth, region.len(), &pages)?
    {
        let mut spans =
            spans.iter().map(|span| PlannedSpan { arena: LARGE, span: shifted(span, start) });
        let by_branch = lifetimes.branch_lens.iter().map(|&len| spans.by_ref().take(len).collect());
        let pages = pages.iter().map(|span| shifted(span, start));
        plan = PlannedOffsets::new(by_branch.collect(), pages.collect());
    }
    if let Some(recording) = pool.lock().recording_mut() {
        recording.follow(plan);
    }
    Ok(())
}

/// Backs the `pages` at some offsets in the pool's first region, and returns the start of that region.
/// `None` if there is no room.
fn back(
    pool: &PoolHandle,
    growth: &GrowthGuard<'_>,
    region_len: u64,
    pages: &RangeSet<u64>,
) -> Result<Option<u64>> {
    let core = pool.core();
    let missing_from = |lane: &PoolLane| -> RangeSet<u64> {
        let backed = backed_offsets(lane.memory());
        pages.iter().flat_map(|span| backed.gaps(span).collect::<Vec<_>>()).collect()
    };
    let missing = total(&missing_from(&pool.lock()));
    for goal in [Goal::Spare(missing), Goal::All] {
        let lanes = if goal == Goal::All { core.lanes() } else { core.lanes_to_search(missing) };
        core.reclaim(growth, &lanes, goal, Some(pool.lane()))?;
        let mut lane = pool.lock();
        let region = match lane.first_region(LARGE, region_len) {
            Err(error) if error.kind() == DeviceErrorKind::OutOfMemory => continue,
            result => result?,
        };
        let missing = missing_from(&lane);
        if !core.has_room_for(total(&missing)) || region.end - region.start < region_len {
            continue;
        }
        let back_span = |span: &Range<u64>| {
            let growth = lane.memory().growth_at(LARGE, shifted(span, region.start));
            let pace = core.pace(lane.memory(), LARGE);
            growth.map_or(Ok(()), |growth| lane.grow(LARGE, growth, pace, None, &[]))
        };
        match missing.iter().try_for_each(back_span) {
            Ok(()) => return Ok(Some(region.start)),
            Err(error) if error.kind() == DeviceErrorKind::OutOfMemory => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(None)
}

/// A capture that is still to come.
pub(crate) struct Prospect<'a> {
    pub name: &'a str,
    pub lifetimes: &'a Lifetimes,
    pub holds_outputs: bool,
}

/// What a pool that has just been trimmed will reserve, once `prospects` have been captured in order.
pub(crate) fn estimate(pool: &PoolHandle, prospects: &[Prospect<'_>]) -> Result<Estimate> {
    let mut lane = pool.lock();
    lane.refuse_recording()?;
    lane.refuse_asleep()?;
    let captures: Vec<_> = prospects.iter().map(|prospect| prospect.lifetimes).collect();
    let mut region = Region::of(pool.core(), &mut lane, &captures)
        .ok_or(Error::WrongBacking { action: "plan", needs: Backing::Virtual })?;
    let mut footprints = footprints(&lane);
    drop(lane);
    let backed_before = total(&region.backed);

    for &Prospect { name, lifetimes, holds_outputs } in prospects {
        let spans = region
            .place(lifetimes, holds_outputs)
            .ok_or_else(|| Error::GraphTooLarge { graph: name.to_owned() })?;
        let is_freed = |block| lifetimes.freed.contains_key(&block);
        region.occupants.retain(|occupant| !occupant.block.is_some_and(is_freed));
        for (span, item) in spans.iter().zip(&lifetimes.items) {
            if holds_outputs && item.is_output {
                region.occupants.push(Occupant { span: span.clone(), block: None, graph: None });
            }
        }
        region.backed.extend(pages_under(&spans));

        let mut footprint = lifetimes.reads.clone();
        footprint.extend(spans.iter().map(|span| shifted(span, region.addresses.start)));
        region.touched.add(&footprint);
        footprints.push((name.to_owned(), footprint));
    }
    let reserved_bytes = pool.counters().reserved() + total(&region.backed) - backed_before;
    Ok(Estimate { reserved_bytes, shares: shares_of(footprints) })
}

/// How much of the pool each of its graphs uses, oldest first.
pub(crate) fn shares(pool: &PoolHandle) -> Vec<Share> {
    let footprints = footprints(&pool.lock());
    shares_of(footprints)
}

/// The name and the footprint of each graph that has not been dropped.
fn footprints(lane: &PoolLane) -> Vec<(String, RangeSet<u64>)> {
    let graphs = lane.pool().graphs().surviving();
    graphs.map(|graph| (graph.writer.name().to_string(), graph.footprint.clone())).collect()
}

fn shares_of(footprints: Vec<(String, RangeSet<u64>)>) -> Vec<Share> {
    // For each byte, the index of the one graph that touches it, or `None` if several do.
    let mut only_user = RangeMap::new();
    let mut shares = Vec::new();
    for (index, (graph, footprint)) in footprints.into_iter().enumerate() {
        for span in footprint.iter() {
            let untouched: Vec<_> = only_user.gaps(span).collect();
            only_user.insert(span.clone(), None);
            only_user.extend(untouched.into_iter().map(|span| (span, Some(index))));
        }
        shares.push(Share { graph, bytes: total(&footprint), exclusive_bytes: 0 });
    }
    for (span, user) in only_user {
        if let Some(index) = user {
            shares[index].exclusive_bytes += span.end - span.start;
        }
    }
    shares
}
