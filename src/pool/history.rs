//! Turning the history on and off, and keeping each lane's tape in step with its blocks.

use std::panic::Location;

use super::block::{Block, Request, Slot};
use super::lane::{Lane, LaneRef};
use super::{Allocator, Pool};
use crate::Stream;
use crate::history::{Control, HistoryOptions, Origin, Source, Trees};
use crate::snapshot::Action;

impl Allocator {
    /// Sets what the [history](crate::history) records, and returns the settings that it had.
    ///
    /// The events so far stay, as far as the new bounds allow. Turning it off discards them; to
    /// keep them, [pause](Self::pause_history) it.
    pub fn set_history(&self, options: impl Into<HistoryOptions>) -> HistoryOptions {
        let (core, options) = (self.core(), options.into());
        let (_slow, history) = (core.slow.lock(), &core.history);
        history.resize(options);
        let before = self.apply(|control| std::mem::replace(&mut control.options, options));
        let lanes = || core.lanes().into_iter().filter_map(LaneRef::lock);
        lanes().for_each(|mut lane| lane.tape.seal());
        if !history.control().is_on() {
            history.clear();
        }
        history.shed_stacks();
        for mut lane in lanes().take_while(|_| history.has_too_many_stacks()) {
            let dropped = lane.blocks.all_mut().filter_map(|block| block.stack.take()).count();
            history.admit(|missing| missing.stacks_dropped += dropped as u64);
        }
        before
    }

    /// The history's settings.
    pub fn history(&self) -> HistoryOptions {
        self.core().history.control().options
    }

    /// Stops recording, and keeps the events so far. Calls then cost what they do with no history.
    ///
    /// The history stays consistent: it still follows segments and the blocks that it has seen, and
    /// on resuming it learns of the new blocks that remain.
    pub fn pause_history(&self) {
        self.control_history(|control| control.paused = true);
    }

    /// Ends a pause. A schedule's idle steps stay idle.
    pub fn resume_history(&self) {
        self.control_history(|control| control.paused = false);
    }

    /// Puts `note` on every thread's events from now on, as PyTorch's `user_metadata`. An empty one
    /// ends that. This does nothing while the history is off.
    pub fn set_history_note(&self, note: &str) {
        self.core().history.set_note(note);
    }

    /// Changes anything but the options.
    pub(crate) fn control_history<T>(&self, change: impl FnOnce(&mut Control) -> T) -> T {
        let _slow = self.core().slow.lock();
        self.apply(change)
    }

    /// Needs `slow`.
    fn apply<T>(&self, change: impl FnOnce(&mut Control) -> T) -> T {
        let core = self.core();
        let is_idle = |control: Control| control.is_on() && !control.records();
        let before = core.history.control();
        let result = core.history.change(change);
        let after = core.history.control();
        let begins_mid_run = !before.is_on() && after.is_on() && core.ledger.reserved() > 0;
        core.history.admit(|missing| {
            missing.began_mid_run |= begins_mid_run;
            missing.gaps += u64::from(is_idle(after) && !is_idle(before));
        });
        core.lanes().into_iter().for_each(LaneRef::follow_history);
        result
    }
}

/// Keeps one lane's history paused.
pub(crate) struct LeftOut(LaneRef);

impl Pool {
    /// If a scheduled profile asks for it, pauses the history of what a tree allocates to set up
    /// `key`: in this pool, or else on the stream that it runs on `outside`.
    pub(crate) fn leave_out_of_profile(
        &self,
        key: &str,
        outside: Option<&Stream>,
    ) -> Option<LeftOut> {
        let core = self.allocator().core();
        let before = core.history.change(|control| {
            let applies = control.records() && control.trees != Trees::Recorded;
            applies.then(|| std::mem::replace(&mut control.trees, Trees::LeftOutAndWarned))
        })?;
        if before == Trees::LeftOut {
            tracing::warn!(
                key,
                "a tree warms up or records in the profile's active steps, and that is left out; \
                 wait for more steps, or set `record_tree_warm_ups`"
            );
        }
        core.history.admit(|missing| missing.gaps += 1);
        let lane = outside.map_or(self.0.lane, |stream| {
            let _slow = core.slow.lock();
            core.open_default_lane(Some(stream))
        });
        lane.leave_out(1);
        Some(LeftOut(lane))
    }
}

impl Drop for LeftOut {
    fn drop(&mut self) {
        self.0.leave_out(-1);
    }
}

impl LaneRef {
    fn leave_out(self, change: isize) {
        self.lock().into_iter().for_each(|mut lane| lane.left_out += change);
        self.follow_history();
    }

    /// Has the lane do as the history's control now says.
    pub(super) fn follow_history(self) {
        let Some(lane) = &mut self.lock() else { return };
        let mut control = lane.core.history.control();
        control.paused |= lane.left_out > 0;
        let (source, serial, allocations) =
            (lane.source(), lane.serial(), lane.account.allocations());
        if control.is_on() && !lane.tape.is_on() {
            lane.tape.start(source, serial, allocations);
        } else if control.records() {
            lane.catch_up();
        }
        lane.tape.follow(&control, serial);
    }
}

impl Lane {
    pub(super) fn source(&self) -> Source {
        // PyTorch calls the legacy stream 0. Another thread's per-thread stream has no handle here.
        let device = &self.core.device;
        let handle = |stream: &Stream| if stream.is_legacy() { 0 } else { stream.handle() };
        let stream = self.home.as_ref().map_or(0, |home| {
            home.local().map_or_else(|| device.per_thread_stream().handle(), handle)
        });
        let tape = self.this.number();
        let pool = self.graphs.as_ref().map_or((0, 0), |graphs| graphs.id.unwrap_or((tape, tape)));
        Source { tape, stream, pool }
    }

    /// Tells a paused tape of the blocks that it has missed and that are still there.
    pub(super) fn catch_up(&mut self) {
        if !self.tape.is_behind(self.serial()) {
            return;
        }
        let occupants = self.blocks.occupied().map(|(_, block)| block);
        let mut missed: Vec<_> = occupants.filter(|block| !self.tape.knows(block.serial)).collect();
        missed.sort_by_key(|block| block.serial);
        let mut bridged = 0;
        for block in missed {
            self.tape.allocated(block.address, block.requested, block.origin());
            if block.pending {
                let origin = Origin::default();
                self.tape.record(Action::FreeRequested, block.address, block.requested, origin);
            }
            bridged += 1 + u64::from(block.pending);
        }
        self.tape.caught_up(self.serial(), self.account.allocations(), bridged);
    }

    /// [`take`](Self::take) with the history on. Stacks are left to the slow path, which has no lock.
    ///
    /// A whole [`Request`] would be passed in memory, which slows the caller even with the history off.
    #[inline(never)]
    pub(super) fn take_on_tape(
        &mut self,
        bytes: u64,
        site: &'static Location<'static>,
        raw: bool,
    ) -> Option<(Slot, u64)> {
        if self.tape.takes_stacks() {
            return None;
        }
        let (slot, address) = self.take(Request { site, raw, ..Request::new(bytes as usize) })?;
        let origin = Origin { site: Some(site), stack: None };
        self.tape.allocated(address, bytes, origin);
        Some((slot, address))
    }

    /// Records that the block at `slot` has been allocated or restored, from `stack` if that is new.
    pub(super) fn record_allocation(&mut self, slot: Slot, stack: &[usize]) {
        let block = &mut self.blocks[slot];
        if self.tape.knows(block.serial) {
            if !stack.is_empty() {
                block.stack = self.tape.intern(stack);
            }
            self.tape.allocated(block.address, block.requested, block.origin());
        }
    }

    /// Records a step in the freeing of the block at `slot`.
    pub(super) fn record_free(&mut self, slot: Slot, action: Action, stack: &[usize]) {
        let block = &self.blocks[slot];
        if self.tape.knows(block.serial) {
            let origin = self.tape.origin(None, stack);
            self.tape.record(action, block.address, block.requested, origin);
        }
    }
}

impl Block {
    fn origin(&self) -> Origin {
        Origin { site: Some(self.site), stack: self.stack.clone() }
    }
}
