//! What a rehearsal learns: each block's size, and which later blocks it must not share bytes with.

use ahash::AHashMap;
use rangemap::RangeSet;

use super::Recorder;
use super::ancestry::Clock;
use super::block::{BlockId, Slot};
use super::buffer::Buffer;
use super::lane::Lane;
use super::recording::Recording;
use crate::plan::{Item, Life};

/// A rehearsal that is under way. Its time is the number of allocations so far.
#[derive(Default)]
pub(super) struct Log {
    entries: Vec<Entry>,
    /// The entries of the blocks that still have their bytes.
    open: AHashMap<Slot, usize>,
    /// The earlier blocks that it has freed, and when.
    freed: Vec<(BlockId, usize)>,
    /// It is a warm-up that has used another stream, and so cannot know what is ordered after what.
    pub forked: bool,
}

struct Entry {
    len: u64,
    branch: usize,
    /// What was behind its branch then.
    now: Clock,
    /// When its bytes went back, and the release that a later user of them must come after.
    end: Option<(usize, Option<usize>)>,
}

/// A rehearsal that has ended.
#[derive(Clone)]
pub(crate) struct Script {
    pub(super) items: Vec<Item>,
    /// How many of the items each branch makes.
    pub(super) branches: Vec<usize>,
    pub(super) freed: AHashMap<BlockId, Life>,
    /// The addresses of the earlier outputs that it reads, and of the transient ones among them.
    pub(super) reads: RangeSet<u64>,
    pub(super) off_limits: RangeSet<u64>,
}

impl Log {
    pub(super) fn allocated(&mut self, slot: Slot, len: u64, branch: usize, now: Clock) {
        self.open.insert(slot, self.entries.len());
        self.entries.push(Entry { len, branch, now, end: None });
    }

    fn into_script(self, recording: &Recording, is_live: impl Fn(Slot) -> bool) -> Script {
        let branches = &recording.branches;
        // The times of each branch's allocations. Moments count through these, one list after another.
        let mut times = vec![Vec::new(); branches.all().len()];
        self.entries.iter().enumerate().for_each(|(time, entry)| times[entry.branch].push(time));
        let life = |born: usize, is_over: &dyn Fn(usize) -> bool| {
            let mut first = 0;
            let on_branch = |times: &Vec<usize>| {
                let start = times.partition_point(|&time| time < born);
                let len = times[start..].partition_point(|&time| !is_over(time));
                first += times.len();
                let start = first - times.len() + start;
                start..start + len
            };
            times.iter().map(on_branch).filter(|moments| !moments.is_empty()).collect::<Life>()
        };

        let mut is_output = vec![false; self.entries.len()];
        self.open.iter().for_each(|(&slot, &time)| is_output[time] = is_live(slot));
        let item = |&born: &usize| {
            let is_over = |time: usize| {
                let Entry { branch, now, .. } = &self.entries[time];
                let is_after = |release| branches.precedes(release, *branch, now);
                self.entries[born]
                    .end
                    .is_some_and(|(end, release)| end <= time && release.is_some_and(is_after))
            };
            Item {
                len: self.entries[born].len,
                life: life(born, &is_over),
                is_output: is_output[born],
            }
        };
        // Any branch may have read an earlier block, so with several there is no telling when it is free.
        let freed = |&(block, end)| (block, life(0, &|time| end <= time && times.len() == 1));
        Script {
            items: times.iter().flatten().map(item).collect(),
            branches: times.iter().map(Vec::len).collect(),
            freed: self.freed.iter().map(freed).collect(),
            reads: recording.reads(),
            off_limits: branches.off_limits().clone(),
        }
    }
}

impl Script {
    /// No plan for it can need more.
    pub(super) fn bytes(&self) -> u64 {
        self.items.iter().map(|item| item.len).sum()
    }

    /// The same script for a run that frees other blocks in the same roles.
    pub(crate) fn recast(&self, cast: impl Fn(BlockId) -> Option<BlockId>) -> Self {
        let freed =
            self.freed.iter().filter_map(|(&block, life)| Some((cast(block)?, life.clone())));
        Self {
            freed: freed.collect(),
            reads: RangeSet::new(),
            off_limits: RangeSet::new(),
            ..self.clone()
        }
    }
}

impl Lane {
    /// Notes that the block at `slot` is giving its bytes back, if a rehearsal is under way.
    pub(super) fn log_release(&mut self, slot: Slot) {
        let (id, address) = (self.blocks.id(slot), self.blocks[slot].address);
        let Some(recording) = self.recording_mut() else { return };
        let Some(log) = &mut recording.log else { return };
        let time = log.entries.len();
        match log.open.remove(&slot) {
            Some(born) => {
                log.entries[born].end = Some((time, recording.branches.release_of(address)))
            }
            None => log.freed.push((id, time)),
        }
    }
}

impl Recorder {
    /// Makes this a rehearsal.
    pub(crate) fn begin_log(&self) {
        self.with(|recording| recording.log = Some(Log::default()));
    }

    pub(crate) fn is_rehearsal(&self) -> bool {
        self.with(|recording| recording.log.is_some())
    }

    /// Has a rehearsal count `buffer` as freed from here on.
    pub(crate) fn log_as_freed(&self, buffer: &Buffer) {
        let id = self.pool.inspect().id(buffer);
        self.with(|recording| {
            recording
                .log
                .iter_mut()
                .for_each(|log| log.freed.extend(id.map(|id| (id, log.entries.len()))))
        });
    }

    /// Whether this is a warm-up that has used another stream. Its results may then be the default pool's, and
    /// are excused: a capture will check them.
    pub(crate) fn excuse_forks(&self) -> bool {
        let elsewhere = self.with_route(|route| route.has_forked());
        self.with(|recording| {
            let forked = recording.log.as_ref().is_some_and(|log| log.forked || elsewhere);
            recording.strays.retain(|_| !forked);
            forked
        })
    }

    /// What the rehearsal has learnt, unless it was a warm-up that forked.
    pub(crate) fn end_log(&self) -> Option<Script> {
        let forked = self.excuse_forks();
        let mut lane = self.pool.lane();
        let log = lane.recording_mut()?.log.take().filter(|_| !forked)?;
        Some(log.into_script(lane.recording()?, |slot| lane.blocks[slot].owners > 0))
    }
}
