//! An allocator's list of lanes.

use std::collections::{BTreeMap, VecDeque};

use ahash::AHashMap;
use smallvec::SmallVec;

use crate::device::StreamKey;
use crate::pool::lane::LaneRef;

/// How many lanes of each kind are remembered for having changed lately.
const RECENT: usize = 8;

/// Whose a lane is.
#[derive(Clone, Copy)]
pub(super) enum Tenant {
    /// The lane of persistent blocks has no stream.
    Stream(Option<StreamKey>),
    /// A private pool, or the block of a dedicated lane. Neither lends its memory to streams.
    Pool,
}

pub(super) type FewLanes = SmallVec<[LaneRef; 2]>;

#[derive(Default)]
pub(super) struct LaneList {
    streams: Rota,
    pools: Rota,
    /// A stream has several lanes if it has taken some over. The one that it grows comes first.
    by_home: AHashMap<Option<StreamKey>, FewLanes>,
}

/// Lanes that take turns to be looked at.
#[derive(Default)]
struct Rota {
    by_number: BTreeMap<u64, LaneRef>,
    /// The number from which the next sample goes on.
    next: u64,
    /// Newest first.
    recent: VecDeque<LaneRef>,
}

impl Rota {
    fn note_recent(&mut self, lane: LaneRef) {
        self.recent.retain(|&other| other != lane);
        self.recent.truncate(RECENT - 1);
        self.recent.push_front(lane);
    }

    fn sample(&mut self, count: usize, sample: &mut Vec<LaneRef>) {
        let in_turn = self.by_number.range(self.next..).chain(self.by_number.range(..self.next));
        for (&number, &lane) in in_turn.take(count) {
            sample.push(lane);
            self.next = number + 1;
        }
        sample.extend(&self.recent);
    }
}

impl LaneList {
    /// Oldest first.
    pub(super) fn all(&self) -> Vec<LaneRef> {
        let lanes = self.streams.by_number.values().chain(self.pools.by_number.values());
        oldest_first(lanes.copied().collect())
    }

    /// Those of the default pool, less the dedicated ones.
    pub(super) fn of_streams(&self) -> Vec<LaneRef> {
        self.streams.by_number.values().copied().collect()
    }

    pub(super) fn len(&self) -> usize {
        self.streams.by_number.len() + self.pools.by_number.len()
    }

    /// The lanes that have changed lately, and the next `count` in turn of both the streams' and the pools'.
    /// So a search has a bounded cost, and still comes to every lane in the end. Oldest first.
    pub(super) fn sample(&mut self, count: usize) -> Vec<LaneRef> {
        let mut sample = Vec::new();
        self.streams.sample(count, &mut sample);
        self.pools.sample(count, &mut sample);
        oldest_first(sample)
    }

    /// Like [`sample`](Self::sample), without the private pools.
    pub(super) fn sample_of_streams(&mut self, count: usize) -> Vec<LaneRef> {
        let mut sample = Vec::new();
        self.streams.sample(count, &mut sample);
        oldest_first(sample)
    }

    /// Has the next few samples include `lane`, because it may soon have memory to spare.
    pub(super) fn note_recent(&mut self, lane: LaneRef) {
        for rota in [&mut self.streams, &mut self.pools] {
            if rota.by_number.contains_key(&lane.number()) {
                rota.note_recent(lane);
            }
        }
    }

    pub(super) fn of_home(&self, home: Option<StreamKey>) -> FewLanes {
        self.by_home.get(&home).cloned().unwrap_or_default()
    }

    pub(super) fn add(&mut self, lane: LaneRef, tenant: Tenant) {
        self.rota(tenant).by_number.insert(lane.number(), lane);
        if let Tenant::Stream(home) = tenant {
            self.by_home.entry(home).or_default().insert(0, lane);
        }
    }

    pub(super) fn remove(&mut self, lane: LaneRef, tenant: Tenant) {
        let rota = self.rota(tenant);
        rota.by_number.remove(&lane.number());
        rota.recent.retain(|&other| other != lane);
        if let Tenant::Stream(home) = tenant
            && let Some(lanes) = self.by_home.get_mut(&home)
        {
            lanes.retain(|other| *other != lane);
            if lanes.is_empty() {
                self.by_home.remove(&home);
            }
        }
    }

    fn rota(&mut self, tenant: Tenant) -> &mut Rota {
        match tenant {
            Tenant::Stream(_) => &mut self.streams,
            Tenant::Pool => &mut self.pools,
        }
    }
}

fn oldest_first(mut lanes: Vec<LaneRef>) -> Vec<LaneRef> {
    lanes.sort_unstable_by_key(|lane| lane.number());
    lanes.dedup();
    lanes
}
