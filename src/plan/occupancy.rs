//! Which offsets are taken at which moments.
//!
//! Two blocks collide if one is made during the other's life. So a segment tree over the moments keeps two
//! sets of offsets at each node: those of the blocks that are made within it, and of those that outlive all of
//! it. Neighbours merge, so in a tight packing a search meets far fewer spans than there are live blocks.

use std::ops::Range;

use smallvec::SmallVec;

use super::Item;

/// A search looks at no more than the highest this many spans of any set. That bounds its cost, and misses
/// holes only among thousands of live blocks whose lives follow no pattern.
const DEPTH: usize = 256;

/// Ascending, and with no two touching.
#[derive(Clone, Default)]
struct Spans(SmallVec<[(u64, u64); 1]>);

impl Spans {
    fn add(&mut self, span: &Range<u64>) {
        let first = self.0.partition_point(|&(_, end)| end < span.start);
        let touched = self.0[first..].iter().take_while(|&&(start, _)| start <= span.end).count();
        if touched == 0 {
            return self.0.insert(first, (span.start, span.end));
        }
        self.0[first] =
            (span.start.min(self.0[first].0), span.end.max(self.0[first + touched - 1].1));
        if touched > 1 {
            self.0.drain(first + 1..first + touched);
        }
    }
}

#[derive(Clone)]
pub(super) struct Occupancy {
    /// Node 1 is the root, the children of `n` are `2n` and `2n + 1`, and the leaves come last.
    made: Vec<Spans>,
    outliving: Vec<Spans>,
    leaves: usize,
    /// How many steps all its searches have taken.
    pub work: u64,
}

impl Occupancy {
    pub(super) fn new(moments: usize) -> Self {
        let leaves = moments.next_power_of_two();
        let nodes = vec![Spans::default(); 2 * leaves];
        Self { made: nodes.clone(), outliving: nodes, leaves, work: 0 }
    }

    /// Keeps the blocks that are made during `life` off `span`.
    pub(super) fn cover(&mut self, span: &Range<u64>, life: &[Range<usize>]) {
        for_each_within(self.leaves, life, |node| self.outliving[node].add(span));
    }

    pub(super) fn insert(&mut self, moment: usize, item: &Item, offset: u64) {
        let span = offset..offset + item.len;
        self.cover(&span, &item.life);
        around(self.leaves, moment).for_each(|node| self.made[node].add(&span));
    }

    /// The lowest offset in `window` at which `item` collides with nothing.
    pub(super) fn lowest(
        &mut self,
        moment: usize,
        item: &Item,
        window: &Range<u64>,
    ) -> Option<u64> {
        let mut sets: SmallVec<[&[(u64, u64)]; 64]> =
            around(self.leaves, moment).map(|node| &self.outliving[node].0[..]).collect();
        for_each_within(self.leaves, &item.life, |node| sets.push(&self.made[node].0));
        self.work += 4 * sets.len() as u64;

        let deep = sets.iter().filter_map(|spans| {
            Some(
                spans
                    [spans.partition_point(|&(start, _)| start < window.end).checked_sub(DEPTH)?]
                .1,
            )
        });
        let (mut offset, mut before) = (deep.fold(window.start, u64::max), u64::MAX);
        sets.iter_mut()
            .for_each(|spans| *spans = &spans[spans.partition_point(|&(_, end)| end <= offset)..]);
        // Each set pushes the offset up in turn, until none does.
        while offset != before && offset + item.len <= window.end {
            before = offset;
            sets.retain(|spans| {
                let len = spans.len();
                while let [(start, end), rest @ ..] = *spans
                    && *start < offset + item.len
                {
                    (offset, *spans) = (offset.max(*end), rest);
                }
                self.work += 1 + (len - spans.len()) as u64;
                !spans.is_empty()
            });
        }
        (offset + item.len <= window.end).then_some(offset)
    }
}

/// The nodes that contain `moment`.
fn around(leaves: usize, moment: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(leaves + moment), |&node| (node > 1).then_some(node / 2))
}

/// Visits the fewest nodes that make up `life`.
fn for_each_within(leaves: usize, life: &[Range<usize>], mut visit: impl FnMut(usize)) {
    for moments in life {
        let (mut low, mut high) = (leaves + moments.start, leaves + moments.end);
        while low < high {
            if low % 2 == 1 {
                visit(low);
            }
            if high % 2 == 1 {
                visit(high - 1);
            }
            (low, high) = (low.div_ceil(2), high / 2);
        }
    }
}
