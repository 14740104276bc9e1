//! Writing snapshots. Only the signatures are settled: each call fails.

use std::io::{self, Write};
use std::path::Path;

use super::Snapshot;

/// How a snapshot is encoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// What PyTorch writes, and its tools open.
    Pickle,
    /// The same keys, with stacks referred to by number.
    Json,
}

impl Snapshot {
    /// Writes the snapshot to `out`, which need not be buffered.
    pub fn write(&self, _format: Format, _out: impl Write) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Writes a file that appears whole or not at all: JSON if `path` ends in `.json`, and otherwise
    /// a pickle. The folder must exist.
    pub fn save(&self, _path: impl AsRef<Path>) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Drops the oldest events, and then stacks, until the file takes at most `max_bytes`, and notes
    /// the loss in `missing`. Returns the file's size. If the segments alone take more, this fails
    /// with [`io::ErrorKind::FileTooLarge`] and changes nothing.
    pub fn shrink_to(&mut self, _format: Format, _max_bytes: u64) -> io::Result<u64> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
