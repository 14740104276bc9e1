//! Which moments of a history the page shows.

use std::ops::Range;

use graphpool::snapshot::{Action, Snapshot, StackId};

use crate::analysis::{Moment, Timeline};

const MAX_SAMPLES: Moment = 20_000;
/// Enough for the chart's width.
const MIN_SAMPLES: Moment = 625;
pub const MAX_BLOCKS: usize = 200_000;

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
        let also = failures.iter().map(|failure| failure.moment);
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

    pub fn moments(&self) -> impl Iterator<Item = Moment> {
        self.0.iter().copied()
    }

    /// The position of the first sample that is not before `moment`.
    pub fn at(&self, moment: Moment) -> u64 {
        self.0.partition_point(|&sample| sample < moment) as u64
    }

    /// The positions of the samples among `moments`.
    pub fn within(&self, moments: &Range<Moment>) -> Range<u64> {
        self.at(moments.start)..self.at(moments.end)
    }
}

/// A request that has failed.
pub struct Failure {
    pub moment: Moment,
    pub request: u64,
    pub stack: StackId,
}

/// All of them, oldest first.
pub fn failures(snapshot: &Snapshot) -> Vec<Failure> {
    let failed =
        (1..).zip(&snapshot.events).filter(|(_, event)| event.action == Action::OutOfMemory);
    let mut failures: Vec<_> = failed
        .map(|(moment, event)| Failure { moment, request: event.size, stack: event.stack })
        .collect();
    if let Some(shortage) = &snapshot.out_of_memory {
        let moment = snapshot.events.len() as Moment;
        failures.pop_if(|last| last.moment == moment);
        failures.push(Failure { moment, request: shortage.request, stack: shortage.stack });
    }
    failures
}
