//! Explaining a request that could not be met.

use ahash::AHashMap;

use super::arena::Arena;
use super::block::Request;
use super::core::Core;
use super::lane::{Lane, LaneRef};
use crate::report::{Holder, Hole, OutOfMemory};
use crate::snapshot::Action;

/// How many call sites a report names.
const HOLDERS: usize = 5;

impl Core {
    /// Counts and records the failure, and says why it happened. Needs `slow`.
    pub(super) fn out_of_memory(
        &self,
        asked: LaneRef,
        request: Request,
        stack: &[usize],
    ) -> OutOfMemory {
        let (mut pool, mut graph_held, mut by_site) = (String::new(), 0, AHashMap::new());
        let (mut hidden_by_capture, mut holes) = (false, Vec::new());
        for mut lane in self.lanes().into_iter().filter_map(LaneRef::lock) {
            // Even a paused history must show what was live at this moment.
            lane.catch_up();
            if lane.this == asked {
                pool = lane.name.to_string();
                lane.account.update(|stats| stats.out_of_memory_errors += 1);
            }
            holes.extend(lane.largest_hole());
            let in_use = lane.free_but_in_use();
            let held = |arena: &Arena| arena.held_free_bytes(|chunk| in_use.overlaps(chunk));
            graph_held += lane.arenas.iter().map(held).sum::<u64>();
            hidden_by_capture |=
                lane.last_users().iter().any(|stream| matches!(stream.fence(), Ok(None)));
            for block in lane.blocks.live() {
                let (blocks, bytes) =
                    by_site.entry((block.site, lane.name.clone())).or_insert((0, 0));
                (*blocks, *bytes) = (*blocks + 1, *bytes + block.requested);
            }
        }
        let mut holders: Vec<_> = (by_site.into_iter())
            .map(|((site, pool), (blocks, bytes))| Holder {
                site,
                pool: pool.to_string(),
                blocks,
                bytes,
            })
            .collect();
        holders.sort_by(|a, b| (b.bytes, a.site, &a.pool).cmp(&(a.bytes, b.site, &b.pool)));
        holders.truncate(HOLDERS);

        let device_free = self.device.free_bytes().ok();
        if let Some(mut lane) = asked.lock() {
            let origin = lane.tape.origin(Some(request.site), stack);
            lane.tape.record(Action::OutOfMemory, device_free.unwrap_or(0), request.len(), origin);
        }
        let stats = self.ledger.stats();
        let (live, pending) = (stats.allocated_bytes, stats.pending_bytes);
        OutOfMemory {
            request: request.bytes,
            pool,
            limit: self.limit(),
            capacity: self.device.capacity(),
            device_free,
            live,
            pending,
            graph_held,
            cached: (stats.reserved_bytes + stats.sleeping_bytes)
                .saturating_sub(live + pending + graph_held),
            sleeping: stats.sleeping_bytes,
            hidden_by_capture,
            largest_hole: holes.into_iter().max_by_key(|hole| hole.bytes),
            holders,
        }
    }
}

impl Lane {
    fn largest_hole(&self) -> Option<Hole> {
        let heaps = self.arenas.iter().map(|arena| &arena.heap);
        let holes = heaps.flat_map(|heap| heap.free_spans(0).map(|node| heap.span(node)));
        let hole = holes.max_by_key(|hole| hole.end - hole.start)?;
        let blocks = self.blocks.occupied().map(|(_, block)| block);
        let beside =
            blocks.filter(|block| block.span().end == hole.start || block.address == hole.end);
        Some(Hole {
            bytes: hole.end - hole.start,
            neighbours: beside.map(|block| block.site).collect(),
        })
    }
}
