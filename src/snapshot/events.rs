//! The history in a snapshot, and what it lacks.

use std::num::NonZeroU32;

use super::{PoolIndex, StackId};

/// One thing that an allocator did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// What it did.
    pub action: Action,
    /// The first byte of the block or segment. For [`Action::OutOfMemory`], the device's free bytes.
    pub address: u64,
    /// The bytes requested for a block, or reserved or released for a segment.
    pub size: u64,
    /// The raw handle of the stream; 0 is the default stream.
    pub stream: u64,
    /// Microseconds since 1970, or 0 if unknown.
    pub time_us: u64,
    /// The pool, if known.
    pub pool: Option<PoolIndex>,
    /// The calls that led to it.
    pub stack: StackId,
    /// Its entry in [`Snapshot::notes`](super::Snapshot::notes), counted from 1.
    pub note: Option<NonZeroU32>,
}

const _: () = assert!(size_of::<Event>() == 48);

/// What an [`Event`] did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Action {
    /// A block was allocated.
    #[default]
    Alloc,
    /// Its owner let it go.
    FreeRequested,
    /// Its bytes became reusable.
    FreeCompleted,
    /// A whole segment was reserved.
    SegmentAlloc,
    /// A whole segment was released.
    SegmentFree,
    /// An expandable segment gained a range.
    SegmentMap,
    /// An expandable segment lost a range.
    SegmentUnmap,
    /// A request failed.
    OutOfMemory,
    /// An earlier snapshot was taken.
    Snapshot,
    /// The user gave a live block a [note](Event::note).
    Annotate,
}

impl Action {
    pub(super) const ALL: [Self; 10] = [
        Self::Alloc,
        Self::FreeRequested,
        Self::FreeCompleted,
        Self::SegmentAlloc,
        Self::SegmentFree,
        Self::SegmentMap,
        Self::SegmentUnmap,
        Self::OutOfMemory,
        Self::Snapshot,
        Self::Annotate,
    ];

    /// Its name in a file, which is PyTorch's.
    pub fn name(self) -> &'static str {
        match self {
            Self::Alloc => "alloc",
            Self::FreeRequested => "free_requested",
            Self::FreeCompleted => "free_completed",
            Self::SegmentAlloc => "segment_alloc",
            Self::SegmentFree => "segment_free",
            Self::SegmentMap => "segment_map",
            Self::SegmentUnmap => "segment_unmap",
            Self::OutOfMemory => "oom",
            Self::Snapshot => "snapshot",
            Self::Annotate => "annotate",
        }
    }
}

/// What a history lacks. The default is a history that lacks nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Missing {
    /// Memory was already in use when recording began.
    pub began_mid_run: bool,
    /// The oldest events, which newer ones pushed out of the ring.
    pub overwritten: u64,
    /// The oldest events, left out to fit the file under a cap.
    pub trimmed: u64,
    /// How many times recording stopped, for a pause or for a schedule's idle steps.
    pub gaps: u64,
    /// Events that were not recorded: in those gaps, or because of the settings.
    pub skipped: u64,
    /// Events that were made up to stand for the net effect of the gaps.
    pub bridged: u64,
    /// Events and blocks that lost their stack to a cap on bytes.
    pub stacks_dropped: u64,
    /// Events in the file whose action this version does not know.
    pub unknown: u64,
}

impl Missing {
    /// Each count, with its key in a file.
    pub(super) fn counts(&mut self) -> [(&'static str, &mut u64); 7] {
        [
            ("overwritten", &mut self.overwritten),
            ("trimmed", &mut self.trimmed),
            ("gaps", &mut self.gaps),
            ("skipped", &mut self.skipped),
            ("bridged", &mut self.bridged),
            ("stacks_dropped", &mut self.stacks_dropped),
            ("unknown", &mut self.unknown),
        ]
    }
}
