//! What to record, and what to put in a snapshot.

/// How much an allocator records. At every level, a live block knows the call that allocated it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Level {
    /// No events.
    #[default]
    Off,
    /// Events, with the file and line of each allocation.
    CallSite,
    /// Events, with the stack of each allocation and free. A live block keeps its stack.
    Stacks,
}

/// The settings of an allocator's history. A [`Level`] converts to these, with the default bounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HistoryOptions {
    /// How much is recorded; nothing by default.
    pub level: Level,
    /// How many of the newest events are kept; 100,000 by default.
    pub events: usize,
    /// The most host memory that the history takes; 64 MiB by default.
    ///
    /// Half is for events, at about 50 bytes each, so a small cap can keep fewer than
    /// [`events`](Self::events). The rest is for stacks and notes. When it is full, the oldest
    /// events lose their stacks and keep their call sites.
    pub max_bytes: usize,
}

impl HistoryOptions {
    /// Records at `level`, with the default bounds.
    pub fn new(level: Level) -> Self {
        Self { level, events: 100_000, max_bytes: 64 << 20 }
    }

    /// Sets [`events`](field@Self::events).
    #[must_use]
    pub fn events(self, events: usize) -> Self {
        Self { events, ..self }
    }

    /// Sets [`max_bytes`](field@Self::max_bytes).
    #[must_use]
    pub fn max_bytes(self, max_bytes: usize) -> Self {
        Self { max_bytes, ..self }
    }

    pub(super) fn bytes_for_events(self) -> usize {
        self.max_bytes / 2
    }

    pub(super) fn bytes_for_notes(self) -> usize {
        self.max_bytes / 16
    }

    pub(super) fn bytes_for_stacks(self) -> usize {
        (self.max_bytes / 16 * 7).saturating_sub(super::unwind::CACHE_BYTES)
    }
}

impl Default for HistoryOptions {
    fn default() -> Self {
        Self::new(Level::Off)
    }
}

impl From<Level> for HistoryOptions {
    fn from(level: Level) -> Self {
        Self::new(level)
    }
}

/// What a snapshot holds. By default, everything.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct SnapshotOptions {
    pub(crate) history: bool,
    pub(super) symbols: bool,
    pub(super) free_requests: bool,
}

impl SnapshotOptions {
    /// Whether it has events. Without them, its cost depends only on the number of blocks.
    pub fn history(self, history: bool) -> Self {
        Self { history, ..self }
    }

    /// Whether stacks are resolved. If not, no debug information is read, and each frame is an
    /// offset in a program or library, for `addr2line` to resolve later.
    pub fn symbols(self, symbols: bool) -> Self {
        Self { symbols, ..self }
    }

    /// Whether it has [`FreeRequested`](crate::snapshot::Action::FreeRequested) events. They are a
    /// third of a history, and the only third that it stays consistent without.
    pub fn free_requests(self, free_requests: bool) -> Self {
        Self { free_requests, ..self }
    }
}

impl Default for SnapshotOptions {
    fn default() -> Self {
        Self { history: true, symbols: true, free_requests: true }
    }
}
