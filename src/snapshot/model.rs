//! What one device's memory holds.

use std::num::NonZeroU32;
use std::sync::Arc;

use super::{Event, Missing, StackId, Stacks};

/// One device's memory at one instant, and the events that led there.
///
/// Undoing `events`, newest first, from `segments` gives each earlier state. So both come from the
/// same instant, and events may be lost from the start but not from the middle.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Snapshot {
    /// Whose memory this is.
    pub device: DeviceInfo,
    /// The process's rank in a distributed job.
    pub rank: Option<u64>,
    /// How many steps had finished.
    pub step: Option<u64>,
    /// The pools that segments and events refer to. Their ids differ.
    pub pools: Vec<PoolInfo>,
    /// The reserved memory, by address.
    pub segments: Vec<Segment>,
    /// The history, oldest first.
    pub events: Vec<Event>,
    /// What the history lacks.
    pub missing: Missing,
    /// The failure that this snapshot was taken for.
    pub out_of_memory: Option<Shortage>,
    /// The stacks that blocks and events refer to.
    pub stacks: Arc<Stacks>,
    /// The user's texts that events refer to, each different and not empty.
    pub notes: Vec<String>,
    /// How much pinned host memory PyTorch's file describes beside its devices. Its blocks are not read.
    pub pinned_host_bytes: u64,
    /// How many events of that memory the file has.
    pub pinned_host_events: u64,
}

impl Snapshot {
    /// The pool that `index` refers to.
    pub fn pool(&self, index: PoolIndex) -> Option<&PoolInfo> {
        self.pools.get(index.get())
    }

    /// The user's text for `event`.
    pub fn note(&self, event: &Event) -> Option<&str> {
        self.notes.get(event.note?.get() as usize - 1).map(String::as_str)
    }

    /// Every block, with its segment.
    pub fn blocks(&self) -> impl Iterator<Item = (&Segment, &Block)> {
        self.segments.iter().flat_map(|segment| segment.blocks.iter().map(move |b| (segment, b)))
    }
}

/// The device of a [`Snapshot`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Its ordinal.
    pub index: u8,
    /// Its name.
    pub name: Option<String>,
    /// All of its memory, in bytes.
    pub capacity: Option<u64>,
    /// The most bytes that the allocator may reserve.
    pub limit: Option<u64>,
}

/// A pool of a [`Snapshot`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolInfo {
    /// Its id, in PyTorch's form: `(0, 0)` is the default pool, and any other is private.
    pub id: (u64, u64),
    /// Its name. PyTorch's pools have none.
    pub name: Option<String>,
}

impl PoolInfo {
    /// Whether this is a pool for graphs, and not the default one.
    pub fn is_private(&self) -> bool {
        self.id != (0, 0)
    }
}

/// A position in [`Snapshot::pools`]. An `Option` of it takes no more room.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PoolIndex(NonZeroU32);

impl PoolIndex {
    /// Refers to `pools[index]`.
    pub fn new(index: usize) -> Self {
        Self(NonZeroU32::MIN.saturating_add(index.try_into().unwrap_or(u32::MAX)))
    }

    /// The position.
    pub fn get(self) -> usize {
        self.0.get() as usize - 1
    }
}

impl Default for PoolIndex {
    fn default() -> Self {
        Self::new(0)
    }
}

/// A range of addresses with memory behind it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Segment {
    /// Its first byte.
    pub address: u64,
    /// Its length.
    pub size: u64,
    /// The raw handle of the stream that it serves; 0 is the default stream.
    pub stream: u64,
    /// The pool that owns it.
    pub pool: PoolIndex,
    /// Whether it grows and shrinks by [`SegmentMap`](super::Action::SegmentMap) and its opposite.
    pub expandable: bool,
    /// Whether PyTorch keeps it for requests of up to 1 MiB.
    pub small: bool,
    /// Whether a sleep has given its memory back to the device, and kept only its addresses.
    pub asleep: bool,
    /// In order of address, and covering the segment exactly.
    pub blocks: Vec<Block>,
}

/// A part of a [`Segment`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Block {
    /// Its first byte.
    pub address: u64,
    /// Its length, after rounding.
    pub size: u64,
    /// The size that was asked for; 0 in a free block.
    pub requested: u64,
    /// Who holds it.
    pub state: BlockState,
    /// Whether a graph or another process keeps its bytes, with or without its owner.
    pub pinned: bool,
    /// Where it was allocated.
    pub stack: StackId,
}

/// Who holds a [`Block`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BlockState {
    /// It has an owner.
    Live,
    /// It was freed, but a stream or a graph's pin still holds it.
    Pending,
    /// It is free, but a graph uses its bytes, so they cannot be released.
    GraphHeld,
    /// It is kept for reuse.
    #[default]
    Free,
}

/// A request that failed for want of memory.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Shortage {
    /// The size that was asked for.
    pub request: u64,
    /// The pool that it was asked of.
    pub pool: Option<PoolIndex>,
    /// What the driver had left, if it would say.
    pub device_free: Option<u64>,
    /// A capture kept the allocator from releasing memory that may have been idle.
    pub hidden_by_capture: bool,
    /// Who asked.
    pub stack: StackId,
}
