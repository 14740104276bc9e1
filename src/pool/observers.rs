//! Telling the user's code that a request has failed for want of memory.

use std::cell::Cell;
use std::fmt;
use std::panic::{AssertUnwindSafe, Location, catch_unwind};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::Allocator;
use super::core::Core;
use super::lane::LaneRef;
use crate::history::SnapshotOptions;
use crate::report::OutOfMemory;
use crate::snapshot::Snapshot;

type Callback = dyn Fn(&FailedRequest<'_>) + Send + Sync;

/// They are weak, so that a callback which holds its allocator makes no cycle.
#[derive(Default)]
pub(super) struct Observers(Mutex<Vec<Weak<Callback>>>);

/// Keeps a callback of [`Allocator::on_out_of_memory`] in place.
#[must_use = "the callback is removed when this is dropped"]
pub struct Observer {
    _callback: Arc<Callback>,
}

/// A request that is about to return [`Error::OutOfMemory`](crate::Error::OutOfMemory).
pub struct FailedRequest<'a> {
    pub(super) core: &'a Core,
    pub(super) report: &'a OutOfMemory,
    pub(super) lane: LaneRef,
    pub(super) site: &'static Location<'static>,
    pub(super) stack: &'a [usize],
}

impl Allocator {
    /// Calls `callback` each time that a request fails for want of memory, until the result is dropped.
    ///
    /// It runs on the thread that asked, before anything has unwound and with no lock held, so it
    /// can use the allocator. It is not called for its own requests. The request fails whatever it
    /// does, and a panic in it is caught.
    ///
    /// ```
    /// # let alloc = graphpool::Allocator::for_device(0)?;
    /// # let stream = alloc.device().new_stream()?;
    /// let (sender, snapshots) = std::sync::mpsc::channel();
    /// let _observer = alloc.on_out_of_memory(move |failed| _ = sender.send(failed.snapshot()));
    /// alloc.set_limit(Some(1 << 20));
    /// assert!(alloc.allocate(2 << 20, &stream).is_err());
    /// assert_eq!(snapshots.recv().unwrap().out_of_memory.unwrap().request, 2 << 20);
    /// # Ok::<(), graphpool::Error>(())
    /// ```
    pub fn on_out_of_memory(
        &self,
        callback: impl Fn(&FailedRequest<'_>) + Send + Sync + 'static,
    ) -> Observer {
        let callback: Arc<Callback> = Arc::new(callback);
        let mut all = self.core().observers.0.lock();
        all.retain(|observer| observer.strong_count() > 0);
        all.push(Arc::downgrade(&callback));
        Observer { _callback: callback }
    }
}

impl FailedRequest<'_> {
    /// What the error will say.
    pub fn report(&self) -> &OutOfMemory {
        self.report
    }

    /// A snapshot with history, which says what was asked for and by whom.
    pub fn snapshot(&self) -> Snapshot {
        self.core.snapshot(SnapshotOptions::default(), Some(self)).0
    }

    /// Needs every lock to be free.
    pub(super) fn announce(&self) {
        thread_local!(static IS_ANNOUNCING: Cell<bool> = const { Cell::new(false) });
        if IS_ANNOUNCING.replace(true) {
            return;
        }
        let observers = self.core.observers.0.lock().clone();
        for observer in observers {
            let call = || observer.upgrade().map(|callback| callback(self));
            // The panic hook has reported it, and the caller is owed the original error.
            _ = catch_unwind(AssertUnwindSafe(call));
        }
        IS_ANNOUNCING.set(false);
    }
}

impl fmt::Debug for Observer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Observer")
    }
}

impl fmt::Debug for FailedRequest<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("FailedRequest").field(self.report).finish()
    }
}
