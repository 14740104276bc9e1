//! What the leak check reports.

use std::fmt;

use super::{BlockInfo, Bytes, Work, agree, list, list_blocks};

/// How a pool's live blocks differ from those that were declared.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LeakReport {
    /// The pool's name.
    pub pool: String,
    /// The name of the graph that was being captured, if any was.
    pub graph: Option<String>,
    /// Blocks that are live in the pool but were not declared, largest first.
    pub unaccounted: Vec<BlockInfo>,
    /// Blocks that have been freed, but that a stream or another pool's graph still holds. They are no
    /// leak, and never fail a check by themselves.
    pub pending: Vec<BlockInfo>,
    /// Addresses that were declared but do not start a live block of the pool, lowest first.
    pub strays: Vec<Stray>,
    /// The addresses of the outputs that were in order. A failed capture drops what its closure
    /// returned, so any of these that came from [`raw`](crate::raw) still have to be freed.
    pub outputs: Vec<u64>,
    /// For an error from a tree, how much of the call's work has run.
    pub work: Option<Work>,
}

/// An address that was declared live in a pool, and is not.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stray {
    /// The address as it was declared.
    pub address: u64,
    /// The live block that contains it, and the name of that block's pool.
    pub found: Option<(BlockInfo, String)>,
}

impl fmt::Display for LeakReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.unaccounted.is_empty() {
            self.write_unaccounted(f)?;
        }
        if !self.strays.is_empty() {
            f.write_str(if self.unaccounted.is_empty() { "" } else { "\nand " })?;
            self.write_strays(f)?;
        }
        if let count @ 1.. = self.pending.len() {
            let (blocks, are) = (agree(count, "block", "blocks"), agree(count, "is", "are"));
            write!(f, "\nnote: {count} other {blocks} {are} not live, but freed and pending")?;
            list_blocks(f, &self.pending)?;
        }
        Work::note(self.work, f)
    }
}

impl LeakReport {
    fn write_unaccounted(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = self.unaccounted.len();
        let bytes = Bytes(self.unaccounted.iter().map(|block| block.bytes).sum());
        let (blocks, are) = (agree(count, "block", "blocks"), agree(count, "is", "are"));
        write!(f, "{count} {blocks} ({bytes}) {are} live in pool {:?} but {are} not ", self.pool)?;
        match &self.graph {
            Some(graph) => {
                write!(f, "{} of graph {graph:?}", agree(count, "an output", "outputs"))?
            }
            None => f.write_str("accounted for")?,
        }
        list_blocks(f, &self.unaccounted)?;
        if self.graph.is_some() {
            let it = agree(count, "it", "them");
            write!(
                f,
                "\nhelp: return {it} from the capture, drop {it}, or allocate {it} as persistent"
            )?;
        }
        Ok(())
    }

    fn write_strays(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = self.strays.len();
        match &self.graph {
            Some(graph) => {
                write!(f, "{count} {} of graph {graph:?}", agree(count, "output", "outputs"))?
            }
            None => write!(f, "{count} given {}", agree(count, "address", "addresses"))?,
        }
        write!(f, " {} not live in pool {:?}", agree(count, "is", "are"), self.pool)?;
        list(f, &self.strays)?;
        if self.graph.is_some() {
            f.write_str(
                "\nhelp: return only blocks of this pool; pass others out through a variable",
            )?;
        }
        Ok(())
    }
}

impl fmt::Display for Stray {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.found {
            None => write!(
                f,
                "{:#x} is in no live block: it was freed, or never allocated",
                self.address
            ),
            Some((block, pool)) if block.address == self.address => {
                write!(f, "in pool {pool:?}: {block}")
            }
            Some((block, pool)) => {
                write!(f, "{:#x} is inside a block of pool {pool:?}: {block}", self.address)
            }
        }
    }
}
