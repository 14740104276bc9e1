//! What is keeping memory: a few counters decide whether anything is, and a search only explains it.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

use ahash::AHashMap;
use rangemap::RangeSet;

use crate::Result;
use crate::device::{BoundStream, Patience};
use crate::pool::engine::{Core, finish_frees, retire_graphs};
use crate::pool::guards::CloneOrigin;
use crate::pool::lane::{Lane, LaneRef};
use crate::pool::memory::{BlockCopy, Slot, Symbols};
use crate::pool::private::{PinnedBlock, Writer};
use crate::report::{GraphInfo, HeldPool, Hold, Origin, Retained, Survivor};

/// How much memory was in use at one moment. Taking one looks at no block.
#[derive(Default)]
pub(crate) struct Balance {
    /// In live and pending blocks.
    bytes: u64,
    /// Live or transient.
    blocks: u64,
    graph_bytes: u64,
    lanes: AHashMap<LaneRef, LaneBalance>,
}

#[derive(Clone, Copy, Default)]
struct LaneBalance {
    /// The serial number of the lane's newest block.
    serial: u64,
    /// The bytes that the lane's graphs keep mapped.
    graph_bytes: u64,
}

impl Balance {
    /// Lets go of all that has been dropped, waiting for streams as needed, and counts what is left.
    pub(in crate::pool) fn take(core: &Core) -> Result<Self> {
        let lanes = core.lanes();
        // What a graph has kept may own another graph.
        loop {
            lanes.iter().try_for_each(|&lane| retire_graphs(lane, Patience::Endless))?;
            if !core.device().sweep() {
                break;
            }
        }
        lanes.iter().try_for_each(|&lane| finish_frees(lane, Patience::Endless))?;

        let mut balance = Self::default();
        for mut lane in lanes.into_iter().filter_map(LaneRef::lock) {
            lane.end_quarantine();
            let memory = lane.memory();
            let graph_bytes = memory.held_bytes();
            balance.blocks += memory.transient_count() as u64;
            balance.graph_bytes += graph_bytes;
            balance.lanes.insert(lane.this(), LaneBalance { serial: memory.serial(), graph_bytes });
        }
        let stats = core.stats();
        balance.bytes = stats.allocated_bytes + stats.pending_bytes;
        balance.blocks += stats.live_blocks;
        Ok(balance)
    }

    pub(crate) fn exceeds(&self, earlier: &Self) -> bool {
        self.bytes > earlier.bytes
            || self.blocks > earlier.blocks
            || self.graph_bytes > earlier.graph_bytes
    }
}

/// The blocks that have been allocated since `start` and are still there, and the pools that have grown.
pub(crate) fn since(core: &Core, start: &Balance) -> Retained {
    let mut search = Search::default();
    for lane in core.locked_lanes() {
        let start = start.lanes.get(&lane.this()).copied().unwrap_or_default();
        search.add_blocks(&lane, start.serial);
        search.add_graphs(&lane, start.graph_bytes);
    }
    search.report()
}

/// What has been found under the lanes' locks, with its stacks still to be resolved.
#[derive(Default)]
struct Search {
    blocks: Vec<FoundBlock>,
    /// Each graph, with the name of its pool.
    graphs: Vec<(Arc<Writer>, String)>,
    /// For each pinned block, indices into `graphs`.
    pinned_by: AHashMap<PinnedBlock, Vec<usize>>,
    pools: Vec<FoundPool>,
}

struct FoundBlock {
    this: PinnedBlock,
    copy: BlockCopy,
    pool: String,
    /// What holds the block, apart from its pins.
    holds: Vec<Hold>,
    clones: Vec<CloneOrigin>,
    pins: usize,
}

/// A pool whose graphs keep free bytes mapped.
struct FoundPool {
    name: String,
    bytes: u64,
    /// Indices into [`Search::graphs`].
    graphs: Range<usize>,
}

impl Search {
    /// Adds the lane's blocks whose serial numbers are above `serial`.
    fn add_blocks(&mut self, lane: &Lane, serial: u64) {
        let memory = lane.memory();
        let mut add = |slot: Slot, holds| {
            if memory[slot].serial > serial {
                self.blocks.push(FoundBlock {
                    this: lane.block_ref(slot).into(),
                    copy: memory.copy_of(slot),
                    pool: lane.name().to_owned(),
                    holds,
                    clones: lane.guards().clones(slot),
                    pins: memory[slot].pins as usize,
                });
            }
        };
        for (slot, block) in memory.reachable() {
            let holds = match block.owners {
                0 => Vec::new(),
                _ if block.is_raw() => vec![Hold::Address],
                count => vec![Hold::Handles { count, clones: Vec::new() }],
            };
            add(slot, holds);
        }
        let hold = |stream: &BoundStream| Hold::Stream(stream.handle());
        for (&slot, streams) in memory.waiting().iter() {
            add(slot, streams.iter().map(hold).collect());
        }
        for &slot in lane.guards().unchecked() {
            add(slot, lane.home().map(hold).into_iter().collect());
        }
    }

    /// Adds the lane's graphs, and its pool if they hold more than the `graph_bytes` that they did.
    fn add_graphs(&mut self, lane: &Lane, graph_bytes: u64) {
        let Some(pool) = lane.private() else { return };
        let first = self.graphs.len();
        for graph in pool.graphs().all() {
            for &pin in &graph.pins {
                self.pinned_by.entry(pin).or_default().push(self.graphs.len());
            }
            self.graphs.push((graph.writer.clone(), lane.name().to_owned()));
        }
        let growth = lane.memory().held_bytes().saturating_sub(graph_bytes);
        let bytes = growth.min(lane.memory().held_free_bytes(&RangeSet::new()));
        if bytes > 0 {
            let name = lane.name().to_owned();
            self.pools.push(FoundPool { name, bytes, graphs: first..self.graphs.len() });
        }
    }

    fn report(self) -> Retained {
        let mut symbols = Symbols::default();
        let describe_graph = |index: usize, symbols: &mut Symbols| {
            let (writer, pool) = &self.graphs[index];
            let stack = symbols.stack(writer.stack().clone());
            GraphInfo { name: writer.name().to_string(), pool: pool.clone(), stack }
        };
        let mut retained = Retained::default();
        for FoundBlock { this, copy, pool, mut holds, clones, pins } in self.blocks {
            if let [Hold::Handles { clones: origins, .. }] = &mut holds[..] {
                for CloneOrigin { site, stack } in clones {
                    origins.push(Origin { site, stack: symbols.stack(stack) });
                }
                origins.sort_by_key(|origin| origin.site);
            }
            let graphs = self.pinned_by.get(&this).map_or(&[][..], Vec::as_slice);
            for &index in graphs {
                holds.push(Hold::Pin(Some(describe_graph(index, &mut symbols))));
            }
            // The other pins are those of open captures, or of another allocator's graphs.
            if pins > graphs.len() {
                holds.push(Hold::Pin(None));
            }
            retained.survivors.push(Survivor { block: symbols.block(copy), pool, holds });
        }
        for FoundPool { name, bytes, graphs } in self.pools {
            let graphs = graphs.map(|index| describe_graph(index, &mut symbols)).collect();
            retained.pools.push(HeldPool { name, bytes, graphs });
        }
        retained.survivors.sort_by_key(|found| (Reverse(found.block.bytes), found.block.address));
        retained.pools.sort_by_key(|pool| Reverse(pool.bytes));
        retained
    }
}
