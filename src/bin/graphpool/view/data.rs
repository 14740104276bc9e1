//! What the page is given. Its size is bounded, however long the history.
//!
//! The page knows only some moments, its *samples*: all of a short history, and of a long one the
//! peak of each stretch. Totals are exact at every sample. Of the blocks that are live at any, it
//! gets those that cover the most of the chart.

use std::cmp::Reverse;
use std::hash::Hash;
use std::ops::Range;

use ahash::AHashMap;
use graphpool::snapshot::{Action, BlockState, PoolIndex, Snapshot, StackId};
use serde::Serialize;

use super::spans::spans;
use crate::analysis::{self, Moment, Sites, Timeline};
use crate::text::count;

const MAX_SAMPLES: Moment = 20_000;
const MAX_BLOCKS: usize = 200_000;
const MAX_FAILURES: usize = 100;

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
        let samples = Samples::of(&timeline, failures.iter().map(|&(moment, ..)| moment));
        let (mut pools, mut stacks) = (Table::default(), Table::default());
        let mut caveats = analysis::caveats(&snapshot.missing);
        if samples.0.len() < timeline.live.len() {
            let (shown, all) = (samples.0.len() as u64, snapshot.events.len() as u64);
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

/// In order. The first and the last moment are among them.
struct Samples(Vec<Moment>);

impl Samples {
    fn of(timeline: &Timeline, also: impl Iterator<Item = Moment>) -> Self {
        let count = timeline.end() + 1;
        let stride = count.div_ceil(MAX_SAMPLES);
        let starts = (0..count).step_by(stride as usize);
        let peaks = starts.map(|start| timeline.peak(start..count.min(start + stride)));
        let mut moments: Vec<_> = peaks.chain(also).chain([0, timeline.end()]).collect();
        moments.sort_unstable();
        moments.dedup();
        Self(moments)
    }

    fn within(&self, moments: &Range<Moment>) -> Range<u64> {
        let first_from = |moment| self.0.partition_point(|&sample| sample < moment) as u64;
        first_from(moments.start)..first_from(moments.end)
    }

    fn rows(&self, snapshot: &Snapshot, timeline: &Timeline) -> Vec<[u64; 4]> {
        let first = snapshot.events.iter().map(|event| event.time_us).find(|&time| time > 0);
        let rows = self.0.iter().map(|&moment| moment as usize).map(|at| {
            let time = snapshot.events[..at].last().map_or(0, |event| event.time_us);
            let time = time.saturating_sub(first.unwrap_or(0));
            [at as u64, time, timeline.live[at], timeline.reserved[at]]
        });
        rows.collect()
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

/// The last requests that failed, newest first: when, for how much, and by whom.
fn failures(snapshot: &Snapshot) -> Vec<(Moment, u64, StackId)> {
    let events = snapshot.events.iter().enumerate().rev();
    let failed = events.filter(|(_, event)| event.action == Action::OutOfMemory);
    let recorded = failed.map(|(index, event)| (index as Moment + 1, event.size, event.stack));
    let end = snapshot.events.len() as Moment;
    let last = snapshot.out_of_memory.iter().map(|it| (end, it.request, it.stack));
    let mut failures: Vec<_> = last.chain(recorded).take(MAX_FAILURES).collect();
    failures.dedup_by_key(|&mut (moment, ..)| moment);
    failures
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
