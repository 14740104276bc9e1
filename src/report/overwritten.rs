//! What using an overwritten output reports.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use super::{Bytes, Work, place};

/// Which run overwrote an output.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Overwritten {
    /// The pool's name.
    pub pool: String,
    /// The output's size.
    pub bytes: u64,
    /// The call that allocated it.
    pub site: &'static Location<'static>,
    /// The number of the run that wrote it.
    pub written: u64,
    /// The latest run to overwrite it.
    pub by: Run,
    /// The graph that was to read it, if that is how it was used.
    pub reader: Option<String>,
    /// For an error from a tree, how much of the call's work has run.
    pub work: Option<Work>,
}

/// One replay or warm-up. A pool numbers them together, from 1.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Run {
    /// Its number.
    pub number: u64,
    /// The graph's name.
    pub graph: Arc<str>,
    /// Whether it was a warm-up and not a replay.
    pub warm_up: bool,
}

impl fmt::Display for Overwritten {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { pool, bytes, site, written, by: Run { number, graph, warm_up }, reader, work } =
            self;
        match reader {
            Some(reader) => {
                write!(f, "graph {reader:?} reads an output that has been overwritten")?
            }
            None => f.write_str("the output has been overwritten")?,
        }
        let kind = if *warm_up { "warm-up" } else { "replay" };
        write!(f, "\n  {} in pool {pool:?}, allocated {}", Bytes(*bytes), place(site))?;
        write!(
            f,
            "\n  written by run {written}, and overwritten by run {number}, a {kind} of graph {graph:?}"
        )?;
        Work::note(*work, f)?;
        f.write_str("\nhelp: use it before that run, or keep a copy with `Allocator::copy_out`")
    }
}
