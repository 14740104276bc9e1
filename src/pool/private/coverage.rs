//! Sets of bytes that are added to far more often than they change.

use std::ops::Range;

use rangemap::{RangeMap, RangeSet};

/// Adds `span` to `set`. Most often it is there already, and looking costs much less than inserting.
#[inline]
pub(super) fn include(set: &mut RangeSet<u64>, span: Range<u64>) {
    if set.get(&span.start).is_none_or(|known| known.end < span.end) {
        set.insert(span);
    }
}

/// How many of some footprints touch each byte.
#[derive(Clone, Default)]
pub(crate) struct Coverage(RangeMap<u64, usize>);

impl Coverage {
    pub(crate) fn add(&mut self, footprint: &RangeSet<u64>) {
        for span in footprint.iter() {
            let untouched: Vec<_> = self.0.gaps(span).map(|gap| (gap, 1)).collect();
            self.change(span, 1);
            self.0.extend(untouched);
        }
    }

    /// Undoes one [`add`](Self::add).
    pub(crate) fn remove(&mut self, footprint: &RangeSet<u64>) {
        footprint.iter().for_each(|span| self.change(span, -1));
    }

    /// The bytes that any footprint touches.
    pub(crate) fn spans(&self) -> impl Iterator<Item = &Range<u64>> {
        self.0.iter().map(|(span, _)| span)
    }

    fn change(&mut self, span: &Range<u64>, change: isize) {
        let within = |part: &Range<u64>| part.start.max(span.start)..part.end.min(span.end);
        let parts: Vec<_> =
            self.0.overlapping(span).map(|(part, &count)| (within(part), count)).collect();
        for (part, count) in parts {
            match count.saturating_add_signed(change) {
                0 => self.0.remove(part),
                count => self.0.insert(part, count),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_is_covered_until_its_last_footprint_goes() {
        let [first, second] = [0..20, 10..30].map(|span| RangeSet::from_iter([span, 40..50]));
        let mut coverage = Coverage::default();
        coverage.add(&first);
        coverage.add(&second);
        coverage.remove(&first);
        assert!(coverage.spans().eq(second.iter()));
        coverage.remove(&second);
        assert_eq!(coverage.spans().count(), 0);
    }
}
