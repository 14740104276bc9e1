//! Which moments of a history the page shows.

use std::ops::Range;

use graphpool::snapshot::{Action, Snapshot, StackId};

use crate::analysis::{Moment, Timeline};

const MAX_SAMPLES: Moment = 20_000;
/// Enough for the chart's width.
const MIN_SAMPLES: Moment = 625;
pub const MAX_BLOCKS: usize = 200_000;
const MAX_FAILURES: usize = 100;

/// In order. The first and the last moment are among them.
pub struct Samples(Vec<Moment>);

impl Samples {
    /// A few moments with all their blocks say more than many with holes in them.
    pub fn of(timeline: &Timeline, failures: &[Failure]) -> Self {
        let mut most = MAX_SAMPLES;
        loop {
            let samples = Self::peaks(timeline, most, failures);
            // Blocks that are live at either end are there however few the samples.
            let brief = timeline.lives.iter().map(|life| &life.span);
            let brief = brief.filter(|span| span.start > 0 && span.end <= timeline.end());
            let seen = brief.filter(|span| !samples.within(span).is_empty()).count();
            if seen <= MAX_BLOCKS / 2 || most <= MIN_SAMPLES {
                return samples;
            }
            most /= 2;
        }
    }

    fn peaks(timeline: &Timeline, most: Moment, failures: &[Failure]) -> Self {
        let also = failures.iter().map(|&(moment, ..)| moment);
        let count = timeline.end() + 1;
        let stride = count.div_ceil(most);
        let starts = (0..count).step_by(stride as usize);
        let peaks = starts.map(|start| timeline.peak(start..count.min(start + stride)));
        let mut moments: Vec<_> = peaks.chain(also).chain([0, timeline.end()]).collect();
        moments.sort_unstable();
        moments.dedup();
        Self(moments)
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// The positions of the samples among `moments`.
    pub fn within(&self, moments: &Range<Moment>) -> Range<u64> {
        let first_from = |moment| self.0.partition_point(|&sample| sample < moment) as u64;
        first_from(moments.start)..first_from(moments.end)
    }

    pub fn rows(&self, snapshot: &Snapshot, timeline: &Timeline) -> Vec<[u64; 4]> {
        let first = snapshot.events.iter().map(|event| event.time_us).find(|&time| time > 0);
        let rows = self.0.iter().map(|&moment| moment as usize).map(|at| {
            let time = snapshot.events[..at].last().map_or(0, |event| event.time_us);
            let time = time.saturating_sub(first.unwrap_or(0));
            [at as u64, time, timeline.live[at], timeline.reserved[at]]
        });
        rows.collect()
    }
}

/// When a request failed, its size, and who made it.
pub type Failure = (Moment, u64, StackId);

/// The last of them, newest first.
pub fn failures(snapshot: &Snapshot) -> Vec<Failure> {
    let events = snapshot.events.iter().enumerate().rev();
    let failed = events.filter(|(_, event)| event.action == Action::OutOfMemory);
    let recorded = failed.map(|(index, event)| (index as Moment + 1, event.size, event.stack));
    let end = snapshot.events.len() as Moment;
    let last = snapshot.out_of_memory.iter().map(|it| (end, it.request, it.stack));
    let mut failures: Vec<_> = last.chain(recorded).take(MAX_FAILURES).collect();
    failures.dedup_by_key(|&mut (moment, ..)| moment);
    failures
}
