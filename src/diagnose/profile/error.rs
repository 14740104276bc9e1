//! What can go wrong with settings and dumps.

use std::path::PathBuf;
use std::{fmt, io};

/// Why a profiler could not be set up, or could not write a dump.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum ProfileError {
    /// A key or an environment variable names no setting.
    #[error("`{key}` is not a profiling setting\nhelp: {help}")]
    #[non_exhaustive]
    UnknownKey {
        /// The name as it was given.
        key: String,
        /// The name that was probably meant, or else all of them.
        help: String,
    },

    /// A setting has a value that it cannot take.
    #[error("`{key}` must be {expected}, but it is {found}")]
    #[non_exhaustive]
    BadValue {
        /// The key or the environment variable.
        key: String,
        /// What it can take.
        expected: &'static str,
        /// What it was given.
        found: String,
    },

    /// The allocator has a profiler already.
    #[error(
        "the allocator is being profiled already\nhelp: a profiler's settings are fixed, so drop it before starting another"
    )]
    AlreadyProfiling,

    /// Another allocator's profiler in this process gives its dumps the same names.
    #[error(
        "another profiler in this process writes the dumps of rank {rank} in {}\nhelp: give each its own `rank` or `save_memory_snapshot_folder`",
        folder.display()
    )]
    #[non_exhaustive]
    SameFiles {
        /// The folder that both were given.
        folder: PathBuf,
        /// The rank that both have.
        rank: u64,
    },

    /// A dump could not be written. No part of it is left on disk, and it has cost no earlier dump.
    #[error("cannot write the memory snapshot {}: {cause}", path.display())]
    #[non_exhaustive]
    Write {
        /// Where it was to go.
        path: PathBuf,
        /// What the system said, or [`io::ErrorKind::FileTooLarge`] if it cannot fit the cap.
        cause: io::Error,
    },
}

/// As `Display`, which is what `main` and `unwrap` should show.
impl fmt::Debug for ProfileError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
