//! What the page is given for one device. Its size is bounded, however long the history.
//!
//! The page knows only some moments, its *samples*: all of a short history, and of a long one the
//! peak of each stretch. It gets the blocks that are there at any sample, or if those are too many,
//! the ones that cover the most of the chart. Totals and the numbers of events are always exact.

use std::cmp::Reverse;
use std::ops::Range;

use graphpool::snapshot::{Event, Snapshot};
use serde::Serialize;

use super::blocks::{Block, blocks};
use super::samples::{Failure, MAX_BLOCKS, Samples, failures};
use super::spans::spans;
use super::tables::{Names, Tables};
use crate::analysis::{Moment, Timeline};
use crate::inspect::{Finding, Report};
use crate::text::count;

/// Rows are arrays, to keep the page small. `device.js` names their fields, and most are positions in `names`.
#[derive(Serialize)]
pub struct Device {
    identity: String,
    findings: Vec<Finding>,
    /// What the history lacks, and what the page leaves out.
    caveats: Vec<String>,
    /// Whether events are missing before the first, and whether some are at unknown places.
    lacks_start: bool,
    has_gaps: bool,
    /// The samples by which some event must have happened that the history has skipped.
    omissions: Vec<u64>,
    samples: Vec<Sample>,
    failures: Vec<FailureRow>,
    /// By address, as the spans are.
    blocks: Vec<BlockRow>,
    spans: Vec<SpanRow>,
    #[serde(flatten)]
    names: Names,
}

/// Events so far, microseconds since the first, live bytes, reserved bytes, and the latest event.
type Sample = (Moment, u64, u64, u64, Option<EventRow>);

/// Action, address, bytes, stream, pool, stack and note.
type EventRow = (&'static str, u64, u64, u64, u64, u64, u64);

/// Sample, request and stack.
type FailureRow = [u64; 3];

/// Address, bytes, pool, stream, stack, note and flags. Then the samples at which it is first live, is first not,
/// and is first gone. Then the events of its allocation and its free, or 0.
type BlockRow = [u64; 12];

/// Address, bytes, first sample, the sample after the last, pool, stream, and 1 if it is expandable and if asleep.
type SpanRow = [u64; 8];

impl Device {
    pub fn of(snapshot: &Snapshot) -> Self {
        let (timeline, failures) = (Timeline::of(snapshot), failures(snapshot));
        let (samples, mut tables) = (Samples::of(&timeline, &failures), Tables::default());
        let Report { findings, missing: mut caveats, identity, pinned_host_memory, .. } =
            Report::of("", snapshot, &timeline, 10);
        caveats.extend(pinned_host_memory);
        if samples.count() < timeline.live.len() {
            let (shown, all) = (samples.count() as u64, snapshot.events.len() as u64);
            caveats.push(format!("{} shown of {}", count(shown, "peak"), count(all, "event")));
        }

        let mut blocks = blocks(snapshot, &timeline, &samples);
        let left_out =
            keep_largest(&mut blocks, |block| area(block.bytes, &(block.live.start..block.gone)));
        if left_out > 0 {
            caveats.push(format!("{} counted but not drawn", count(left_out, "small block")));
        }
        blocks.sort_by_key(|block| block.address);

        let mut spans = span_rows(snapshot, &samples, &mut tables);
        let left_out = keep_largest(&mut spans, |span| area(span[1], &(span[2]..span[3])));
        if left_out > 0 {
            caveats.push(format!("{} not drawn", count(left_out, "small segment")));
        }
        spans.sort_unstable();

        let missing = &snapshot.missing;
        let failure_row =
            |Failure { moment, request, stack }| [samples.at(moment), request, tables.stack(stack)];
        Self {
            identity,
            findings,
            caveats,
            lacks_start: missing.began_mid_run || missing.overwritten > 0 || missing.trimmed > 0,
            has_gaps: missing.gaps > 0 || missing.unknown > 0,
            omissions: omissions(&timeline, &samples),
            failures: failures.into_iter().map(failure_row).collect(),
            samples: sample_rows(snapshot, &timeline, &samples, &mut tables),
            blocks: blocks.into_iter().map(|block| block_row(block, &mut tables)).collect(),
            spans,
            names: tables.into_names(snapshot),
        }
    }

    /// How well it would do to open the page on: a failure comes first, then any finding, and then size.
    pub fn interest(&self) -> impl Ord + use<> {
        let most_reserved = self.samples.iter().map(|sample| sample.3).max();
        (!self.failures.is_empty(), !self.findings.is_empty(), most_reserved)
    }
}

fn sample_rows(
    snapshot: &Snapshot,
    timeline: &Timeline,
    samples: &Samples,
    tables: &mut Tables,
) -> Vec<Sample> {
    let first = snapshot.events.iter().map(|event| event.time_us).find(|&time| time > 0);
    let row = |moment: Moment| {
        let (at, event) = (moment as usize, snapshot.events[..moment as usize].last());
        let time = event.map_or(0, |event| event.time_us).saturating_sub(first.unwrap_or(0));
        let event =
            event.map(|&Event { action, address, size, stream, pool, stack, note, .. }| {
                (
                    action.name(),
                    address,
                    size,
                    tables.stream(stream),
                    tables.pool(pool),
                    tables.stack(stack),
                    tables.note(note),
                )
            });
        (moment, time, timeline.live[at], timeline.reserved[at], event)
    };
    samples.moments().map(row).collect()
}

fn block_row(block: Block, tables: &mut Tables) -> BlockRow {
    let [born, died] = block.events;
    [
        block.address,
        block.bytes,
        tables.pool(block.pool),
        tables.stream(block.stream),
        tables.stack(block.stack),
        tables.note(block.note),
        block.flags,
        block.live.start,
        block.live.end,
        block.gone,
        born.into(),
        died.into(),
    ]
}

fn span_rows(snapshot: &Snapshot, samples: &Samples, tables: &mut Tables) -> Vec<SpanRow> {
    let rows = spans(snapshot).into_iter().map(|span| {
        let (Range { start, end }, when, tenure) =
            (span.addresses, samples.within(&span.moments), span.tenure);
        let (pool, stream) = (tables.pool(tenure.pool), tables.stream(tenure.stream));
        [
            start,
            end - start,
            when.start,
            when.end,
            pool,
            stream,
            tenure.expandable.into(),
            tenure.asleep.into(),
        ]
    });
    rows.filter(|span| span[2] < span[3]).collect()
}

fn omissions(timeline: &Timeline, samples: &Samples) -> Vec<u64> {
    let starts =
        timeline.lives.iter().filter(|life| life.lacks_start()).map(|life| life.span.start);
    let ends = timeline.lives.iter().filter(|life| life.lacks_end()).map(|life| life.span.end);
    let mut all: Vec<_> = starts.chain(ends).map(|moment| samples.at(moment)).collect();
    all.sort_unstable();
    all.dedup();
    all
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
