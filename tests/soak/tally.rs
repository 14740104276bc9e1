//! What has been done, and what has gone wrong.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

/// Beyond this many different failures, they are only counted.
const LISTED: usize = 30;

macro_rules! kinds {
    ($($kind:ident),*) => {
        /// A soak means nothing unless each of these has happened.
        #[derive(Clone, Copy, Debug)]
        pub enum Kind { $($kind),* }
        const KINDS: &[Kind] = &[$(Kind::$kind),*];
    };
}

kinds!(
    Allocation,
    TagChecked,
    FreeWhileAnotherStreamReads,
    FreeOnAnotherThread,
    NewStream,
    StreamForOneRequest,
    ShortLivedThread,
    PerThreadRequest,
    PerThreadCapture,
    Trim,
    OutOfMemory,
    Capture,
    GlobalCapture,
    ForkedCapture,
    PlannedCapture,
    Replay,
    Eviction,
    TreeRecording,
    TreeReplay,
    TreeEviction
);

#[derive(Default)]
pub struct Tally {
    counts: [AtomicU64; KINDS.len()],
    failures: Mutex<BTreeMap<String, u64>>,
}

impl Tally {
    pub fn add(&self, kind: Kind, count: u64) {
        self.counts[kind as usize].fetch_add(count, Relaxed);
    }

    pub fn count(&self, kind: Kind) -> u64 {
        self.counts[kind as usize].load(Relaxed)
    }

    /// Forgets the counts, and keeps the failures.
    pub fn restart(&self) {
        self.counts.iter().for_each(|count| count.store(0, Relaxed));
    }

    pub fn fewer_than(&self, least: u64) -> Vec<Kind> {
        KINDS.iter().copied().filter(|&kind| self.count(kind) < least).collect()
    }

    pub fn require(&self, holds: bool, otherwise: impl Into<String>) {
        if !holds {
            self.fail(otherwise);
        }
    }

    /// Prints the first of its kind at once, in case the process does not get to its end.
    pub fn fail(&self, what: impl Into<String>) {
        let (mut what, mut failures) = (what.into(), self.failures.lock());
        if failures.len() >= LISTED && !failures.contains_key(&what) {
            what = "other failures".into();
        }
        *failures.entry(what).or_insert_with_key(|what| {
            println!("failure: {what}");
            0
        }) += 1;
    }

    pub fn print_counts(&self) {
        KINDS.iter().for_each(|&kind| println!("{:>10}  {kind:?}", self.count(kind)));
    }

    /// Says whether nothing has failed.
    pub fn print_verdict(&self) -> bool {
        let failures = self.failures.lock();
        failures.iter().for_each(|(what, count)| println!("FAILED {count} times: {what}"));
        println!("{}", if failures.is_empty() { "passed" } else { "FAILED" });
        failures.is_empty()
    }
}
