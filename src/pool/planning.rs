//! Turning a script into addresses, for a capture to follow or for an estimate.
//!
//! A plan lies in the first region of the pool's large arena, whatever the sizes of its blocks, so that it
//! leaves at most two pages part empty: one above the scratch, and one below the outputs at the region's top.

use std::collections::VecDeque;
use std::ops::Range;

use ahash::AHashSet;
use rangemap::{RangeMap, RangeSet};

use super::block::{Block, BlockId, LARGE};
use super::core::Core;
use super::lane::{Lane, LaneRef};
use super::reclaim::Goal;
use super::{Backing, Pool, Recorder, Script};
use crate::device::{DeviceErrorKind, PAGE};
use crate::plan::{self, Space};
use crate::report::{Estimate, Share};
use crate::{Error, Result};

/// The plan that a capture is following.
#[derive(Default)]
pub(super) struct Itinerary {
    /// For each branch, where the blocks that it has yet to make are to go.
    stops: Vec<VecDeque<Range<u64>>>,
    /// They have been backed, and must stay so.
    pub pages: RangeSet<u64>,
    /// How many blocks have gone elsewhere.
    strays: u64,
}

impl Itinerary {
    pub(super) fn next(&self, branch: usize) -> Option<Range<u64>> {
        self.stops.get(branch)?.front().cloned()
    }

    /// Notes where the next block of `branch` has gone.
    pub(super) fn arrived(&mut self, branch: usize, span: Range<u64>) {
        self.strays +=
            u64::from(self.stops.get_mut(branch).and_then(VecDeque::pop_front) != Some(span));
    }

    /// The blocks that have gone elsewhere, and those that have not come.
    pub(super) fn strays(&self) -> u64 {
        self.strays + self.stops.iter().map(|stops| stops.len() as u64).sum::<u64>()
    }
}

/// The region that plans lie in. All but `region` is in offsets.
struct Site {
    /// It starts at 0 if it has yet to be reserved.
    region: Range<u64>,
    occupants: Vec<Occupant>,
    /// What each of the pool's graphs touches, by its number, or by 0 if it is still to come.
    touched: Vec<(u64, Range<u64>)>,
    backed: RangeSet<u64>,
}

/// Its span, and if it is a block, that and the number of its graph.
type Occupant = (Range<u64>, Option<(BlockId, u64)>);

impl Site {
    fn len(&self) -> u64 {
        self.region.end - self.region.start
    }

    fn offsets(&self, span: &Range<u64>) -> Option<Range<u64>> {
        let Range { start, end } = self.region;
        self.region.contains(&span.start).then(|| span.start - start..span.end.min(end) - start)
    }

    /// Where each of the script's items goes. With `apart`, its outputs keep clear of other graphs.
    fn place(&self, script: &Script, apart: bool) -> Option<Vec<Range<u64>>> {
        let life = |block: &Option<(BlockId, u64)>| script.freed.get(&block.as_ref()?.0).cloned();
        let occupants = self.occupants.iter().map(|(span, block)| (span.clone(), life(block)));
        let off_limits =
            script.off_limits.iter().filter_map(|span| Some((self.offsets(span)?, None)));
        // A graph whose outputs this one frees has to run just before it anyway.
        let blocks = self.occupants.iter().filter_map(|&(_, block)| block);
        let feeders: AHashSet<_> = blocks
            .filter(|(block, _)| script.freed.contains_key(block))
            .map(|(_, graph)| graph)
            .collect();
        let shared = self.touched.iter().filter(|(graph, _)| apart && !feeders.contains(graph));
        let space = Space {
            len: self.len(),
            occupants: occupants.chain(off_limits).collect(),
            shared: shared.map(|(_, span)| span.clone()).collect(),
        };
        let offsets = plan::plan(&script.items, &space)?;
        Some(
            offsets
                .into_iter()
                .zip(&script.items)
                .map(|(offset, item)| offset..offset + item.len)
                .collect(),
        )
    }
}

fn pages<'a>(spans: impl IntoIterator<Item = &'a Range<u64>>) -> RangeSet<u64> {
    spans
        .into_iter()
        .map(|span| span.start / PAGE * PAGE..span.end.next_multiple_of(PAGE))
        .collect()
}

fn total(spans: &RangeSet<u64>) -> u64 {
    spans.iter().map(|span| span.end - span.start).sum()
}

impl Lane {
    /// `None` if the pool is made of segments. A region that is still to be reserved has room for `bytes`.
    fn site(&self, bytes: u64) -> Option<Site> {
        let arena =
            Some(&self.arenas[LARGE]).filter(|arena| arena.backing() == Backing::Virtual)?;
        let len = bytes
            .min(self.core.device.capacity())
            .next_multiple_of(PAGE)
            .max(self.core.region_len(LARGE));
        let (occupants, touched, backed) = Default::default();
        let mut site = Site { region: 0..len, occupants, touched, backed };
        let Some(region) = arena.first_region() else { return Some(site) };
        site.region = region;

        let graph_of = |block: &Block| block.birth.as_ref().map_or(u64::MAX, |birth| birth.graph);
        let blocks = self
            .blocks
            .occupied()
            .map(|(slot, block)| (block.span(), Some((self.blocks.id(slot), graph_of(block)))));
        let kept_off = self
            .recording()
            .into_iter()
            .flat_map(|open| open.branches.off_limits().iter().cloned());
        let occupants = blocks.chain(self.loans.spans().chain(kept_off).map(|span| (span, None)));
        let records = self.graphs.as_ref()?.records();
        let touched =
            records.flat_map(|record| record.footprint.iter().map(|span| (record.graph, span)));
        Some(Site {
            occupants: occupants
                .filter_map(|(span, block)| Some((site.offsets(&span)?, block)))
                .collect(),
            touched: touched
                .filter_map(|(graph, span)| Some((graph, site.offsets(span)?)))
                .collect(),
            backed: arena.chunks().filter_map(|(chunk, _)| site.offsets(&chunk)).collect(),
            ..site
        })
    }
}

impl Recorder {
    /// Plans the rest of this capture from `script`, and backs the pages for that. If there is no room for
    /// them, it goes on with no plan, and fails only if it really runs out.
    pub(crate) fn follow(&self, script: &Script, apart: bool) -> Result<()> {
        let Some(site) = self.pool.lane().site(script.bytes()) else { return Ok(()) };
        let (core, mut itinerary) = (self.pool.allocator().core(), Itinerary::default());
        let spans = site.place(script, apart).unwrap_or_default();
        let offsets = pages(&spans);

        let _slow = core.slow.lock();
        if !spans.is_empty()
            && let Some(start) = core.back(self.pool.0.lane, site.len(), &offsets)?
        {
            let address = |span: &Range<u64>| start + span.start..start + span.end;
            let mut spans = spans.iter().map(address);
            itinerary.stops =
                script.branches.iter().map(|&count| spans.by_ref().take(count).collect()).collect();
            itinerary.pages = offsets.iter().map(address).collect();
        }
        self.with(|recording| recording.itinerary = Some(itinerary));
        Ok(())
    }

    /// How far the capture has departed from its plan, if it has one.
    pub(crate) fn strays(&self) -> Option<u64> {
        self.with(|recording| recording.itinerary.as_ref().map(Itinerary::strays))
    }
}

impl Core {
    /// Backs the pages at `offsets` in a pool's first region, and says where that starts. Needs `slow`.
    fn back(&self, this: LaneRef, region_len: u64, offsets: &RangeSet<u64>) -> Result<Option<u64>> {
        let missing = |lane: &Lane| -> RangeSet<u64> {
            let backed = lane.site(0).map(|site| site.backed).unwrap_or_default();
            offsets.iter().flat_map(|span| backed.gaps(span).collect::<Vec<_>>()).collect()
        };
        for goal in [Goal::Spare(this.lock().map_or(0, |lane| total(&missing(&lane)))), Goal::All] {
            self.reclaim(goal, Some(this))?;
            let mut lane = this.lock().ok_or(Error::NotCapturing)?;
            let region = lane.arenas[LARGE].reserve_first(&self.device, this, region_len)?;
            let missing = missing(&lane);
            if !self.has_room_for(total(&missing)) || region.end - region.start < region_len {
                continue;
            }
            let back = |span: &Range<u64>| {
                let growth = lane.arenas[LARGE]
                    .growth_at(region.start + span.start..region.start + span.end);
                growth.map_or(Ok(()), |growth| lane.grow(LARGE, growth, None, &[]))
            };
            match missing.iter().try_for_each(back) {
                Err(error) if error.kind() == DeviceErrorKind::OutOfMemory => {}
                result => return Ok(result.map(|()| Some(region.start))?),
            }
        }
        Ok(None)
    }
}

/// One capture to come: its name and its script, and whether its outputs are to be held.
pub(crate) type Prospect<'a> = (&'a str, &'a Script, bool);

impl Pool {
    /// What the pool will reserve once `prospects` have been captured in order, each following its plan.
    pub(crate) fn project(&self, prospects: &[Prospect<'_>]) -> Result<Estimate> {
        self.trim()?;
        let (site, mut footprints) = {
            let lane = self.lane();
            lane.refuse_recording().and(lane.refuse_asleep())?;
            (
                lane.site(prospects.iter().map(|(_, script, _)| script.bytes()).sum()),
                lane.footprints(),
            )
        };
        let mut site =
            site.ok_or(Error::WrongBacking { action: "plan", needs: Backing::Virtual })?;
        let (start, before) = (site.region.start, total(&site.backed));

        for &(name, script, held) in prospects {
            let no_room = || {
                Error::other(format!("graph {name:?} cannot fit in the pool, whatever the limit"))
            };
            let spans = site.place(script, held).ok_or_else(no_room)?;
            site.occupants.retain(|(_, block)| {
                block.is_none_or(|(block, _)| !script.freed.contains_key(&block))
            });
            let outputs =
                spans.iter().zip(&script.items).filter(|(_, item)| held && item.is_output);
            site.occupants.extend(outputs.map(|(span, _)| (span.clone(), None)));
            site.backed.extend(pages(&spans));

            let mut footprint = script.reads.clone();
            footprint.extend(spans.iter().map(|span| start + span.start..start + span.end));
            let touched: Vec<_> =
                footprint.iter().filter_map(|span| Some((0, site.offsets(span)?))).collect();
            site.touched.extend(touched);
            footprints.push((name.to_owned(), footprint));
        }
        let reserved_bytes = self.stats().reserved_bytes + total(&site.backed) - before;
        Ok(Estimate { reserved_bytes, shares: shares(footprints) })
    }

    /// How much of the pool each of its graphs uses, oldest first.
    pub fn shares(&self) -> Vec<Share> {
        let footprints = self.lane().footprints();
        shares(footprints)
    }
}

impl Lane {
    fn footprints(&self) -> Vec<(String, RangeSet<u64>)> {
        let records = self.graphs.iter().flat_map(|graphs| graphs.surviving());
        records.map(|record| (record.name.to_string(), record.footprint.clone())).collect()
    }
}

fn shares(footprints: Vec<(String, RangeSet<u64>)>) -> Vec<Share> {
    // The one graph that touches each byte, or `None` where several do.
    let mut users = RangeMap::new();
    for (index, (_, footprint)) in footprints.iter().enumerate() {
        for span in footprint.iter() {
            let alone: Vec<_> = users.gaps(span).collect();
            users.insert(span.clone(), None);
            users.extend(alone.into_iter().map(|span| (span, Some(index))));
        }
    }
    let share = |(graph, footprint): (String, _)| Share {
        graph,
        bytes: total(&footprint),
        exclusive_bytes: 0,
    };
    let mut shares: Vec<_> = footprints.into_iter().map(share).collect();
    for (span, user) in users {
        user.into_iter()
            .for_each(|index: usize| shares[index].exclusive_bytes += span.end - span.start);
    }
    shares
}
