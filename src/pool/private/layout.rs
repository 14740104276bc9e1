//! Where a capture has put each of its blocks, so that another capture can do the same.

use std::collections::VecDeque;
use std::ops::Range;
use std::panic::Location;

use ahash::AHashMap;
use rangemap::RangeSet;

use super::PlannedOffsets;
use super::planned_offsets::PlannedSpan;
use crate::pool::memory::{Memory, Slot};
use crate::report::own_source;

/// For each branch, its blocks in the order of their allocation.
#[derive(Default)]
pub(crate) struct Layout(Vec<Vec<Placed>>);

struct Placed {
    arena: usize,
    span: Range<u64>,
    site: &'static Location<'static>,
    serial: u64,
}

/// Names a byte in a way that does not depend on where a capture's blocks have gone.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Place {
    /// In the block that `branch` has allocated at some `index`.
    Own {
        branch: usize,
        index: usize,
        offset: u64,
    },
    Outside {
        address: u64,
    },
}

/// Relates the addresses of two captures that have made the same blocks, but not all in the same places.
#[derive(Default)]
pub(crate) struct Relocation {
    /// For each distance that some blocks have moved, the addresses that they had before. A kernel may be
    /// given the end of a block, so these include that.
    by_distance: AHashMap<u64, RangeSet<u64>>,
}

impl Layout {
    pub(super) fn add(&mut self, branch: usize, memory: &Memory, slot: Slot) {
        self.0.resize_with(self.0.len().max(branch + 1), Vec::new);
        let block = &memory[slot];
        self.0[branch].push(Placed {
            arena: slot.arena(),
            span: block.span(),
            site: block.site,
            serial: block.serial,
        });
    }

    /// A plan that puts each block where it was.
    pub(crate) fn as_plan(&self) -> PlannedOffsets {
        let planned = |block: &Placed| PlannedSpan { arena: block.arena, span: block.span.clone() };
        let of_branch = |blocks: &Vec<Placed>| blocks.iter().map(planned).collect::<VecDeque<_>>();
        // The pages are held by the graph that this layout is of.
        PlannedOffsets::new(self.0.iter().map(of_branch).collect(), RangeSet::new())
    }

    /// How the blocks have moved in a `later` capture of the same code.
    pub(crate) fn relocation_to(&self, later: &Self) -> Relocation {
        let mut relocation = Relocation::default();
        for (before, after) in self.0.iter().zip(&later.0).flat_map(|(a, b)| a.iter().zip(b)) {
            let distance = after.span.start.wrapping_sub(before.span.start);
            if distance != 0 {
                let moved = relocation.by_distance.entry(distance).or_default();
                moved.insert(before.span.start..before.span.end + 1);
            }
        }
        relocation
    }

    /// The length and the place of each of `views`, which are lengths and addresses in live blocks. The result is
    /// sorted.
    pub(crate) fn places_of(&self, views: &[(usize, u64)]) -> Vec<(usize, Place)> {
        let mut views = views.to_vec();
        views.sort_unstable_by_key(|&(_, address)| address);
        let mut places: Vec<_> =
            views.iter().map(|&(_, address)| (0, Place::Outside { address })).collect();
        let first_from = |start| views.partition_point(|&(_, address)| address < start);
        for (branch, blocks) in self.0.iter().enumerate() {
            for (index, block) in blocks.iter().enumerate() {
                for view in first_from(block.span.start)..first_from(block.span.end) {
                    // The newest block to have had these bytes is the live one.
                    let offset = views[view].1 - block.span.start;
                    places[view] =
                        places[view].max((block.serial, Place::Own { branch, index, offset }));
                }
            }
        }
        let mut places: Vec<_> =
            views.iter().zip(places).map(|(&(len, _), (_, place))| (len, place)).collect();
        places.sort_unstable();
        places
    }

    /// The user's calls that have allocated blocks at `addresses`, latest first.
    pub(crate) fn sites_at(&self, addresses: &[u64]) -> Vec<&'static Location<'static>> {
        let mut sites = Vec::new();
        for block in self.0.iter().flatten().rev() {
            let is_used = addresses.iter().any(|address| block.span.contains(address));
            if is_used && own_source(block.site).is_none() && !sites.contains(&block.site) {
                sites.push(block.site);
            }
        }
        sites
    }

    pub(crate) fn host_bytes(&self) -> u64 {
        self.0.iter().map(|blocks| (blocks.capacity() * size_of::<Placed>()) as u64).sum()
    }
}

impl Relocation {
    /// Whether every block is where it was.
    pub(crate) fn is_empty(&self) -> bool {
        self.by_distance.is_empty()
    }

    /// Whether the two addresses are the same place in a block that has moved.
    pub(crate) fn maps(&self, before: u64, after: u64) -> bool {
        let moved = self.by_distance.get(&after.wrapping_sub(before));
        moved.is_some_and(|spans| spans.contains(&before))
    }
}
