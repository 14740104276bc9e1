//! What a private pool remembers about its graphs.

use std::collections::BTreeMap;
use std::sync::Arc;

use ahash::AHashMap;
use parking_lot::Mutex;
use rangemap::RangeSet;

use super::block::{BlockRef, Slot};
use super::filters::Scopes;
use super::lane::Lane;
use super::overwrites::Overwrites;
use super::recording::Recording;
use super::waitlist::{Fences, Streams, Waitlist};
use crate::device::{BoundStream, Patience};
use crate::history::Stack;

/// The memory that one graph needs. It outlasts the graph until the last replay has finished.
pub(super) struct Record {
    pub graph: u64,
    /// The bytes of its own pool that it may touch. They can be free, but must stay mapped.
    pub footprint: RangeSet<u64>,
    /// The earlier outputs that it may read, whose blocks may have gone.
    pub reads: RangeSet<u64>,
    /// Blocks of other pools that it may touch.
    pub pins: Vec<BlockRef>,
    /// What the user has asked it to keep.
    pub kept: Vec<Box<dyn Send>>,
    /// What its checks call its blocks.
    pub tags: Vec<u32>,
    pub name: Arc<str>,
    /// Where it was captured.
    pub stack: Stack,
}

/// Keeps a graph's record. Its drop makes no driver call, so CUDA itself can own one.
pub(super) struct Lease {
    graph: u64,
    ended: Arc<Mutex<Vec<u64>>>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.ended.lock().push(self.graph);
    }
}

pub(super) struct Graphs {
    /// The capture under way.
    pub recording: Option<Recording>,
    /// The stream of the latest replay or warm-up, which is ordered after all earlier ones.
    pub last_run: Option<BoundStream>,
    /// The streams that may have used the pool's outputs since then, outside any capture.
    pub readers: Streams,
    pub overwrites: Overwrites,
    /// How many live blocks no output has claimed. Some may be left from a capture that failed.
    pub unclaimed: usize,
    /// Every live block by address. It is made when first needed, and a restore discards it.
    pub index: Option<AHashMap<u64, Slot>>,
    /// How many blocks are transient.
    pub transient: usize,
    /// The pool's handles have all gone.
    pub closed: bool,
    /// Present once it has had one. It then has no recordings.
    pub scopes: Option<Scopes>,
    /// What snapshots call it, if the user has said.
    pub id: Option<(u64, u64)>,
    /// How many captures have begun. They are numbered from 1.
    begun: u64,
    records: BTreeMap<u64, Record>,
    /// The graphs whose leases have ended.
    ended: Arc<Mutex<Vec<u64>>>,
    dropped: Waitlist<Record>,
}

impl Graphs {
    pub(super) fn new() -> Self {
        Self {
            recording: None,
            last_run: None,
            readers: Streams::new(),
            overwrites: Overwrites::default(),
            unclaimed: 0,
            index: None,
            transient: 0,
            closed: false,
            scopes: None,
            id: None,
            begun: 0,
            records: BTreeMap::new(),
            ended: Arc::default(),
            dropped: Waitlist::new(),
        }
    }

    /// Numbers a new graph. Its lease must last until its record has been filed.
    pub(super) fn lease(&mut self) -> (u64, Lease) {
        let graph = self.next_number();
        (graph, Lease { graph, ended: self.ended.clone() })
    }

    pub(super) fn next_number(&mut self) -> u64 {
        self.begun += 1;
        self.begun
    }

    pub(super) fn is_unused(&self) -> bool {
        self.begun == 0
    }

    /// The records of dropped graphs, which wait for the pool's last replay.
    pub(super) fn dropped(&mut self) -> &mut Waitlist<Record> {
        for graph in self.ended.lock().drain(..) {
            if let Some(record) = self.records.remove(&graph) {
                self.dropped.push(record, self.last_run.iter().cloned().collect());
            }
        }
        &mut self.dropped
    }

    /// The records that are still kept, oldest first but for those of dropped graphs.
    pub(super) fn records(&self) -> impl Iterator<Item = &Record> {
        self.records.values().chain(self.dropped.iter().map(|(record, _)| record))
    }

    /// The records of the graphs that have not been dropped, oldest first.
    pub(super) fn surviving(&self) -> impl Iterator<Item = &Record> {
        let ended = self.ended.lock().clone();
        self.records
            .iter()
            .filter(move |(graph, _)| !ended.contains(graph))
            .map(|(_, record)| record)
    }

    /// Forgets readers that have no work left and can get no more, so that they do not pile up.
    pub(super) fn forget_finished_readers(&mut self) {
        let idle = |reader: &BoundStream| {
            Fences::idle(std::slice::from_ref(reader), Patience::Brief) == Ok(true)
        };
        self.readers.retain(|reader| !(reader.is_abandoned() && idle(reader)));
    }

    pub(super) fn is_finished(&self) -> bool {
        self.closed && self.records.is_empty() && self.dropped.is_empty()
    }
}

impl Lane {
    /// For a lane that is known to be a private pool.
    #[inline]
    pub(super) fn graphs_mut(&mut self) -> &mut Graphs {
        self.graphs.as_mut().expect("the lane is a private pool")
    }

    #[inline]
    pub(super) fn recording(&self) -> Option<&Recording> {
        self.graphs.as_ref()?.recording.as_ref()
    }

    #[inline]
    pub(super) fn recording_mut(&mut self) -> Option<&mut Recording> {
        self.graphs.as_mut()?.recording.as_mut()
    }

    /// The size of the chunks that the pool's graphs touch, those not yet retired included.
    pub(super) fn graph_bytes(&self) -> u64 {
        self.arenas.iter().map(|arena| arena.held_bytes()).sum()
    }

    pub(super) fn file_record(&mut self, graph: u64, record: Record) {
        self.hold_footprint(&record, 1);
        self.graphs_mut().records.insert(graph, record);
    }

    /// Lets go of the footprint, and returns the pins, to be taken out with no lane locked.
    pub(super) fn forget_record(&mut self, record: Record) -> Vec<BlockRef> {
        self.hold_footprint(&record, -1);
        self.core.guards.expire(record.tags);
        record.kept.into_iter().for_each(|owner| self.core.device.drop_later(owner));
        record.pins
    }

    fn hold_footprint(&mut self, record: &Record, change: isize) {
        for arena in &mut self.arenas {
            record.footprint.iter().for_each(|span| arena.hold(span, change));
        }
    }
}
