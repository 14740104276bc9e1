//! Which addresses were reserved when, for the map of a moment that is not the last.

use std::ops::Range;

use graphpool::snapshot::{Action, PoolIndex, Snapshot};
use rangemap::RangeMap;

use crate::analysis::{self, Moment};

pub struct Span {
    pub addresses: Range<u64>,
    pub moments: Range<Moment>,
    pub tenure: Tenure,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Tenure {
    pub pool: Option<PoolIndex>,
    /// Whether it is one segment with an expandable neighbour.
    pub expandable: bool,
    pub stream: u64,
    /// Whether it is asleep at the end.
    pub asleep: bool,
    /// Where it started and when it was released, which also keep neighbours apart in a map.
    start: u64,
    until: Moment,
}

/// Undoes the history from the segments. The result is in order of address.
pub fn spans(snapshot: &Snapshot) -> Vec<Span> {
    let (mut spans, mut reserved) = (Vec::new(), RangeMap::new());
    for segment in snapshot.segments.iter().filter(|segment| segment.size > 0) {
        let (start, pool, expandable) = (segment.address, Some(segment.pool), segment.expandable);
        let tenure = Tenure {
            pool,
            expandable,
            stream: segment.stream,
            asleep: segment.asleep,
            start,
            until: Moment::MAX,
        };
        reserved.insert(start..start + segment.size, tenure);
    }
    for (index, event) in snapshot.events.iter().enumerate().rev() {
        let (moment, start) = (index as Moment + 1, event.address);
        let range = analysis::addresses(start, event.size);
        match event.action {
            _ if range.is_empty() => {}
            Action::SegmentAlloc | Action::SegmentMap => {
                spans.extend(reserved.overlapping(&range).map(|(held, &tenure)| {
                    let addresses = held.start.max(range.start)..held.end.min(range.end);
                    Span { addresses, moments: moment..tenure.until, tenure }
                }));
                reserved.remove(range);
            }
            Action::SegmentFree | Action::SegmentUnmap => {
                let expandable = event.action == Action::SegmentUnmap;
                reserved.insert(
                    range,
                    Tenure {
                        pool: event.pool,
                        expandable,
                        stream: event.stream,
                        asleep: false,
                        start,
                        until: moment,
                    },
                );
            }
            _ => {}
        }
    }
    let older = reserved.into_iter();
    spans.extend(older.map(|(addresses, tenure)| Span {
        addresses,
        moments: 0..tenure.until,
        tenure,
    }));
    spans.sort_by_key(|span| span.addresses.start);
    spans
}
