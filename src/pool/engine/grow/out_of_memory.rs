//! Explaining a request that could not be met.

use std::panic::Location;

use ahash::AHashMap;

use crate::device::{AddressLimit, PAGE};
use crate::pool::engine::{Core, GrowthGuard};
use crate::pool::lane::{Lane, LaneRef};
use crate::pool::memory::{Memory, Request};
use crate::report::{Holder, Hole, OutOfMemory};
use crate::snapshot::Action;

/// How many call sites a report names.
const MAX_HOLDERS: usize = 5;

/// Counts and records a failure of `request` in the lane `asked`, and says why it has happened.
pub(crate) fn explain(
    core: &Core,
    _: &GrowthGuard<'_>,
    asked: LaneRef,
    request: Request,
    stack: &[usize],
) -> OutOfMemory {
    let mut survey = Survey::default();
    for mut lane in core.locked_lanes() {
        // Even a paused history must show what was live at this moment.
        lane.catch_up_history();
        survey.add(&lane);
    }
    let device_free = core.device().free_bytes().ok();
    let mut pool = String::new();
    if let Some(mut lane) = asked.lock() {
        pool = lane.name().to_owned();
        lane.memory().counters().update(|stats| stats.out_of_memory_errors += 1);
        let tape = lane.tape_mut();
        let origin = tape.origin(Some(request.site), stack);
        tape.record(Action::OutOfMemory, device_free.unwrap_or(0), request.len(), origin);
    }
    let stats = core.stats();
    let in_use = stats.allocated_bytes + stats.pending_bytes + survey.graph_held;
    // Aligning a range of addresses can take a page more.
    let is_too_tight = |addresses: &AddressLimit| addresses.room < request.len() + 2 * PAGE;
    OutOfMemory {
        request: request.bytes,
        pool,
        limit: core.shared().limit(),
        capacity: core.device().capacity(),
        device_free,
        address_limit: AddressLimit::now().filter(is_too_tight).map(|addresses| addresses.limit),
        live: stats.allocated_bytes,
        pending: stats.pending_bytes,
        graph_held: survey.graph_held,
        cached: (stats.reserved_bytes + stats.sleeping_bytes).saturating_sub(in_use),
        sleeping: stats.sleeping_bytes,
        hidden_by_capture: survey.hidden_by_capture,
        largest_hole: survey.holes.into_iter().max_by_key(|hole| hole.bytes),
        holders: largest_holders(survey.holders),
        work: None,
    }
}

/// Live blocks, by their call site and the name of their pool.
type Holders = AHashMap<(&'static Location<'static>, String), Holder>;

/// What has been found in the lanes so far.
#[derive(Default)]
struct Survey {
    graph_held: u64,
    hidden_by_capture: bool,
    /// The largest of each lane.
    holes: Vec<Hole>,
    holders: Holders,
}

impl Survey {
    fn add(&mut self, lane: &Lane) {
        let memory = lane.memory();
        self.holes.extend(largest_hole(memory));
        self.graph_held += memory.held_free_bytes(&lane.must_stay_mapped());
        self.hidden_by_capture |= lane.free_span_users().are_hidden();
        for (_, block) in memory.live() {
            let holder =
                self.holders.entry((block.site, lane.name().to_owned())).or_insert_with_key(
                    |(site, pool)| Holder { site, pool: pool.clone(), blocks: 0, bytes: 0 },
                );
            holder.blocks += 1;
            holder.bytes += block.requested;
        }
    }
}

fn largest_holders(holders: Holders) -> Vec<Holder> {
    let mut holders: Vec<_> = holders.into_values().collect();
    holders.sort_by(|a, b| (b.bytes, a.site, &a.pool).cmp(&(a.bytes, b.site, &b.pool)));
    holders.truncate(MAX_HOLDERS);
    holders
}

fn largest_hole(memory: &Memory) -> Option<Hole> {
    let hole = memory.largest_hole()?;
    let blocks = memory.occupying().map(|(_, block)| block);
    let beside = blocks.filter(|block| block.span().end == hole.start || block.address == hole.end);
    Some(Hole {
        bytes: hole.end - hole.start,
        neighbours: beside.map(|block| block.site).collect(),
    })
}
