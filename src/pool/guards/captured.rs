//! Guards for a capture's own blocks. Their checks become nodes, and so run at every replay.
//!
//! A warm-up's blocks are treated the same way, except that their checks run at once.

use std::collections::VecDeque;

use ahash::AHashSet;
use rangemap::{RangeMap, RangeSet};

use super::{GuardLog, GuardedBlock, LaneGuards, State};
use crate::Result;
use crate::device::{
    CaptureId, CaptureStatus, Contents, DeviceError, DeviceResult, Stage, Stream, StreamKey, Word,
};
use crate::pool::memory::{BlockCopy, Memory, Slot, Wait};
use crate::pool::private::{Branches, Clock, Kind, PrivatePool, Recording};

/// A capture does not reuse the blocks that it has freed most recently, up to this many and this size in
/// all. Otherwise the next block would take their place, and a stale pointer would be a good one.
const QUARANTINE_BLOCKS: usize = 8;
const QUARANTINE_BYTES: u64 = 32 << 20;

/// The guard state of one open recording.
pub(super) struct CaptureGuards {
    /// The status that a stream must have for a check on it to be part of this recording.
    status: CaptureStatus,
    /// The thread that began the recording.
    thread: StreamKey,
    /// The recording's live blocks whose guard bytes it has written.
    armed: AHashSet<Slot>,
    /// The bytes of the recording's blocks that could not be given a guard.
    unguarded: RangeSet<u64>,
    /// For each check that went on a fork, that check and all the nodes before it.
    checks_on_forks: Vec<Clock>,
    /// Oldest first.
    quarantine: VecDeque<Slot>,
    tags: Vec<u32>,
    /// The capture is about to end, so no more checks may be added.
    is_sealed: bool,
}

impl CaptureGuards {
    pub(super) fn quarantined(&self) -> impl Iterator<Item = Slot> {
        self.quarantine.iter().copied()
    }

    /// The stream of `branch`, if a check can go there now without harm to the capture.
    fn stream_for_check(&self, recording: &Recording, branch: usize) -> Option<Stream> {
        let stream = recording.branches().stream(branch)?;
        let is_own_thread = self.thread == StreamKey::of_this_thread();
        let is_safe = match recording.kind() {
            // We cannot join a fork of a capture that is not ours, and on another thread its owner may
            // be ending it at this moment.
            Kind::Attached => branch == 0 && is_own_thread,
            // The thread that ends the capture needs a handle for each fork, in order to join it.
            _ => is_own_thread || !stream.key().is_per_thread(),
        };
        (is_safe && !self.is_sealed && stream.status() == Ok(self.status)).then(|| stream.clone())
    }

    fn note_check(&mut self, branches: &mut Branches, branch: usize) {
        if branch > 0 {
            self.checks_on_forks.extend(branches.read(branch));
        }
    }

    /// Joins the forks that were given a check after their last join. If the user has left work of their
    /// own unjoined, that is an error, as it would be with no checks.
    fn join_forks(&self, branches: &mut Branches, origin: &Stream) -> Result<()> {
        if self.checks_on_forks.is_empty() {
            return Ok(());
        }
        let joined = branches.read(0).unwrap_or_default();
        let mut all_nodes = Clock::default();
        for branch in branches.all() {
            all_nodes.add(&branches.read(branch).unwrap_or_default());
        }
        let unjoined_checks =
            self.checks_on_forks.iter().filter(|check| !joined.includes(check)).count();
        if all_nodes.len() > joined.len() + unjoined_checks {
            return Err(DeviceError::unjoined().into());
        }
        for fork in branches.all().into_iter().skip(1).filter_map(|fork| branches.stream(fork)) {
            if fork.status() == Ok(self.status) {
                origin.wait_for(fork)?;
            }
        }
        Ok(())
    }
}

impl LaneGuards {
    /// Begins guarding a recording's blocks. `capture` is the driver's, and a warm-up has none.
    pub(crate) fn open_recording(&mut self, capture: Option<CaptureId>) {
        self.capture = Some(CaptureGuards {
            status: capture.map_or(CaptureStatus::None, CaptureStatus::Active),
            thread: StreamKey::of_this_thread(),
            armed: AHashSet::new(),
            unguarded: RangeSet::new(),
            checks_on_forks: Vec::new(),
            quarantine: VecDeque::new(),
            tags: Vec::new(),
            is_sealed: false,
        });
    }

    /// Returns the tags that the recording's checks report. Its quarantine must have been emptied.
    pub(crate) fn close_recording(&mut self, log: &GuardLog) -> Vec<u32> {
        let Some(capture) = self.capture.take() else { return Vec::new() };
        // A block that has no guard starts with whatever poison was there before, and may pass that on.
        if !capture.unguarded.is_empty() {
            log.excuse_poison(&capture.tags);
        }
        capture.tags
    }

    /// Writes the guard bytes of a block that the open recording has just allocated on `stream`.
    pub(crate) fn arm_captured(
        &mut self,
        log: &GuardLog,
        memory: &Memory,
        recording: &mut Recording,
        slot: Slot,
        stream: &Stream,
        stage: Stage,
    ) -> DeviceResult<()> {
        let branch = recording.branches_mut().branch_of(stream);
        let Some(capture) = &mut self.capture else { return Ok(()) };
        let Some(stream) = capture.stream_for_check(recording, branch) else {
            capture.unguarded.insert(memory[slot].span());
            return Ok(());
        };
        log.arm(&stream, GuardedBlock::of(memory, slot), stage)?;
        capture.armed.insert(slot);
        capture.note_check(recording.branches_mut(), branch);
        self.set(slot, State::Armed);
        Ok(())
    }

    /// Checks and poisons one of the open recording's blocks as it is freed, if some branch comes after
    /// all of its uses. Returns the stream that the check went on.
    ///
    /// This is the only driver call that a drop makes. It cannot wait, because a stale read could be
    /// the very next node.
    pub(crate) fn poison_captured(
        &mut self,
        log: &GuardLog,
        memory: &Memory,
        pool: &mut PrivatePool,
        slot: Slot,
    ) -> Option<Stream> {
        let capture = self.capture.as_mut()?;
        let was_armed = capture.armed.remove(&slot);
        if !was_armed || memory[slot].pins > 0 || !memory[slot].users.is_empty() {
            return None;
        }
        let users = pool.captured().get(slot)?.branches().clone();
        let recording = pool.recording_mut()?;
        let branch = recording.branches_mut().after(&users)?;
        let stream = capture.stream_for_check(recording, branch)?;
        let block = GuardedBlock::of(memory, slot);
        let tag = log.check(&stream, block, Stage::Freed, Some(recording.writer().name())).ok()?;
        capture.tags.push(tag);
        capture.note_check(recording.branches_mut(), branch);
        self.set(slot, State::Poisoned);
        Some(stream)
    }

    /// Holds back a pending block if the open recording has poisoned it, and says whether it has. The
    /// caller must then release the [overflow](Self::take_quarantine_overflow).
    pub(crate) fn quarantine(&mut self, memory: &mut Memory, slot: Slot) -> bool {
        if !self.is(slot, State::Poisoned) || memory[slot].len() > QUARANTINE_BYTES {
            return false;
        }
        let Some(capture) = &mut self.capture else { return false };
        memory.set_wait(slot, Wait::Quarantine);
        capture.quarantine.push_back(slot);
        true
    }

    /// Takes the oldest block out of the quarantine, if that is over its limits.
    pub(crate) fn take_quarantine_overflow(&mut self, memory: &Memory) -> Option<Slot> {
        let quarantine = &mut self.capture.as_mut()?.quarantine;
        let bytes: u64 = quarantine.iter().map(|&slot| memory[slot].len()).sum();
        if quarantine.len() <= QUARANTINE_BLOCKS && bytes <= QUARANTINE_BYTES {
            return None;
        }
        quarantine.pop_front()
    }

    /// Takes the oldest block out of the quarantine.
    pub(crate) fn take_quarantined(&mut self) -> Option<Slot> {
        self.capture.as_mut()?.quarantine.pop_front()
    }

    /// Adds the last checks, for the blocks that are still live. Call this just before the capture ends.
    pub(crate) fn seal(
        &mut self,
        log: &GuardLog,
        memory: &Memory,
        recording: &mut Recording,
    ) -> Result<()> {
        let Some(capture) = &mut self.capture else { return Ok(()) };
        let origin = capture.stream_for_check(recording, 0);
        if let Some(origin) = &origin {
            capture.join_forks(recording.branches_mut(), origin)?;
        }
        capture.is_sealed = true;
        let Some(origin) = origin else { return Ok(()) };
        let mut live: Vec<_> = capture.armed.drain().collect();
        live.sort_unstable_by_key(|&slot| memory[slot].serial);
        let graph = Some(recording.writer().name());
        for slot in live {
            capture.tags.push(log.check(
                &origin,
                GuardedBlock::of(memory, slot),
                Stage::Alive,
                graph,
            )?);
        }
        Ok(())
    }

    /// The words of a graph that point into one of its own blocks after the node that poisons it.
    pub(crate) fn stale_uses(
        &self,
        log: &GuardLog,
        contents: &Contents,
    ) -> Vec<(Word, Option<BlockCopy>)> {
        let Some(capture) = &self.capture else { return Vec::new() };
        // No driver promises to list nodes in the order of capture, but the tags show whether it has.
        let tags = contents.checks.iter().map(|(_, check)| check.tag());
        if !tags.filter(|&tag| tag != 0).is_sorted() {
            return Vec::new();
        }
        let mut checks = contents.checks.iter().peekable();
        let mut poisoned = RangeMap::new();
        let mut uses = Vec::new();
        for &word in &contents.words {
            while let Some((_, check)) = checks.next_if(|(before, _)| *before <= word.node()) {
                match check.stage() {
                    Stage::Born | Stage::BornFull => poisoned.remove(check.span()),
                    Stage::Freed => poisoned.insert(check.span(), check.tag()),
                    Stage::Alive => {}
                }
            }
            // Only certain words count: a struct's padding is full of pointers from earlier launches.
            if word.certain
                && !capture.unguarded.contains(&word.value)
                && let Some(&tag) = poisoned.get(&word.value)
            {
                uses.push((word, log.block(tag)));
            }
        }
        uses
    }
}
