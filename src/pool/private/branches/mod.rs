//! The streams of one capture, and which of their frees come before which of their allocations.
//!
//! Each stream of a capture is a *branch*. Forks and joins are made with events that we never see, so
//! their order is read from the graph itself. While a capture has one stream, nothing here asks
//! anything of the driver.

mod vector_clock;

use std::ops::Range;

use ahash::AHashMap;
use rangemap::{RangeMap, RangeSet};
use smallvec::{SmallVec, smallvec};

pub(crate) use vector_clock::Clock;
use vector_clock::NodeClocks;

use crate::device::{Stream, StreamKey};
use crate::heap::ALIGN;

/// Indices of a capture's branches, in ascending order.
pub(crate) type BranchSet = SmallVec<[usize; 2]>;

/// The branch of the stream that the capture began on.
const ORIGIN: usize = 0;

/// The moment at which some bytes were freed.
struct Release {
    /// The branches that had used the bytes.
    users: BranchSet,
    /// The nodes that those branches had behind them.
    clock: Clock,
    /// The users that `clock` leaves out, because their nodes could not be read.
    unread: BranchSet,
}

impl Release {
    fn precedes(&self, branch: usize, now: &Clock) -> bool {
        self.users[..] == [branch]
            || (self.unread.iter().all(|&user| user == branch) && now.has_finished(&self.clock))
    }
}

pub(crate) struct Branches {
    /// The capture's own stream, then the others in the order in which they were first seen.
    streams: Vec<(StreamKey, Stream)>,
    indices: AHashMap<StreamKey, usize>,
    clocks: NodeClocks,
    /// In order of time. The first stands for every free that was made while there was one branch.
    releases: Vec<Release>,
    /// For each byte that the capture has freed and not reused, an index into `releases`. While there is one
    /// branch, bytes that are reused stay here too, because they will come back with the same index.
    freed: RangeMap<u64, usize>,
    /// The transient outputs and loans that the capture may read, and so must not reuse.
    off_limits: RangeSet<u64>,
}

impl Branches {
    pub(super) fn new(origin: Option<&Stream>) -> Self {
        let first = Release {
            users: smallvec![ORIGIN],
            clock: Clock::default(),
            unread: smallvec![ORIGIN],
        };
        let mut branches = Self {
            streams: Vec::new(),
            indices: AHashMap::new(),
            clocks: NodeClocks::default(),
            releases: vec![first],
            freed: RangeMap::new(),
            off_limits: RangeSet::new(),
        };
        if let Some(origin) = origin {
            branches.branch_of(origin);
        }
        branches
    }

    /// The index of `stream`, which becomes a new branch if it has not been seen before.
    pub(crate) fn branch_of(&mut self, stream: &Stream) -> usize {
        if self.is_origin(stream) {
            return ORIGIN;
        }
        let next = self.streams.len();
        let branch = *self.indices.entry(stream.key()).or_insert(next);
        if branch == next {
            self.streams.push((stream.key(), stream.clone()));
            if self.streams.len() == 2 {
                self.releases[0] = self.release_now(smallvec![ORIGIN]);
            }
        }
        branch
    }

    pub(super) fn is_origin(&self, stream: &Stream) -> bool {
        self.streams.first().is_some_and(|&(origin, _)| origin == stream.key())
    }

    pub(super) fn has_forked(&self) -> bool {
        self.streams.len() > 1
    }

    pub(crate) fn all(&self) -> BranchSet {
        (0..self.streams.len()).collect()
    }

    /// A handle for the stream of `branch`, unless that is another thread's per-thread stream.
    pub(crate) fn stream(&self, branch: usize) -> Option<&Stream> {
        let (key, stream) = self.streams.get(branch)?;
        (stream.key() == *key).then_some(stream)
    }

    /// The nodes that `branch` has behind it, if those can be read.
    ///
    /// They cannot for another thread's per-thread stream, or on a driver before CUDA 12.3. That costs
    /// some reuse, and no safety.
    pub(crate) fn read(&mut self, branch: usize) -> Option<Clock> {
        let stream = self.stream(branch)?.clone();
        self.clocks.behind(&stream).ok()
    }

    /// Like [`read`](Self::read), but with one branch nothing needs ordering, so nothing is read.
    pub(super) fn now(&mut self, branch: usize) -> Clock {
        if self.has_forked() { self.read(branch).unwrap_or_default() } else { Clock::default() }
    }

    /// A branch whose next node comes after all that `users` have queued. The origin is preferred.
    pub(crate) fn after(&mut self, users: &BranchSet) -> Option<usize> {
        if users[..] == [ORIGIN] {
            return Some(ORIGIN);
        }
        let release = self.release_now(users.clone());
        let now = self.read(ORIGIN).unwrap_or_default();
        match users[..] {
            _ if release.precedes(ORIGIN, &now) => Some(ORIGIN),
            [only] => Some(only),
            _ => None,
        }
    }

    pub(super) fn keep_off(&mut self, span: Range<u64>) {
        self.off_limits.insert(span.start / ALIGN * ALIGN..span.end.next_multiple_of(ALIGN));
    }

    pub(crate) fn off_limits(&self) -> &RangeSet<u64> {
        &self.off_limits
    }

    /// Notes that `users` have finished with `span`.
    pub(super) fn freed(&mut self, span: Range<u64>, users: BranchSet) {
        if self.has_forked() {
            let release = self.release_now(users);
            self.releases.push(release);
        } else if self
            .freed
            .get_key_value(&span.start)
            .is_some_and(|(known, _)| span.end <= known.end)
        {
            return;
        }
        self.freed.insert(span, self.releases.len() - 1);
    }

    /// Notes that `span` has been allocated again.
    pub(super) fn reused(&mut self, span: Range<u64>) {
        if self.has_forked() {
            self.freed.remove(span);
        }
    }

    /// The release of the freed bytes at `address`.
    pub(super) fn release_of(&self, address: u64) -> Option<usize> {
        self.freed.get(&address).copied()
    }

    /// The freed spans that overlap `span`, each with its release.
    pub(super) fn releases_in(
        &self,
        span: &Range<u64>,
    ) -> impl Iterator<Item = (Range<u64>, usize)> {
        self.freed.overlapping(span).map(|(span, &release)| (span.clone(), release))
    }

    pub(super) fn users_of(&self, release: usize) -> &BranchSet {
        &self.releases[release].users
    }

    /// Whether `branch`, with the nodes in `now` behind it, may have the bytes of `release`.
    pub(super) fn precedes(&self, release: usize, branch: usize, now: &Clock) -> bool {
        self.releases[release].precedes(branch, now)
    }

    fn release_now(&mut self, users: BranchSet) -> Release {
        let mut clock = Clock::default();
        let mut unread = BranchSet::new();
        for &user in &users {
            match self.read(user) {
                Some(behind) => clock.add(&behind),
                None => unread.push(user),
            }
        }
        Release { users, clock, unread }
    }
}
