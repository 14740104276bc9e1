//! What all the tapes of one allocator share.

use std::sync::Arc;

use super::clock::Clock;
use super::intern::Budget;
use super::notes::Notes;
use super::ring::Ring;
use super::{HistoryOptions, Level, Phase};
use crate::snapshot::Missing;
use crate::sync::atomic::{AtomicBool, Ordering::Relaxed};
use crate::sync::{Mutex, rank};

/// None of its locks is held while another lock is taken.
#[derive(Default)]
pub(crate) struct History {
    pub(super) clock: Clock,
    pub(super) ring: Mutex<rank::History, Ring>,
    pub(super) budget: Arc<Budget>,
    pub(super) notes: Mutex<rank::History, Notes>,
    control: Mutex<rank::History, Control>,
    /// What `control` says, for threads that must not meet at its lock.
    takes_stacks: AtomicBool,
}

/// All that decides whether tapes record. The user's pause and a schedule's do not undo each other.
#[derive(Clone, Copy, Default)]
pub(crate) struct Control {
    pub options: HistoryOptions,
    pub paused: bool,
    pub phase: Phase,
    pub trees: Trees,
    pub has_profiler: bool,
}

/// What becomes of the events of a tree's warm-ups and recordings.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Trees {
    #[default]
    Recorded,
    LeftOut,
    LeftOutAndWarned,
}

impl Control {
    pub(crate) fn is_on(&self) -> bool {
        self.options.level != Level::Off
    }

    pub(crate) fn records(&self) -> bool {
        self.is_on() && !self.paused && self.phase == Phase::Active
    }

    pub(super) fn takes_stacks(&self) -> bool {
        self.options.level == Level::Stacks
            && !self.paused
            && matches!(self.phase, Phase::WarmUp | Phase::Active)
    }
}

impl History {
    pub(crate) fn control(&self) -> Control {
        *self.control.lock()
    }

    /// Changes the control, which the tapes are then to follow.
    pub(crate) fn change<T>(&self, change: impl FnOnce(&mut Control) -> T) -> T {
        let mut control = self.control.lock();
        let result = change(&mut control);
        self.takes_stacks.store(control.takes_stacks(), Relaxed);
        result
    }

    pub(crate) fn takes_stacks(&self) -> bool {
        self.takes_stacks.load(Relaxed)
    }

    /// Applies the bounds in `options`, and forgets the events and notes beyond them.
    pub(crate) fn resize(&self, options: HistoryOptions) {
        self.budget.set_limit(options.bytes_for_stacks());
        self.notes.lock().fit(options.bytes_for_notes());
        self.ring.lock().resize(options);
    }

    /// Takes the stacks from the oldest events until the rest are within the cap.
    pub(crate) fn shed_stacks(&self) {
        let mut ring = self.ring.lock();
        while self.budget.is_exceeded() && ring.strip_oldest() {}
    }

    /// Whether stacks take more than they may, as they can after the cap is lowered.
    pub(crate) fn has_too_many_stacks(&self) -> bool {
        self.budget.is_exceeded()
    }

    /// Forgets everything. No tape may have a chunk.
    pub(crate) fn clear(&self) {
        *self.ring.lock() = Ring::default();
        *self.notes.lock() = Notes::default();
    }

    /// Notes something that the history lacks.
    pub(crate) fn admit(&self, loss: impl FnOnce(&mut Missing)) {
        loss(&mut self.ring.lock().missing);
    }

    /// Gives `text` to the events from now on.
    pub(crate) fn set_note(&self, text: &str) {
        let control = self.control();
        if control.is_on() {
            let mut notes = self.notes.lock();
            notes.push(self.clock.now(), text, control.options.bytes_for_notes());
        }
    }
}
