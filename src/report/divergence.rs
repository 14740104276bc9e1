//! What verification reports.

use std::fmt;
use std::panic::Location;

use super::{Quoted, Upload, Work, place};

/// How many of the calls that may have made a node's blocks are listed.
const SHOWN_SITES: usize = 3;

/// How a closure's work has changed since it was captured. Some value on the host must have changed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Divergence {
    /// The graph's name, which in a tree is its key.
    pub graph: String,
    /// The first thing that differs.
    pub departure: Departure,
    /// The calls that have allocated blocks at the addresses in that node, latest first.
    pub sites: Vec<&'static Location<'static>>,
    /// The upload whose data differs, if it is one.
    pub upload: Option<Upload>,
    /// The call that was given the closure.
    pub call: Option<&'static Location<'static>>,
    /// The first of the key's calls whose result may have been stale, counting from 1. `None` if every
    /// result has been right.
    pub stale_since: Option<u64>,
    /// For an error from a tree, how much of the call's work has run.
    pub work: Option<Work>,
}

/// The first thing in which two captures of one closure differ.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Departure {
    /// A part of one node.
    #[non_exhaustive]
    Node {
        /// The node's place in the order of capture, from 0.
        node: usize,
        /// What the node does, such as `kernel gemm` or `a copy`.
        operation: String,
        /// What differs, such as `parameter 2` or `the grid`.
        part: String,
        /// The value in the earlier capture.
        before: String,
        /// The value in the later one.
        after: String,
    },
    /// The work is the same, but the closure has returned other buffers.
    Results,
}

impl Divergence {
    pub(crate) fn new(graph: String, departure: Departure) -> Self {
        let sites = Vec::new();
        Self { graph, departure, sites, upload: None, call: None, stale_since: None, work: None }
    }
}

impl fmt::Display for Divergence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the closure of graph {} does not do the same each time", Quoted(&self.graph))?;
        match &self.departure {
            Departure::Node { node, operation, part, before, after } => {
                write!(
                    f,
                    "\n  node {node} ({operation}): {part} was {before}, and is now {after}"
                )?;
            }
            Departure::Results => f.write_str("\n  it has returned other buffers than it did")?,
        }
        if let Some(upload) = &self.upload {
            write!(f, "\n    it is the upload of {upload}")?;
        }
        for site in self.sites.iter().take(SHOWN_SITES) {
            write!(f, "\n    it may use the block allocated {}", place(site))?;
        }
        if let Some(call) = self.call {
            write!(f, "\n  the closure is given at {}:{}", call.file(), call.line())?;
        }
        if let Some(call) = self.stale_since {
            write!(f, "\n  its results may have been stale since call {call} with this key")?;
        }
        Work::note(self.work, f)?;
        f.write_str(
            "\nhelp: a graph freezes every host value, so put this one in a buffer, or in the key",
        )
    }
}
