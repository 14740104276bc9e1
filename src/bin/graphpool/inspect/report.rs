//! The figures for one device. Scripts depend on these names.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use graphpool::snapshot::{Action, BlockState, PoolIndex, Segment, Snapshot, StackId};
use rangemap::RangeSet;
use serde::Serialize;

use super::findings::{self, Finding};
use crate::analysis::{self, Holder, Life, Moment, Origin, Sites, Timeline, addresses};

#[derive(Serialize)]
pub struct Report {
    pub file: String,
    pub device: Option<u8>,
    pub rank: Option<u64>,
    pub step: Option<u64>,
    pub reserved_bytes: u64,
    /// The part of `reserved_bytes` that a sleep has given back to the device.
    pub sleeping_bytes: u64,
    pub allocated_bytes: u64,
    /// For the whole file, and no part of any other figure.
    pub pinned_host_bytes: u64,
    pub segments: u64,
    pub events: u64,
    pub missing: Vec<String>,
    pub pools: Vec<Pool>,
    pub peak: State,
    pub peak_reserved_bytes: u64,
    pub out_of_memory: Option<OutOfMemory>,
    pub findings: Vec<Finding>,
    #[serde(skip)]
    pub identity: String,
    #[serde(skip)]
    pub has_history_of_blocks: bool,
    #[serde(skip)]
    pub pinned_host_memory: Option<String>,
    /// Every site's live bytes, for comparing ranks.
    #[serde(skip)]
    pub by_origin: BTreeMap<Origin, u64>,
}

/// `reserved = allocated + pending + graph_held + free`.
#[derive(Default, Serialize)]
pub struct Pool {
    pub id: (u64, u64),
    pub name: String,
    pub private: bool,
    pub segments: u64,
    pub reserved_bytes: u64,
    /// The part of `reserved_bytes` that a sleep has given back to the device.
    pub sleeping_bytes: u64,
    pub allocated_bytes: u64,
    /// The part of `allocated_bytes` that was asked for.
    pub requested_bytes: u64,
    pub pending_bytes: u64,
    pub graph_held_bytes: u64,
    pub free_bytes: u64,
    pub free_blocks: u64,
    pub largest_free_bytes: u64,
    /// The share of `free_bytes` that lies outside the largest free block.
    pub fragmentation: f64,
    #[serde(flatten)]
    pub live: Holders,
}

/// The memory at some moment.
#[derive(Serialize)]
pub struct State {
    /// How many events had happened.
    pub event: Moment,
    pub live_bytes: u64,
    pub reserved_bytes: u64,
    #[serde(flatten)]
    pub live: Holders,
}

/// The largest holders, and the sum of the rest.
#[derive(Default, Serialize)]
pub struct Holders {
    pub holders: Vec<Row>,
    pub other_holders: u64,
    pub other_bytes: u64,
}

#[derive(Clone, Serialize)]
pub struct Row {
    #[serde(flatten)]
    pub origin: Origin,
    pub bytes: u64,
    pub blocks: u64,
    pub largest_bytes: u64,
    pub freed_blocks: u64,
    pub note: Option<String>,
    pub stack: Vec<String>,
}

/// The last request that failed.
#[derive(Serialize)]
pub struct OutOfMemory {
    pub request_bytes: u64,
    pub pool: Option<String>,
    pub site: String,
    pub stack: Vec<String>,
    pub device_free_bytes: Option<u64>,
    pub limit_bytes: Option<u64>,
    pub capacity_bytes: Option<u64>,
    pub hidden_by_capture: bool,
    #[serde(flatten)]
    pub state: State,
    /// Whether the pools are still as they were then.
    #[serde(skip)]
    pub is_current: bool,
    /// What the live blocks took, after rounding.
    #[serde(skip)]
    pub occupied_bytes: u64,
    #[serde(skip)]
    pub certainty: Certainty,
    /// Its pool's id, if the file says.
    #[serde(skip)]
    pub pool_id: Option<(u64, u64)>,
}

/// What the live bytes at a failure are worth, given the events that the history has skipped.
#[derive(Clone, Copy, PartialEq)]
pub enum Certainty {
    Exact,
    AtMost,
    AtLeast,
    Unknown,
}

impl Report {
    pub fn of(file: &str, snapshot: &Snapshot, timeline: &Timeline, top: usize) -> Self {
        let sites = Sites::new(&snapshot.stacks);
        let mut study = Study { snapshot, timeline, sites, top };
        let live = analysis::holders(timeline, &mut study.sites, timeline.end());
        let (pools, out_of_memory) = (study.pools(&live), study.out_of_memory());

        let mut by_origin = BTreeMap::new();
        for holder in &live {
            *by_origin.entry(holder.origin(snapshot, &study.sites)).or_default() += holder.bytes;
        }
        let in_graphs = live.iter().filter(|holder| analysis::is_private(snapshot, holder.pool));
        let findings = (out_of_memory.iter().map(|failure| findings::shortage(failure, &pools)))
            .chain(
                in_graphs
                    .filter_map(|holder| {
                        findings::workspace(study.row(holder), study.sites.callees(holder.stack))
                    })
                    .take(top.max(1)),
            )
            .collect();
        Self {
            file: file.to_owned(),
            device: analysis::device(snapshot),
            rank: snapshot.rank,
            step: snapshot.step,
            reserved_bytes: analysis::reserved_bytes(snapshot),
            sleeping_bytes: pools.iter().map(|pool| pool.sleeping_bytes).sum(),
            allocated_bytes: analysis::allocated_bytes(snapshot),
            segments: snapshot.segments.len() as u64,
            events: snapshot.missing.unknown.saturating_add(snapshot.events.len() as u64),
            missing: analysis::caveats(snapshot, timeline),
            pools,
            peak: study.state(timeline.peak(0..timeline.end() + 1)),
            peak_reserved_bytes: timeline.reserved.iter().copied().max().unwrap_or(0),
            out_of_memory,
            findings,
            pinned_host_bytes: snapshot.pinned_host_bytes,
            pinned_host_memory: analysis::pinned_host_memory(snapshot),
            has_history_of_blocks: !snapshot.events.is_empty() && !timeline.lacks_blocks,
            identity: analysis::identity(snapshot),
            by_origin,
        }
    }
}

struct Study<'a> {
    snapshot: &'a Snapshot,
    timeline: &'a Timeline,
    sites: Sites<'a>,
    top: usize,
}

impl Study<'_> {
    /// Those that have memory, largest first.
    fn pools(&mut self, live: &[Holder]) -> Vec<Pool> {
        let mut parts = vec![(Vec::new(), Vec::new()); self.snapshot.pools.len()];
        self.snapshot.segments.iter().for_each(|segment| parts[segment.pool.get()].0.push(segment));
        for holder in live {
            holder.pool.into_iter().for_each(|pool| parts[pool.get()].1.push(*holder));
        }
        let mut pools = Vec::new();
        for (index, (segments, live)) in parts.iter().enumerate() {
            let info = &self.snapshot.pools[index];
            if !segments.is_empty() {
                pools.push(Pool {
                    id: info.id,
                    name: analysis::pool_name(self.snapshot, Some(PoolIndex::new(index))),
                    private: info.is_private(),
                    live: self.holders(live, self.top),
                    ..Pool::of(segments)
                });
            }
        }
        pools.sort_by_key(|pool| (Reverse(pool.reserved_bytes), pool.id));
        pools
    }

    fn out_of_memory(&mut self) -> Option<OutOfMemory> {
        let Snapshot { events, device, out_of_memory: shortage, .. } = self.snapshot;
        let (request_bytes, pool, stack, device_free_bytes, moment): (_, _, StackId, _, _) =
            match shortage {
                Some(it) => (it.request, it.pool, it.stack, it.device_free, events.len()),
                None => {
                    let at =
                        events.iter().rposition(|event| event.action == Action::OutOfMemory)?;
                    let event = events[at];
                    (event.size, event.pool, event.stack, Some(event.address), at + 1)
                }
            };
        let site = self.sites.of(stack);
        let is_current = events[moment..]
            .iter()
            .all(|event| matches!(event.action, Action::Snapshot | Action::Annotate));
        let occupied_bytes = if is_current {
            analysis::allocated_bytes(self.snapshot)
        } else {
            // Events have only the requested sizes, and every allocator rounds those to 512 bytes.
            let live = self.timeline.live_at(moment as Moment);
            live.map(|life| life.bytes.div_ceil(512).saturating_mul(512))
                .fold(0, u64::saturating_add)
        };
        Some(OutOfMemory {
            request_bytes,
            pool: pool.map(|pool| analysis::pool_name(self.snapshot, Some(pool))),
            pool_id: pool.and_then(|pool| self.snapshot.pool(pool)).map(|pool| pool.id),
            site: self.sites.describe(site).0,
            stack: self.sites.labels(stack),
            device_free_bytes,
            limit_bytes: device.limit,
            capacity_bytes: device.capacity,
            hidden_by_capture: shortage.as_ref().is_some_and(|it| it.hidden_by_capture),
            state: self.state(moment as Moment),
            is_current,
            certainty: self.certainty(request_bytes, moment, is_current),
            occupied_bytes,
        })
    }

    fn certainty(&self, request: u64, moment: usize, is_current: bool) -> Certainty {
        let (lives, lacks_blocks) = (&self.timeline.lives, self.timeline.lacks_blocks);
        match is_current {
            _ if self.snapshot.out_of_memory.is_some() => Certainty::Exact,
            // Frees that have been skipped may have come after the failure.
            true if lacks_blocks || lives.iter().any(Life::lacks_end) => Certainty::AtLeast,
            true => Certainty::Exact,
            false if self.timeline.unreleased > 0 => Certainty::Unknown,
            false if lacks_blocks || self.has_idle_segment(request, moment) => Certainty::Unknown,
            false if lives.iter().any(|life| life.lacks_start() || life.lacks_end()) => {
                Certainty::AtMost
            }
            false => Certainty::Exact,
        }
    }

    /// Whether a whole segment seems to have been idle at `moment`, and large enough. It would have served, so it
    /// must have been reserved later, with no event.
    fn has_idle_segment(&self, request: u64, moment: usize) -> bool {
        let live = self.timeline.live_at(moment as Moment);
        let later = self.snapshot.events[moment..].iter();
        let later =
            later.filter(|event| matches!(event.action, Action::SegmentAlloc | Action::SegmentMap));
        let accounted = live
            .map(|life| addresses(life.address, life.bytes))
            .chain(later.map(|event| addresses(event.address, event.size)));
        let accounted: RangeSet<_> = accounted.filter(|range| !range.is_empty()).collect();
        self.snapshot.segments.iter().any(|segment| {
            let could_serve = segment.size >= request.max(1)
                && !analysis::is_private(self.snapshot, Some(segment.pool));
            could_serve && !accounted.overlaps(&addresses(segment.address, segment.size))
        })
    }

    fn state(&mut self, moment: Moment) -> State {
        let live = analysis::holders(self.timeline, &mut self.sites, moment);
        State {
            event: moment,
            live_bytes: self.timeline.live[moment as usize],
            reserved_bytes: self.timeline.reserved[moment as usize],
            live: self.holders(&live, self.top.max(1)),
        }
    }

    fn holders(&mut self, live: &[Holder], top: usize) -> Holders {
        let (largest, others) = live.split_at(live.len().min(top));
        Holders {
            holders: largest.iter().map(|holder| self.row(holder)).collect(),
            other_holders: others.len() as u64,
            other_bytes: others.iter().map(|holder| holder.bytes).sum(),
        }
    }

    fn row(&mut self, holder: &Holder) -> Row {
        Row {
            origin: holder.origin(self.snapshot, &self.sites),
            bytes: holder.bytes,
            blocks: holder.blocks,
            largest_bytes: holder.largest,
            freed_blocks: holder.freed,
            note: analysis::note(self.snapshot, holder.note),
            stack: self.sites.labels(holder.stack),
        }
    }
}

impl Pool {
    fn of(segments: &[&Segment]) -> Self {
        let mut pool = Self { segments: segments.len() as u64, ..Self::default() };
        pool.sleeping_bytes = segments.iter().filter(|it| it.asleep).map(|it| it.size).sum();
        for block in segments.iter().flat_map(|segment| &segment.blocks) {
            pool.reserved_bytes += block.size;
            match block.state {
                BlockState::Live => {
                    pool.allocated_bytes += block.size;
                    pool.requested_bytes += block.requested;
                }
                BlockState::Pending => pool.pending_bytes += block.size,
                BlockState::GraphHeld => pool.graph_held_bytes += block.size,
                _ => {
                    pool.free_bytes += block.size;
                    pool.free_blocks += 1;
                    pool.largest_free_bytes = pool.largest_free_bytes.max(block.size);
                }
            }
        }
        let scattered = pool.free_bytes - pool.largest_free_bytes;
        pool.fragmentation = scattered as f64 / pool.free_bytes.max(1) as f64;
        pool
    }
}
