//! What a rehearsal learns: each block's size, and which other blocks it must not share bytes with.

use ahash::AHashMap;
use rangemap::RangeSet;

use super::{Branches, Clock};
use crate::device::PAGE;
use crate::heap::NodeId;
use crate::plan::{Item, Life, ShadowArena};
use crate::pool::memory::{BlockId, LARGE, Request, SMALL, Slot};

/// The notes of a rehearsal that is under way. Its *time* is the number of allocations so far.
pub(super) struct Log {
    /// One for each allocation, so an entry's index is the time of its allocation.
    entries: Vec<Entry>,
    /// For each block that still has its bytes, an index into `entries`.
    occupying: AHashMap<Slot, usize>,
    /// The blocks of earlier recordings that the rehearsal has freed, and at what time.
    freed_earlier: Vec<(BlockId, usize)>,
    /// The rehearsal is a warm-up that has used a second stream. With no graph to read, it cannot know
    /// what is ordered after what.
    has_forked: bool,
    /// Indexed by [`SMALL`] and [`LARGE`]. A rehearsal itself puts all its blocks among the large ones.
    unplanned: Box<[ShadowArena; 2]>,
}

impl Default for Log {
    fn default() -> Self {
        let (entries, occupying, freed_earlier) = Default::default();
        let unplanned = Box::new([(); 2].map(|()| ShadowArena::new(PAGE)));
        Self { entries, occupying, freed_earlier, has_forked: false, unplanned }
    }
}

struct Entry {
    len: u64,
    address: u64,
    /// The shadow arena that has the block, its span there, and the offset of that.
    unplanned: Option<(usize, NodeId, u64)>,
    branch: usize,
    /// The nodes that the branch had behind it at the allocation.
    now: Clock,
    /// The time at which the block gave its bytes back, and the release that a later user must follow.
    end: Option<(usize, usize)>,
}

/// What a rehearsal has learnt, in the form that the planner takes.
#[derive(Clone, Default)]
pub(crate) struct Lifetimes {
    /// The rehearsal's blocks: all those of the first branch in order, then the second's, and so on.
    pub items: Vec<Item>,
    /// How many of the items each branch allocates.
    pub branch_lens: Vec<usize>,
    /// For each earlier block that the rehearsal frees, how long that block is still in the way.
    pub freed: AHashMap<BlockId, Life>,
    /// The addresses of the earlier outputs that the rehearsal reads.
    pub reads: RangeSet<u64>,
    /// The addresses that the rehearsal had to keep off.
    pub off_limits: RangeSet<u64>,
}

impl Log {
    pub(super) fn allocated(
        &mut self,
        slot: Slot,
        address: u64,
        request: Request,
        branch: usize,
        now: Clock,
    ) {
        let (arena, len) = (Request { planned: false, ..request }.arena(), request.len());
        let unplanned =
            self.unplanned[arena].allocate(len).map(|(node, offset)| (arena, node, offset));
        self.occupying.insert(slot, self.entries.len());
        self.entries.push(Entry { len, address, unplanned, branch, now, end: None });
    }

    /// Notes that a block is giving its bytes back. With no `release`, nobody may reuse them.
    pub(super) fn released(&mut self, id: BlockId, release: Option<usize>) {
        let time = self.entries.len();
        match self.occupying.remove(&id.slot) {
            Some(born) => {
                let entry = &mut self.entries[born];
                entry.end = release.map(|release| (time, release));
                if let (Some((arena, node, _)), Some(_)) = (entry.unplanned, release) {
                    self.unplanned[arena].free(node);
                }
            }
            None => self.freed_earlier_block(id),
        }
    }

    pub(super) fn freed_earlier_block(&mut self, id: BlockId) {
        self.freed_earlier.push((id, self.entries.len()));
    }

    pub(super) fn note_fork(&mut self) {
        self.has_forked = true;
    }

    pub(super) fn has_forked(&self) -> bool {
        self.has_forked
    }

    pub(super) fn lifetimes(
        &self,
        branches: &Branches,
        reads: RangeSet<u64>,
        is_live: impl Fn(Slot) -> bool,
    ) -> Lifetimes {
        let mut times_by_branch = vec![Vec::new(); branches.all().len()];
        for (time, entry) in self.entries.iter().enumerate() {
            times_by_branch[entry.branch].push(time);
        }
        let mut is_output = vec![false; self.entries.len()];
        for (&slot, &born) in &self.occupying {
            is_output[born] = is_live(slot);
        }

        let has_one_branch = times_by_branch.len() == 1;
        let lowest = self.entries.iter().map(|entry| entry.address).min().unwrap_or(0);
        // The shadow arenas know nothing of what branches may not share, as the rehearsal's own did.
        let unplanned_offset = |entry: &Entry| match entry.unplanned.filter(|_| has_one_branch) {
            Some((SMALL, _, offset)) => self.unplanned[LARGE].height() + offset,
            Some((_, _, offset)) => offset,
            None => entry.address - lowest,
        };
        let item = |&born: &usize| {
            let is_reusable_at = |time: usize| {
                let Entry { branch, now, .. } = &self.entries[time];
                let end = self.entries[born].end;
                end.is_some_and(|(end, release)| {
                    end <= time && branches.precedes(release, *branch, now)
                })
            };
            let life = life(&times_by_branch, born, is_reusable_at);
            let entry = &self.entries[born];
            Item {
                len: entry.len,
                life,
                is_output: is_output[born],
                unplanned_offset: unplanned_offset(entry),
            }
        };
        // Any branch may have read an earlier block, so with several there is no telling when it is free.
        let freed = |&(block, end)| {
            (block, life(&times_by_branch, 0, |time| has_one_branch && end <= time))
        };
        Lifetimes {
            items: times_by_branch.iter().flatten().map(item).collect(),
            branch_lens: times_by_branch.iter().map(Vec::len).collect(),
            freed: self.freed_earlier.iter().map(freed).collect(),
            reads,
            off_limits: branches.off_limits().clone(),
        }
    }
}

/// The allocations that must keep off the bytes of a block that was allocated at the time `born`.
///
/// The planner's time axis is each branch's allocations, laid end to end. So a life has at most one
/// range for each branch: from `born` until the first allocation there that could reuse the bytes.
fn life(
    times_by_branch: &[Vec<usize>],
    born: usize,
    is_reusable_at: impl Fn(usize) -> bool,
) -> Life {
    let mut branch_start = 0;
    let on_branch = |times: &Vec<usize>| {
        let first = times.partition_point(|&time| time < born);
        let len = times[first..].partition_point(|&time| !is_reusable_at(time));
        let start = branch_start + first;
        branch_start += times.len();
        start..start + len
    };
    times_by_branch.iter().map(on_branch).filter(|moments| !moments.is_empty()).collect()
}

impl Lifetimes {
    /// The sum of the blocks' sizes. No plan can need more.
    pub(crate) fn bytes(&self) -> u64 {
        self.items.iter().map(|item| item.len).sum()
    }

    /// About how much host memory this takes.
    pub(crate) fn host_bytes(&self) -> u64 {
        (size_of_val(&self.items[..]) + self.freed.len() * size_of::<(BlockId, Life)>()) as u64
    }

    /// These lifetimes for a run with other inputs. `counterpart` gives the block that such a run has in
    /// place of one that the rehearsal freed.
    pub(crate) fn for_other_inputs(
        &self,
        counterpart: impl Fn(BlockId) -> Option<BlockId>,
    ) -> Self {
        let freed = self.freed.iter();
        let freed = freed.filter_map(|(&block, life)| Some((counterpart(block)?, life.clone())));
        Self {
            items: self.items.clone(),
            branch_lens: self.branch_lens.clone(),
            freed: freed.collect(),
            ..Self::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_life_has_a_range_on_each_branch_that_overlaps_it() {
        // The first branch allocates at the even times, and the second at the odd ones.
        let times = [vec![0, 2, 4, 6], vec![1, 3, 5, 7]];
        let freed_at_4_and_never_joined = |time| time >= 4 && time % 2 == 0;
        assert_eq!(life(&times, 2, freed_at_4_and_never_joined)[..], [1..2, 5..8]);
    }
}
