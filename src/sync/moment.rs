//! A clock for the whole process that costs one load to read, and moves only when it is told to.

use super::atomic::{AtomicU64, Ordering};

static CLOCK: AtomicU64 = AtomicU64::new(1);

/// A reading of the clock. What a thread did before it read one moment has happened before any later
/// moment [began](Self::begin_next).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Moment(u64);

impl Moment {
    /// Later than any reading.
    pub(crate) const LATEST: Self = Self(u64::MAX);

    #[inline]
    pub(crate) fn now() -> Self {
        Self(CLOCK.load(Ordering::Acquire))
    }

    pub(crate) fn begin_next() -> Self {
        Self(CLOCK.fetch_add(1, Ordering::SeqCst) + 1)
    }

    /// This is never 0.
    pub(super) fn number(self) -> u64 {
        self.0
    }

    pub(super) fn from_number(number: u64) -> Option<Self> {
        (number != 0).then_some(Self(number))
    }
}
