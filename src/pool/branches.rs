//! Stream order inside a capture: bytes freed on one branch are reused on another only after a join.
//!
//! Forks and joins are made with events that we never see, so the order is read from the graph
//! itself. Freed bytes go straight back to the heap, with a note of what must come before their
//! reuse. An allocation that runs into bytes it may not have yet *parks* them, and looks again. While
//! a capture has one stream, none of this asks anything of the driver.

use std::collections::BTreeMap;
use std::ops::Range;

use ahash::AHashMap;
use rangemap::{RangeMap, RangeSet};
use smallvec::{SmallVec, smallvec};

use super::ancestry::{Ancestry, Clock};
use super::arena::Arena;
use super::block::{LARGE, Request, Slot};
use crate::device::{BoundStream, Stream, StreamKey};

/// Indices of a capture's streams, in ascending order.
pub(super) type BranchSet = SmallVec<[usize; 2]>;

/// The moment at which some bytes were freed.
struct Release {
    users: BranchSet,
    /// The nodes that those branches had behind them.
    clock: Clock,
    /// The users that `clock` leaves out, because they could not be read.
    unread: BranchSet,
}

impl Release {
    fn precedes(&self, branch: usize, now: &Clock) -> bool {
        self.users[..] == [branch]
            || (self.unread.iter().all(|&user| user == branch) && now.includes(&self.clock))
    }
}

pub(super) struct Branches {
    /// The capture's own stream, then the others as they were seen.
    streams: Vec<BoundStream>,
    indices: AHashMap<StreamKey, usize>,
    ancestry: Ancestry,
    /// In order of time. The first stands for every free made while there was only one stream.
    releases: Vec<Release>,
    /// The release of each byte that this capture has freed and not reused.
    freed: RangeMap<u64, usize>,
    /// By users, then by release and address. Releases with the same users pass in order, so only the
    /// first of each need be checked, and a capture that never joins still takes linear time.
    parked: BTreeMap<BranchSet, BTreeMap<(usize, u64), Slot>>,
    /// Transient outputs that the capture reads, and so must not reuse.
    off_limits: RangeSet<u64>,
    parked_for_good: Vec<Slot>,
}

impl Branches {
    pub(super) fn new(origin: &Stream) -> Self {
        Self {
            streams: vec![origin.bind()],
            indices: AHashMap::from([(origin.key(), 0)]),
            ancestry: Ancestry::default(),
            releases: vec![Release {
                users: smallvec![0],
                clock: Clock::default(),
                unread: smallvec![0],
            }],
            freed: RangeMap::new(),
            parked: BTreeMap::new(),
            off_limits: RangeSet::new(),
            parked_for_good: Vec::new(),
        }
    }

    pub(super) fn branch_of(&mut self, stream: &Stream) -> usize {
        let next = self.streams.len();
        let branch = *self.indices.entry(stream.key()).or_insert(next);
        if branch == next {
            self.streams.push(stream.bind());
            if next == 1 {
                self.releases[0] = self.release_now(smallvec![0]);
            }
        }
        branch
    }

    pub(super) fn all(&self) -> BranchSet {
        (0..self.streams.len()).collect()
    }

    /// The capture's streams, as far as this thread has handles for them. The first is its own.
    pub(super) fn stream(&self, branch: usize) -> Option<&Stream> {
        self.streams[branch].local()
    }

    /// A branch whose next node comes after all that `users` have queued, by preference the first.
    pub(super) fn after(&mut self, users: &BranchSet) -> Option<usize> {
        if users[..] == [0] {
            return Some(0);
        }
        let (release, now) = (self.release_now(users.clone()), self.read(0).unwrap_or_default());
        match users[..] {
            _ if release.precedes(0, &now) => Some(0),
            [only] => Some(only),
            _ => None,
        }
    }

    pub(super) fn keep_off(&mut self, span: Range<u64>) {
        self.off_limits.insert(span);
    }

    /// Notes that `users` have finished with `span`.
    pub(super) fn freed(&mut self, span: Range<u64>, users: BranchSet) {
        if self.streams.len() > 1 {
            let release = self.release_now(users);
            self.releases.push(release);
        }
        self.freed.insert(span, self.releases.len() - 1);
    }

    pub(super) fn off_limits(&self) -> &RangeSet<u64> {
        &self.off_limits
    }

    /// What is behind `branch`, as far as that matters.
    pub(super) fn now(&mut self, branch: usize) -> Clock {
        if self.streams.len() > 1 {
            self.read(branch).unwrap_or_default()
        } else {
            Clock::default()
        }
    }

    /// The release of the freed bytes at `address`.
    pub(super) fn release_of(&self, address: u64) -> Option<usize> {
        self.freed.get(&address).copied()
    }

    /// Whether `branch`, with `now` behind it, may have the bytes of `release`.
    pub(super) fn precedes(&self, release: usize, branch: usize, now: &Clock) -> bool {
        self.releases[release].precedes(branch, now)
    }

    /// Takes a span that no node still to run in parallel with `branch` can touch: `planned`, if that is one.
    pub(super) fn allocate(
        &mut self,
        arenas: &mut [Arena; 2],
        request: Request,
        planned: Option<Range<u64>>,
        branch: usize,
        now: &Clock,
    ) -> Option<Slot> {
        self.unpark(arenas, branch, now);
        if let Some(span) = planned.filter(|span| span.end - span.start == request.len())
            && !self.off_limits.overlaps(&span)
            && self
                .freed
                .overlapping(&span)
                .all(|(_, &release)| self.precedes(release, branch, now))
            && let Some(node) = arenas[LARGE].heap.find_at(&span)
        {
            self.freed.remove(span.clone());
            return Some(Slot::new(LARGE, arenas[LARGE].heap.allocate_at(node, span)));
        }

        let (arena, len) = (request.arena(), request.len());
        let heap = &mut arenas[arena].heap;
        loop {
            let node = heap.find(len)?;
            let free = heap.span(node);
            let wanted = free.start..free.start + len;
            let within = |span: &Range<u64>| span.start.max(free.start)..span.end.min(free.end);
            if let Some(span) = self.off_limits.overlapping(&wanted).next() {
                self.parked_for_good.push(Slot::new(arena, heap.allocate_at(node, within(span))));
                continue;
            }
            let too_soon = |(_, release): &(_, &usize)| !self.precedes(**release, branch, now);
            let Some((span, &release)) = self.freed.overlapping(&wanted).find(too_soon) else {
                self.freed.remove(wanted.clone());
                return Some(Slot::new(arena, heap.allocate_at(node, wanted)));
            };
            let span = within(span);
            let queue = self.parked.entry(self.releases[release].users.clone()).or_default();
            queue.insert((release, span.start), Slot::new(arena, heap.allocate_at(node, span)));
        }
    }

    /// The spans to return to their heaps when the capture is over.
    pub(super) fn into_parked(self) -> impl Iterator<Item = Slot> {
        self.parked.into_values().flat_map(BTreeMap::into_values).chain(self.parked_for_good)
    }

    fn unpark(&mut self, arenas: &mut [Arena; 2], branch: usize, now: &Clock) {
        self.parked.retain(|_, queue| {
            while let Some(first) = queue.first_entry()
                && self.releases[first.key().0].precedes(branch, now)
            {
                let slot = first.remove();
                arenas[slot.arena()].heap.free(slot.node());
            }
            !queue.is_empty()
        });
    }

    fn release_now(&mut self, users: BranchSet) -> Release {
        let (mut clock, mut unread) = (Clock::default(), BranchSet::new());
        for &user in &users {
            match self.read(user) {
                Some(behind) => clock.add(&behind),
                None => unread.push(user),
            }
        }
        Release { users, clock, unread }
    }

    /// Fails for another thread's per-thread stream, and on drivers before CUDA 12.3. That costs
    /// some reuse, and no safety.
    pub(super) fn read(&mut self, branch: usize) -> Option<Clock> {
        self.ancestry.behind(self.streams[branch].local()?).ok()
    }
}
