//! What guard bytes and poison report.

use std::fmt;

use super::{BlockInfo, Quoted, Work, agree, list};

/// What the device's checks have found since they were last asked.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Corruption {
    /// In the order that their checks were first queued.
    pub faults: Vec<Fault>,
    /// For an error from a tree, how much of the call's work has run.
    pub work: Option<Work>,
}

/// One block that work on the device has misused.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fault {
    /// What was done to it.
    pub kind: FaultKind,
    /// The block, unless so many others have been freed since that it has been forgotten.
    pub block: Option<BlockInfo>,
    /// The graph or the warm-up that it belongs to.
    pub graph: Option<String>,
}

/// How the block in a [`Fault`] was misused.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FaultKind {
    /// Something wrote past its end.
    #[non_exhaustive]
    Overrun {
        /// How far past the end the first changed byte is; 0 is the byte just after the block.
        offset: u64,
    },
    /// Something read it after it had been freed.
    #[non_exhaustive]
    StaleRead {
        /// The block that its poison was copied into.
        into: Option<BlockInfo>,
    },
}

impl fmt::Display for Corruption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = self.faults.len();
        write!(f, "work on the device has misused {count} {}", agree(count, "block", "blocks"))?;
        list(f, &self.faults)?;
        Work::note(self.work, f)?;
        f.write_str("\nhelp: this shows after the fact; call `Allocator::verify` more often to narrow it down")
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.graph.iter().try_for_each(|graph| write!(f, "in graph {}, ", Quoted(graph)))?;
        match self.kind {
            FaultKind::Overrun { offset: 0 } => f.write_str("a write just past the end of ")?,
            FaultKind::Overrun { offset } => {
                write!(f, "a write at byte {offset} past the end of ")?
            }
            FaultKind::StaleRead { .. } => f.write_str("a read, after it was freed, of ")?,
        }
        match &self.block {
            Some(block) => block.fmt(f)?,
            None => f.write_str("a block that is no longer known")?,
        }
        match &self.kind {
            FaultKind::StaleRead { into: Some(into) } => {
                write!(f, "\n    its poison reached {into}")
            }
            _ => Ok(()),
        }
    }
}
