//! What the page is given. Its size is bounded, however long the history.
//!
//! The page knows only some moments, its *samples*: all of a short history, and of a long one the
//! peak of each stretch. It gets the blocks that are live at any sample, or if those are too many,
//! the ones that cover the most of the chart. Totals are always exact.

use std::cmp::Reverse;
use std::hash::Hash;
use std::ops::Range;

use ahash::AHashMap;
use graphpool::snapshot::{BlockState, PoolIndex, Snapshot, StackId};
use serde::Serialize;

use super::samples::{MAX_BLOCKS, Samples, failures};
use super::spans::spans;
use crate::analysis::{self, Moment, Sites, Timeline};
use crate::text::count;

/// Rows are arrays, to keep the page small. `page.js` names their fields.
#[derive(Serialize)]
pub struct Page {
    file: String,
    identity: String,
    caveats: Vec<String>,
    /// Events so far, microseconds since the first, live bytes and reserved bytes.
    samples: Vec<[u64; 4]>,
    /// Sample, request and stack.
    failures: Vec<[u64; 3]>,
    /// Address, bytes, first sample, the sample after the last, pool, stack and state. By address.
    blocks: Vec<[u64; 7]>,
    /// Address, bytes, first sample, the sample after the last, pool, and 1 if it is expandable.
    spans: Vec<[u64; 6]>,
    pools: Vec<String>,
    /// Site and frames.
    stacks: Vec<(u64, Vec<u64>)>,
    /// Line and library function.
    sites: Vec<(String, Option<String>)>,
    /// Text, and whether it is the user's code.
    frames: Vec<(String, bool)>,
}

impl Page {
    pub fn of(file: String, snapshot: &Snapshot) -> Self {
        let (timeline, failures) = (Timeline::of(snapshot), failures(snapshot));
        let samples = Samples::of(&timeline, &failures);
        let (mut pools, mut stacks) = (Table::default(), Table::default());
        let mut caveats = analysis::caveats(&snapshot.missing);
        if samples.count() < timeline.live.len() {
            let (shown, all) = (samples.count() as u64, snapshot.events.len() as u64);
            caveats.push(format!("{} shown of {}", count(shown, "peak"), count(all, "event")));
        }

        let mut blocks = blocks(snapshot, &timeline, &samples);
        let left_out = keep_largest(&mut blocks, |block| area(block.bytes, &block.samples));
        if left_out > 0 {
            caveats.push(format!("{} counted but not drawn", count(left_out, "small block")));
        }
        blocks.sort_by_key(|block| block.address);
        let blocks =
            blocks.into_iter().map(|Block { address, bytes, samples, pool, stack, state }| {
                [
                    address,
                    bytes,
                    samples.start,
                    samples.end,
                    pools.index(pool),
                    stacks.index(stack),
                    state,
                ]
            });
        let blocks = blocks.collect();

        let mut spans: Vec<_> = (spans(snapshot).into_iter())
            .map(|span| {
                let (Range { start, end }, when) = (span.addresses, samples.within(&span.moments));
                let (pool, expandable) = (pools.index(span.tenure.pool), span.tenure.expandable);
                [start, end - start, when.start, when.end, pool, expandable.into()]
            })
            .filter(|span| span[2] < span[3])
            .collect();
        let left_out = keep_largest(&mut spans, |span| area(span[1], &(span[2]..span[3])));
        if left_out > 0 {
            caveats.push(format!("{} not drawn", count(left_out, "small segment")));
        }
        spans.sort_unstable();

        let failures = failures.into_iter().map(|(moment, request, stack)| {
            [samples.within(&(moment..moment)).start, request, stacks.index(stack)]
        });
        let failures = failures.collect();

        let mut names = Sites::new(&snapshot.stacks);
        let (mut sites, mut frames) = (Table::default(), Table::default());
        let stacks = stacks.keys.into_iter().map(|stack| {
            let own = names.frames(stack).into_iter().map(|frame| frames.index(frame));
            (sites.index(names.of(stack)), own.collect())
        });
        Self {
            file,
            identity: analysis::identity(snapshot),
            caveats,
            samples: samples.rows(snapshot, &timeline),
            failures,
            blocks,
            spans,
            pools: pools.keys.into_iter().map(|pool| pool_title(snapshot, pool)).collect(),
            stacks: stacks.collect(),
            sites: sites.keys.into_iter().map(|site| names.describe(site)).collect(),
            frames: frames
                .keys
                .into_iter()
                .map(|id| (names.label(id), names.is_users(id)))
                .collect(),
        }
    }
}

struct Block {
    address: u64,
    bytes: u64,
    samples: Range<u64>,
    pool: Option<PoolIndex>,
    stack: StackId,
    /// 0 for live, 1 for pending and 2 for held by graphs.
    state: u64,
}

fn blocks(snapshot: &Snapshot, timeline: &Timeline, samples: &Samples) -> Vec<Block> {
    let live = timeline.lives.iter().map(|life| {
        let (samples, pool, stack) = (samples.within(&life.span), life.pool, life.stack);
        Block { address: life.address, bytes: life.bytes, samples, pool, stack, state: 0 }
    });
    // Only the segments tell of the other states, so they are known at the end alone.
    let held = snapshot.blocks().filter_map(|(segment, block)| {
        let state = match block.state {
            BlockState::Pending => 1,
            BlockState::GraphHeld => 2,
            _ => return None,
        };
        let samples = samples.within(&(timeline.end()..Moment::MAX));
        let (pool, stack) = (Some(segment.pool), block.stack);
        Some(Block { address: block.address, bytes: block.size, samples, pool, stack, state })
    });
    live.chain(held).filter(|block| !block.samples.is_empty()).collect()
}

fn pool_title(snapshot: &Snapshot, pool: Option<PoolIndex>) -> String {
    let kind = if analysis::is_private(snapshot, pool) { "Graph pool" } else { "Pool" };
    match pool {
        Some(_) => format!("{kind} {}", analysis::pool_name(snapshot, pool)),
        None => "Released since, from a pool that the file does not name".to_owned(),
    }
}

fn area(bytes: u64, samples: &Range<u64>) -> u64 {
    bytes.saturating_mul(samples.end - samples.start)
}

/// Returns how many items did not fit.
fn keep_largest<T>(items: &mut Vec<T>, size: impl Fn(&T) -> u64) -> u64 {
    let extra = items.len().saturating_sub(MAX_BLOCKS);
    if extra > 0 {
        items.select_nth_unstable_by_key(MAX_BLOCKS, |item| Reverse(size(item)));
        items.truncate(MAX_BLOCKS);
    }
    extra as u64
}

/// Numbers keys in the order in which they are first met.
struct Table<K> {
    keys: Vec<K>,
    indices: AHashMap<K, u64>,
}

impl<K> Default for Table<K> {
    fn default() -> Self {
        Self { keys: Vec::new(), indices: AHashMap::new() }
    }
}

impl<K: Copy + Eq + Hash> Table<K> {
    fn index(&mut self, key: K) -> u64 {
        *self.indices.entry(key).or_insert_with(|| {
            self.keys.push(key);
            self.keys.len() as u64 - 1
        })
    }
}
