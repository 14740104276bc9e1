//! The crate's one error type.

use crate::device::DeviceError;
use crate::report::{
    Audit, Bytes, Corruption, Divergence, Dropped, LeakReport, OutOfMemory, Overwritten, Retained,
    Work, place,
};

/// The result of a graphpool call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. The allocator is usable after any of these.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A request could not be met, even with all idle memory released.
    #[error("{0}")]
    OutOfMemory(Box<OutOfMemory>),

    /// A pool's live blocks are not those that were declared.
    #[error("{0}")]
    Leak(Box<LeakReport>),

    /// An output's bytes have been overwritten since they were written.
    #[error("{0}")]
    Overwritten(Box<Overwritten>),

    /// A captured graph points at memory that it must not use.
    #[error("{0}")]
    Audit(Box<Audit>),

    /// Work that was queued earlier has overrun a block, or read a freed one. Each fault is reported
    /// once, and the call that reports it has done nothing else.
    #[error("{0}")]
    Corruption(Box<Corruption>),

    /// Verification has found that a closure's work changes from one call to the next.
    #[error("{0}")]
    Diverged(Box<Divergence>),

    /// A block that a graph [watches](crate::Graph::watch_inputs) has lost its last owner. Nothing has run.
    #[error("{0}")]
    InputDropped(Box<Dropped>),

    /// A tree's closure has used one of its inputs directly, as well as the copy that it was given, and has
    /// written to one of the two.
    #[error(
        "the closure of {key} uses input {index} both directly and through its argument, and writes to it\nnote: the call's work has run, but on a copy that did not show that write\nhelp: pass it as `Input::fixed`, which the tree does for this key from now on"
    )]
    #[non_exhaustive]
    InputUsedTwice {
        /// The call's key.
        key: String,
        /// The input's place among the call's inputs, from 0.
        index: usize,
    },

    /// A leak scope has ended with more memory in use than it began with.
    #[error("{0}")]
    Retained(Box<Retained>),

    /// An environment variable has a value that means nothing.
    #[error("{name} is {value:?}, but must be {expected}")]
    #[non_exhaustive]
    BadVariable {
        /// The variable.
        name: &'static str,
        /// Its value.
        value: String,
        /// The values that it can have.
        expected: &'static str,
    },

    /// An output was used before its graph had ever been replayed.
    #[error(
        "an output of graph {graph:?} has not been written\nhelp: a capture runs nothing, so replay the graph first"
    )]
    #[non_exhaustive]
    Unwritten {
        /// The graph's name.
        graph: String,
    },

    /// A graph under capture would overwrite a transient output before it had read it.
    #[error(
        "graph {graph:?} reads a transient output whose bytes it has already reused\nhelp: hold that output, or call `address_on` for it before the capture allocates"
    )]
    #[non_exhaustive]
    InputReused {
        /// The graph's name.
        graph: String,
    },

    /// A pool that the call needs is asleep. Nothing has run.
    #[error("pool {pool:?} is asleep\nhelp: wake it first")]
    #[non_exhaustive]
    Asleep {
        /// The pool's name.
        pool: String,
    },

    /// A block's contents were discarded by a sleep, and it has not been written since.
    #[error(
        "a sleep has discarded the contents of {}, allocated {}\nhelp: write all of it, or call `mark_written` before a kernel does",
        Bytes(*bytes), place(site)
    )]
    #[non_exhaustive]
    Discarded {
        /// The block's size.
        bytes: u64,
        /// The call that allocated it.
        site: &'static std::panic::Location<'static>,
    },

    /// A view or a graph reaches beyond the present length of a [`GrowableBuffer`](crate::GrowableBuffer). Nothing
    /// has run.
    #[error(
        "the work uses {needed} bytes of the buffer allocated at {}:{}, which has shrunk to {len}\nnote: the call's work has not run\nhelp: grow the buffer again, or use a view or a graph that was made for its present length",
        site.file(), site.line()
    )]
    #[non_exhaustive]
    Shrunk {
        /// The length that the work needs.
        needed: u64,
        /// The buffer's present length.
        len: u64,
        /// The call that allocated it.
        site: &'static std::panic::Location<'static>,
    },

    /// Something that graphpool cannot stop may use the bytes that a shrink would release. Nothing has changed.
    #[error("cannot shrink the buffer while {reason}\nhelp: end that first")]
    #[non_exhaustive]
    CannotShrink {
        /// What that is.
        reason: &'static str,
    },

    /// A growable buffer was asked for more than it has addresses for.
    #[error(
        "a buffer of at most {max_len} bytes cannot have {len}\nhelp: give it a larger maximum, which costs no memory"
    )]
    #[non_exhaustive]
    BeyondMaximum {
        /// The length that was asked for.
        len: usize,
        /// The buffer's maximum.
        max_len: usize,
    },

    /// The pool's kind of memory does not allow the call.
    #[error(
        "cannot {action} unless the pool has `Backing::{needs:?}`\nhelp: choose that in `PoolOptions` or `Allocator::with_backing`, if the device has it"
    )]
    #[non_exhaustive]
    WrongBacking {
        /// What was attempted.
        action: &'static str,
        /// The backing that allows it.
        needs: crate::Backing,
    },

    /// A buffer could not be passed from one process to another.
    #[error("cannot {action} the buffer: {source}")]
    #[non_exhaustive]
    Sharing {
        /// `"send"` or `"receive"`.
        action: &'static str,
        /// Why not.
        source: std::io::Error,
    },

    /// An [estimate](crate::Pool::estimate) has found a graph that no plan has room for.
    #[error("graph {graph:?} cannot fit in the pool, whatever the limit")]
    #[non_exhaustive]
    GraphTooLarge {
        /// The graph's name.
        graph: String,
    },

    /// A sleep could not get host memory for the contents that it has to keep. Nothing has been lost.
    #[error(
        "the host has no memory for the pool's contents\nhelp: free some host memory, or give large blocks `OnSleep::Discard`"
    )]
    HostOutOfMemory,

    /// A checkpoint was given to a pool that it was not taken of.
    #[error("the checkpoint belongs to another pool")]
    ForeignCheckpoint,

    /// A restore needs bytes that it cannot take from the block that has them.
    #[error(
        "cannot restore the output at {address:#x}: another block owns its bytes, or they have been released\nhelp: free the later blocks that a restore cannot take, and keep the graph that made this one"
    )]
    #[non_exhaustive]
    RestoreConflict {
        /// The output's address.
        address: u64,
    },

    /// A set, or a frozen tree, has no graph for a call. Nothing has run.
    #[error("there is no graph for {key}: {reason}\nnote: the call's work has not run")]
    #[non_exhaustive]
    NoGraph {
        /// The key, as `Debug` writes it.
        key: String,
        /// Why not.
        reason: &'static str,
    },

    /// A size is beyond any address space, and so is almost surely a bug in the caller.
    #[error("cannot allocate {bytes} bytes ({}), which no device can address\nhelp: look for an overflow or a negative size", Bytes(*bytes as u64))]
    #[non_exhaustive]
    AbsurdSize {
        /// The size that was asked for.
        bytes: usize,
    },

    /// An address does not name a block that the address layer can act on.
    #[error("address {address:#x} {problem}")]
    #[non_exhaustive]
    BadAddress {
        /// The address as it was given.
        address: u64,
        /// What is there instead.
        problem: AddressProblem,
    },

    /// A copy's two ends differ in size.
    #[error("cannot copy between a buffer of {buffer} bytes and {other} bytes")]
    #[non_exhaustive]
    SizeMismatch {
        /// The buffer's size.
        buffer: usize,
        /// The other end's size, or for a read, the whole values that fit.
        other: usize,
    },

    /// A range of offsets does not lie within its buffer.
    #[error("the range {range:?} is not within a buffer of {buffer} bytes")]
    #[non_exhaustive]
    OutOfBounds {
        /// The range.
        range: std::ops::Range<usize>,
        /// The buffer's size.
        buffer: usize,
    },

    /// A buffer does not start where a value of its type can.
    #[error("address {address:#x} is not aligned to {alignment} bytes")]
    #[non_exhaustive]
    Misaligned {
        /// The buffer's address.
        address: u64,
        /// The type's alignment.
        alignment: usize,
    },

    /// A stream belongs to another device than the memory or graph that it was to be used with.
    #[error(
        "the stream belongs to another device or context\nhelp: use a stream of the allocator's own device"
    )]
    ForeignDevice,

    /// An allocator was asked for memory on a stream that is capturing into another's pool.
    #[error(
        "the stream is capturing into pool {pool:?}, which belongs to another allocator\nhelp: allocate from the allocator that made the pool"
    )]
    #[non_exhaustive]
    ForeignPool {
        /// The pool's name.
        pool: String,
    },

    /// A pool takes one capture or warm-up at a time and no replay during a warm-up, and a capture goes into one pool.
    #[error(
        "pool {pool:?} is busy capturing or warming up graph {graph:?}\nhelp: finish that first, or use another pool and stream"
    )]
    #[non_exhaustive]
    PoolBusy {
        /// The pool's name.
        pool: String,
        /// The name of the graph under capture.
        graph: String,
    },

    /// A pool takes either [`raw::Scope`](crate::raw::Scope)s or other captures and warm-ups, but not both.
    #[error(
        "pool {pool:?} cannot take both scopes that route by a predicate and other captures\nhelp: use a pool for each"
    )]
    #[non_exhaustive]
    MixedScopes {
        /// The pool's name.
        pool: String,
    },

    /// CUDA cannot capture the legacy default stream.
    #[error(
        "the legacy default stream cannot be captured\nhelp: use a stream of your own, or the per-thread stream"
    )]
    LegacyStreamCapture,

    /// The call cannot be made while the stream is capturing. The capture is unharmed.
    #[error("cannot {action} while the stream is capturing")]
    #[non_exhaustive]
    Capturing {
        /// What was attempted.
        action: &'static str,
    },

    /// A replay, a sleep or a shrink cannot be ordered after another stream that has used the pool. Nothing has run.
    #[error(
        "another stream has used this pool, and cannot be waited for while a capture hides it\nhelp: try again when that capture has ended"
    )]
    UserCapturing,

    /// Memory was asked for in a capture that has no pool. Once freed it would go to other work, while
    /// the graph could still use it.
    #[error(
        "cannot allocate in a capture that has no pool\nhelp: call `Pool::attach` just after beginning the capture, or let `Pool::capture` begin it"
    )]
    NoPool,

    /// The call could take or release device memory, and was made from a callback of
    /// [`Allocator::on_map_event`](crate::Allocator::on_map_event).
    #[error(
        "cannot take or release device memory in an observer of mappings\nhelp: note the event, and act on it once the observer has returned"
    )]
    InObserver,

    /// The call needs a stream that is capturing.
    #[error("the stream is not capturing")]
    NotCapturing,

    /// The stream's capture has failed, and can only be ended.
    #[error(
        "the stream's capture has been invalidated by an earlier call\nhelp: synchronising, or waiting on work from outside, invalidates a capture"
    )]
    CaptureInvalidated,

    /// cudarc's event tracking has broken a capture, or was about to.
    #[error(
        "cudarc's event tracking breaks the capture: it waits for events from outside it\nhelp: call `disable_event_tracking` on the context before allocating, and order streams yourself; or use only its per-thread stream"
    )]
    EventTracking,

    /// A framework's memory has not come through the link-time hook.
    #[error("graphpool's hook is linked but not in use: {reason}")]
    #[non_exhaustive]
    NotHooked {
        /// Why not.
        reason: &'static str,
    },

    /// graphpool could not be made libtorch's allocator. libtorch is as it was.
    #[error("cannot install the libtorch adapter {adapter:?}: {reason}")]
    #[non_exhaustive]
    NotInstalled {
        /// The library that was to be loaded.
        adapter: std::path::PathBuf,
        /// Why not.
        reason: String,
    },

    /// The driver, or the host device, refused a call.
    #[error(transparent)]
    Device(#[from] DeviceError),

    /// The caller's own error, from [`Error::other`].
    #[error(transparent)]
    Other(Box<dyn std::error::Error + Send + Sync>),
}

impl Error {
    /// Wraps any error, so that a capture's closure can return it.
    pub fn other(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Other(error.into())
    }

    /// Has a report say how much of a tree's call has run.
    pub(crate) fn with_work(mut self, work: Work) -> Self {
        match &mut self {
            Self::OutOfMemory(report) => report.work = Some(work),
            Self::Audit(report) => report.work = Some(work),
            Self::Leak(report) => report.work = Some(work),
            Self::Overwritten(report) => report.work = Some(work),
            Self::Corruption(report) => report.work = Some(work),
            Self::Diverged(report) => report.work = Some(work),
            _ => {}
        }
        self
    }
}

/// The same text as `Display`, so that `unwrap` and `?` in `main` show a report as it is meant to
/// be read.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}

/// What is wrong with the address in an [`Error::BadAddress`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum AddressProblem {
    /// It is in no pool's memory.
    #[error("is not in any pool: it came from another allocator, or its memory has been released")]
    Unknown,
    /// It is in a pool's memory, but in no live block.
    #[error("is not allocated: it has been freed already, or never was a block")]
    NotLive,
    /// It is inside a live block, but not at its start.
    #[error("is inside a block, not at its start")]
    Interior,
    /// Its block belongs to a [`Buffer`](crate::Buffer).
    #[error("belongs to a Buffer: use the Buffer instead")]
    OwnedByBuffer,
}
