//! How much an allocator checks.

use std::sync::atomic::{AtomicU8, Ordering};

use crate::{Result, environment};

/// How much an allocator checks, beyond the leak check and the check of outputs, which are always on.
///
/// An allocator starts at the level in the environment variable `GRAPHPOOL_CHECKS` (`off`, `audit` or
/// `full`). Without that it starts at `Full` in a debug build, and at `Audit` in a release build.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Checks {
    /// A graph pins only the outside blocks that it was told about.
    Off,
    /// Each captured graph's nodes are read. It pins what they point into, and a dangling pointer fails
    /// the capture.
    Audit,
    /// Also guard bytes, poison, and a stack for every block and clone. This takes more memory, and adds
    /// two kernels to each block's life.
    Full,
}

impl Checks {
    pub(super) const BUILT_IN: Self = if cfg!(debug_assertions) { Self::Full } else { Self::Audit };

    /// The level that `GRAPHPOOL_CHECKS` names, or the built-in one if that variable is not set.
    pub(super) fn from_environment() -> Result<Self> {
        Ok(environment::checks()?.unwrap_or(Self::BUILT_IN))
    }
}

/// A level that any thread can change.
pub(super) struct Level(AtomicU8);

impl Level {
    pub(super) fn new(checks: Checks) -> Self {
        Self(AtomicU8::new(checks as u8))
    }

    pub(super) fn get(&self) -> Checks {
        [Checks::Off, Checks::Audit, Checks::Full][usize::from(self.0.load(Ordering::Relaxed))]
    }

    pub(super) fn replace(&self, checks: Checks) -> Checks {
        Self(self.0.swap(checks as u8, Ordering::Relaxed).into()).get()
    }

    #[inline]
    pub(super) fn is_full(&self) -> bool {
        self.0.load(Ordering::Relaxed) == Checks::Full as u8
    }
}
