//! What is keeping memory: a few counters to decide, and a search only to explain.

use std::cmp::Reverse;
use std::panic::Location;

use ahash::AHashMap;

use super::block::{Block, BlockRef};
use super::lane::{Lane, LaneRef};
use super::seen::{Seen, Symbols};
use super::{Allocator, reclaim};
use crate::Result;
use crate::device::Patience;
use crate::history::Stack;
use crate::report::{GraphInfo, HeldPool, Hold, Origin, Retained, Survivor};

/// How much memory was in use at one moment. Taking one looks at no block.
#[derive(Default)]
pub(crate) struct Balance {
    /// Bytes in blocks, blocks with an owner, and bytes that graphs keep mapped.
    totals: [u64; 3],
    /// Each lane's last serial number, and the bytes that its graphs keep mapped.
    lanes: AHashMap<LaneRef, (u64, u64)>,
}

impl Balance {
    pub(crate) fn exceeds(&self, earlier: &Self) -> bool {
        self.totals.iter().zip(&earlier.totals).any(|(now, then)| now > then)
    }
}

impl Allocator {
    /// Lets go of all that has been dropped, waiting for streams as needed, and counts what is left.
    pub(crate) fn balance(&self) -> Result<Balance> {
        let lanes = self.core().lanes();
        loop {
            lanes.iter().try_for_each(|&lane| reclaim::retire_graphs(lane, Patience::Endless))?;
            if !self.device().sweep() {
                break;
            }
        }
        lanes.iter().try_for_each(|&lane| reclaim::finish_frees(lane, Patience::Endless))?;

        lanes.iter().filter_map(|lane| lane.lock()).for_each(|mut lane| lane.end_quarantine());

        let stats = self.stats();
        let totals = [stats.allocated_bytes + stats.pending_bytes, stats.live_blocks, 0];
        let mut balance = Balance { totals, ..Balance::default() };
        for lane in lanes.into_iter().filter_map(LaneRef::lock) {
            balance.totals[1] += lane.graphs.as_ref().map_or(0, |graphs| graphs.transient as u64);
            balance.totals[2] += lane.graph_bytes();
            balance.lanes.insert(lane.this, (lane.serial(), lane.graph_bytes()));
        }
        Ok(balance)
    }

    /// The blocks that have been allocated, and the pools that have grown, since `start`.
    pub(crate) fn retained_since(&self, start: &Balance) -> Retained {
        let mut search = Search::default();
        for lane in self.core().lanes().into_iter().filter_map(LaneRef::lock) {
            search.add(&lane, start.lanes.get(&lane.this).copied().unwrap_or_default());
        }
        search.report()
    }
}

/// What was found under the lanes' locks. Its stacks are still to be resolved.
#[derive(Default)]
struct Search {
    blocks: Vec<Found>,
    /// Each graph's name, pool and stack.
    graphs: Vec<(String, String, Stack)>,
    /// Indices into `graphs`.
    pinned_by: AHashMap<BlockRef, Vec<usize>>,
    pools: Vec<(String, u64, std::ops::Range<usize>)>,
}

struct Found {
    this: BlockRef,
    seen: Seen,
    pool: String,
    /// All but its pins, and the origins of its clones.
    holds: Vec<Hold>,
    origins: Vec<(&'static Location<'static>, Stack)>,
    pins: usize,
}

impl Search {
    fn add(&mut self, lane: &Lane, (serial, graph_bytes): (u64, u64)) {
        let mut add = |slot, block: &Block, holds| {
            let origins = block
                .watch
                .iter()
                .flat_map(|watch| &watch.origins)
                .map(|(_, origin)| origin.clone());
            let (this, pool, pins) =
                (lane.block_ref(slot), lane.name.to_string(), block.pins as usize);
            if block.serial > serial {
                self.blocks.push(Found {
                    this,
                    seen: block.into(),
                    pool,
                    holds,
                    origins: origins.collect(),
                    pins,
                });
            }
        };
        for (slot, block) in lane.blocks.all() {
            let holds = match block.owners {
                0 => Vec::new(),
                _ if block.raw => vec![Hold::Address],
                count => vec![Hold::Handles { count, clones: Vec::new() }],
            };
            add(slot, block, holds);
        }
        let waiting = lane.waiting.iter().map(|(slot, streams)| (slot, &streams[..]));
        for (&slot, streams) in
            waiting.chain(lane.unchecked.iter().map(|slot| (slot, lane.home.as_slice())))
        {
            add(
                slot,
                &lane.blocks[slot],
                streams.iter().map(|stream| Hold::Stream(stream.handle())).collect(),
            );
        }

        let first = self.graphs.len();
        for record in lane.graphs.iter().flat_map(|graphs| graphs.records()) {
            record
                .pins
                .iter()
                .for_each(|&pin| self.pinned_by.entry(pin).or_default().push(self.graphs.len()));
            self.graphs.push((
                record.name.to_string(),
                lane.name.to_string(),
                record.stack.clone(),
            ));
        }
        if lane.graph_bytes() > graph_bytes {
            let free =
                lane.arenas.iter().map(|arena| arena.held_free_bytes(|_| false)).sum::<u64>();
            self.pools.push((
                lane.name.to_string(),
                free.min(lane.graph_bytes() - graph_bytes),
                first..self.graphs.len(),
            ));
        }
    }

    fn report(self) -> Retained {
        let mut symbols = Symbols::default();
        let graph = |index: usize, symbols: &mut Symbols| {
            let (name, pool, stack) = self.graphs[index].clone();
            GraphInfo { name, pool, stack: symbols.stack(stack) }
        };
        let mut retained = Retained::default();
        for Found { this, seen, pool, mut holds, origins, pins } in self.blocks {
            if let [Hold::Handles { clones, .. }] = &mut holds[..] {
                clones.extend(
                    origins
                        .into_iter()
                        .map(|(site, stack)| Origin { site, stack: symbols.stack(stack) }),
                );
                clones.sort_by_key(|origin| origin.site);
            }
            let known = self.pinned_by.get(&this).map_or(&[][..], Vec::as_slice);
            holds.extend(known.iter().map(|&index| Hold::Pin(Some(graph(index, &mut symbols)))));
            holds.extend((pins > known.len()).then_some(Hold::Pin(None)));
            retained.survivors.push(Survivor { block: symbols.block(seen), pool, holds });
        }
        for (name, bytes, graphs) in self.pools.into_iter().filter(|&(_, bytes, _)| bytes > 0) {
            let graphs = graphs.map(|index| graph(index, &mut symbols)).collect();
            retained.pools.push(HeldPool { name, bytes, graphs });
        }
        retained
            .survivors
            .sort_by_key(|survivor| (Reverse(survivor.block.bytes), survivor.block.address));
        retained.pools.sort_by_key(|pool| Reverse(pool.bytes));
        retained
    }
}
