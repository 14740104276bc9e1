//! Whether a failed call of a tree has done its work.

use std::fmt;

/// How much of the work of a [tree's call](crate::GraphTree::run) has been queued.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Work {
    /// None of it, so the call can be made again.
    NotRun,
    /// Whatever the closure had queued when it failed, or whatever came before a failed call to the device.
    Partial,
    /// All of it, so making the call again would do it twice.
    Done,
}

impl Work {
    /// Adds a line to a report that has come from a tree's call.
    pub(super) fn note(work: Option<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        work.map_or(Ok(()), |work| write!(f, "\nnote: {work}"))
    }
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NotRun => "the call's work has not run",
            Self::Partial => "a part of the call's work may have run",
            Self::Done => "the call's work has run",
        })
    }
}
