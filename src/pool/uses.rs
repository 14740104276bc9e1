//! Noting which streams and captures use a block.

use smallvec::SmallVec;

use super::block::Slot;
use super::guards;
use super::lane::Lane;
use super::routes::{Reason, Route};
use super::waitlist::{add_bound_once, add_once};
use crate::device::{CaptureStatus, DeviceResult, Stream, StreamKey};
use crate::{Checks, Result};

/// What becomes of a use.
#[derive(Clone, Copy)]
struct Fate {
    /// It is captured into the block's own pool, or is part of a warm-up there.
    own: bool,
    /// It runs now, or at least we cannot tell that it does not.
    runs: bool,
}

impl Lane {
    #[inline]
    pub(super) fn is_home(&self, stream: &Stream) -> bool {
        self.home.as_ref().is_some_and(|home| home.key() == stream.key())
    }

    /// Checks and notes that work on `stream` is about to use the block at `slot`. If it only writes,
    /// `written` says how much.
    #[inline]
    pub(super) fn use_on(
        &mut self,
        slot: Slot,
        stream: &Stream,
        written: Option<u64>,
    ) -> Result<()> {
        self.core.device.check_stream(stream)?;
        self.check_present(slot, stream, written)?;
        if self.graphs.is_none() {
            if let Some(poisoned) = self.blocks[slot].poisoned().filter(|_| !self.is_home(stream)) {
                guards::wait_for_poison(stream, poisoned)?;
            }
            self.note_use(slot, stream);
            return Ok(());
        }
        self.use_output(slot, stream, None)
    }

    /// For a block of a private pool. `reader` is the graph whose replay will use it, if any.
    pub(super) fn use_output(
        &mut self,
        slot: Slot,
        stream: &Stream,
        reader: Option<&str>,
    ) -> Result<()> {
        // With a guess at the status, a block under capture would be reported as unwritten.
        let status = self.status_of(stream)?;
        let fate = self.pin_if_captured(slot, stream, Ok(status));
        if fate.runs
            && let Some(output) = self.blocks[slot].provenance()
        {
            self.check_written(&output, reader)?;
        }
        self.note_input(slot, fate.own)?;
        self.note(slot, stream, fate);
        Ok(())
    }

    /// Like [`use_on`](Self::use_on), whatever the block holds.
    #[inline]
    pub(super) fn note_use(&mut self, slot: Slot, stream: &Stream) {
        if self.core.routes.any() || !self.is_home(stream) {
            std::hint::cold_path();
            let fate = self.pin_if_captured(slot, stream, self.status_of(stream));
            self.note(slot, stream, fate);
        }
    }

    /// Asks the driver only while some pool has a capture open.
    fn status_of(&self, stream: &Stream) -> DeviceResult<CaptureStatus> {
        if self.core.routes.any_recording() { stream.status() } else { Ok(CaptureStatus::None) }
    }

    /// If `stream` is capturing into another pool, has that graph pin the block.
    fn pin_if_captured(
        &mut self,
        slot: Slot,
        stream: &Stream,
        status: DeviceResult<CaptureStatus>,
    ) -> Fate {
        if status == Ok(CaptureStatus::None) {
            return Fate {
                own: self.recording().is_some_and(|open| open.warms_up(stream)),
                runs: true,
            };
        }
        let (this, mut fate) = (self.block_ref(slot), Fate { own: false, runs: true });
        for route in self.core.routes.all().iter().filter(|route| may_be_in(&status, route)) {
            fate.runs = status.is_err();
            if route.target.lane == self.this {
                fate.own = true;
            } else {
                route.pin(this, &mut self.blocks[slot], Reason::Used);
            }
        }
        fate
    }

    fn note(&mut self, slot: Slot, stream: &Stream, fate: Fate) {
        let warming_up = self.recording().is_some_and(|open| open.warm_up.is_some());
        if fate.own {
            self.note_own_use(slot, stream);
        }
        if !fate.runs || (fate.own && warming_up) || self.is_home(stream) {
            return;
        }
        if self.scopes().is_some() {
            let (block, user) = (&mut self.blocks[slot], stream.bind().with_captured_work());
            if block.birth.as_ref().is_none_or(|birth| birth.stream != user) {
                add_bound_once(&mut block.users, user);
            }
            return;
        }
        // Only a replay or a warm-up can reuse a checked output's bytes, and those that begin later
        // wait for the pool's readers.
        let block = &mut self.blocks[slot];
        if !block.transient && (warming_up || !block.checked) {
            add_once(&mut block.users, stream);
        }
        let log = self.graphs.as_mut().and_then(|graphs| graphs.recording.as_mut()?.log.as_mut());
        log.into_iter().for_each(|log| log.forked |= warming_up);
        if let Some(graphs) = self.graphs.as_mut().filter(|_| block.checked) {
            add_once(&mut graphs.readers, stream);
        }
    }

    /// A block needs no recording to be used on its own streams. So as it is freed, those streams
    /// count as users, and if one of them is capturing, that graph pins it.
    pub(super) fn note_own_streams(&mut self, slot: Slot) {
        let (this, open) = (self.block_ref(slot), self.recording().map(|open| open.graph));
        let (has_scopes, block) = (self.scopes().is_some(), &mut self.blocks[slot]);
        let birth =
            block.birth.as_ref().filter(|birth| Some(birth.graph) != open || self.graphs.is_none());
        let born_on = birth.map(|birth| birth.stream.clone());

        let streams = self.home.iter().chain(&born_on).chain(&block.users);
        let streams: SmallVec<[_; 2]> =
            streams.filter(|_| self.core.routes.any_recording()).cloned().collect();
        for stream in streams {
            let status = stream.local().map(Stream::status);
            if status == Some(Ok(CaptureStatus::None)) {
                continue;
            }
            let has_it = |route: &Route| match &status {
                Some(status) => may_be_in(status, route),
                None => route.capture.is_some() && route.origin == stream.key(),
            };
            for route in self
                .core
                .routes
                .all()
                .iter()
                .filter(|route| route.target.lane != this.lane && has_it(route))
            {
                route.pin(this, block, Reason::Freed);
            }
        }

        let Some(stream) = born_on else { return };
        let users = match &mut self.graphs {
            Some(graphs) if block.checked || has_scopes => &mut graphs.readers,
            _ => &mut block.users,
        };
        add_bound_once(users, stream);
    }

    /// Keeps a block that is being freed until each open capture's audit has looked for it.
    ///
    /// That leaves out what another thread has both allocated and freed since the capture began. Its
    /// work would otherwise have no reuse for as long as the capture lasts.
    pub(super) fn hold_for_audits(&mut self, slot: Slot) {
        let (this, open) = (self.block_ref(slot), self.recording().map(|open| open.graph));
        let block = &mut self.blocks[slot];
        let is_scratch = open.is_some() && block.birth.as_ref().map(|birth| birth.graph) == open;
        if block.transient || is_scratch {
            return;
        }
        for route in self.core.routes.all().iter() {
            if route.capture.is_some()
                && route.target.checks > Checks::Off
                && route.target.lane != this.lane
                && (route.may_use(block) || route.thread == StreamKey::of_this_thread())
            {
                route.pin(this, block, Reason::Freed);
            }
        }
    }
}

/// A stream whose status is unknown may be in any capture.
fn may_be_in(status: &DeviceResult<CaptureStatus>, route: &Route) -> bool {
    let may_be =
        |capture| status.as_ref().map_or(true, |&status| status == CaptureStatus::Active(capture));
    route.capture.is_some_and(may_be)
}
