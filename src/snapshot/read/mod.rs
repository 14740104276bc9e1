//! Reading snapshots. Only the signatures are settled: each call fails.

use std::io::{self, Read};
use std::path::Path;

use super::Snapshot;

/// Why a file is not a snapshot that can be read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReadError {
    /// The file could not be read.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Snapshot {
    /// Reads a pickle or JSON, ours or PyTorch's, that describes one device.
    pub fn read(_input: impl Read) -> Result<Self, ReadError> {
        Err(io::Error::from(io::ErrorKind::Unsupported).into())
    }

    /// Like [`read`](Self::read), from the file at `path`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, ReadError> {
        Self::read(std::fs::File::open(path)?)
    }
}
