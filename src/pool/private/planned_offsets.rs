//! The plan that a capture is following.

use std::collections::VecDeque;
use std::ops::Range;

use rangemap::RangeSet;

/// Where one block is meant to go.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct PlannedSpan {
    pub arena: usize,
    pub span: Range<u64>,
}

/// The default is a plan that has no place for anything, so that every block strays.
#[derive(Default)]
pub(crate) struct PlannedOffsets {
    /// For each branch, the spans of the blocks that it has yet to allocate, in order.
    remaining: Vec<VecDeque<PlannedSpan>>,
    /// The pages under all the plan's spans. They have been backed, and must stay so.
    pages: RangeSet<u64>,
    /// How many blocks have gone somewhere other than their planned span.
    misplaced: u64,
}

impl PlannedOffsets {
    pub(crate) fn new(by_branch: Vec<VecDeque<PlannedSpan>>, pages: RangeSet<u64>) -> Self {
        Self { remaining: by_branch, pages, misplaced: 0 }
    }

    /// Where the next block of `branch` is meant to go.
    pub(super) fn next(&self, branch: usize) -> Option<PlannedSpan> {
        self.remaining.get(branch)?.front().cloned()
    }

    /// Notes where the next block of `branch` has really gone.
    pub(super) fn placed(&mut self, branch: usize, span: Range<u64>) {
        let planned = self.remaining.get_mut(branch).and_then(VecDeque::pop_front);
        self.misplaced += u64::from(planned.is_none_or(|planned| planned.span != span));
    }

    /// How many blocks have gone elsewhere, or have not been allocated at all.
    pub(crate) fn strays(&self) -> u64 {
        self.misplaced + self.remaining.iter().map(|spans| spans.len() as u64).sum::<u64>()
    }

    pub(super) fn pages(&self) -> impl Iterator<Item = Range<u64>> {
        self.pages.iter().cloned()
    }

    pub(super) fn give_up_pages(&mut self) {
        self.pages.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn misplaced_extra_and_missing_blocks_all_stray() {
        let spans = [0..512, 512..1024, 1024..1536].map(|span| PlannedSpan { arena: 1, span });
        let mut plan = PlannedOffsets::new(vec![spans.into()], RangeSet::new());
        plan.placed(0, 0..512);
        plan.placed(0, 4096..4608);
        plan.placed(1, 8192..8704);
        assert_eq!(plan.next(0).unwrap().span, 1024..1536);
        assert_eq!(plan.strays(), 3);
    }
}
