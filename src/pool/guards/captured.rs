//! Guards for a capture's own blocks. Their checks become nodes, and so run at every replay.
//!
//! A warm-up's blocks go the same way, except that their checks run at once.

use std::collections::VecDeque;

use ahash::AHashSet;
use rangemap::{RangeMap, RangeSet};

use super::State;
use crate::Result;
use crate::device::{
    CaptureId, CaptureStatus, Contents, DeviceError, DeviceResult, Stage, Stream, StreamKey, Word,
};
use crate::pool::ancestry::Clock;
use crate::pool::block::Slot;
use crate::pool::lane::Lane;
use crate::pool::recording::Recording;
use crate::pool::seen::Seen;
use crate::pool::{Kind, Recorder};

/// The latest blocks to be freed are not reused, up to this many and this size in all. Otherwise the next
/// block would take their place, and a stale pointer would be a good one.
const QUARANTINE: (usize, u64) = (8, 32 << 20);

pub(in crate::pool) struct OwnChecks {
    /// What a stream's status must be for a check to go where it is meant to.
    status: CaptureStatus,
    thread: StreamKey,
    /// Its live blocks whose guards are set.
    armed: AHashSet<Slot>,
    /// The bytes of its blocks that have had no guard.
    bare: RangeSet<u64>,
    /// Each check that went on a fork, with all that is behind it.
    on_forks: Vec<Clock>,
    /// Oldest first.
    quarantine: VecDeque<Slot>,
    tags: Vec<u32>,
    /// The capture is about to end, so nothing more may be added.
    sealed: bool,
}

impl OwnChecks {
    pub(in crate::pool) fn new(capture: Option<CaptureId>) -> Self {
        let (armed, bare, on_forks, quarantine, tags) = Default::default();
        let status = capture.map_or(CaptureStatus::None, CaptureStatus::Active);
        Self {
            status,
            thread: StreamKey::of_this_thread(),
            armed,
            bare,
            on_forks,
            quarantine,
            tags,
            sealed: false,
        }
    }

    /// Returns the tags that its checks report.
    pub(in crate::pool) fn close(self, lane: &mut Lane) -> Vec<u32> {
        if !self.bare.is_empty() {
            lane.core.guards.tags.lock().excuse(&self.tags);
        }
        self.quarantine.into_iter().for_each(|slot| lane.release(slot));
        self.tags
    }
}

impl Recording {
    /// The stream of `branch`, if a check can go there now without harm to the capture.
    fn stream_for_check(&self, branch: usize) -> Option<Stream> {
        let (checks, stream) = (self.checks.as_ref()?, self.branches.stream(branch)?);
        let is_safe = match self.kind {
            // We could join no fork before its end, and its owner may be ending it at this moment.
            Kind::Attached => branch == 0 && checks.thread == StreamKey::of_this_thread(),
            // `seal` needs a handle for each fork.
            _ => !stream.key().is_per_thread() || checks.thread == StreamKey::of_this_thread(),
        };
        (is_safe && !checks.sealed && stream.status() == Ok(checks.status)).then(|| stream.clone())
    }

    fn note_check(&mut self, branch: usize) {
        if let (1.., Some(checks)) = (branch, &mut self.checks) {
            checks.on_forks.extend(self.branches.read(branch));
        }
    }

    /// Joins the forks that were given a check after their last join. It is an error if the user has left
    /// work of their own unjoined, as it would be with no checks.
    fn join_forks(&mut self, origin: &Stream) -> Result<()> {
        let Some(checks) = self.checks.as_ref().filter(|checks| !checks.on_forks.is_empty()) else {
            return Ok(());
        };
        let (joined, mut all) = (self.branches.read(0).unwrap_or_default(), Clock::default());
        let branches = self.branches.all();
        branches
            .iter()
            .filter_map(|&branch| self.branches.read(branch))
            .for_each(|behind| all.add(&behind));
        let ours = checks.on_forks.iter().filter(|check| !joined.includes(check)).count();
        if all.len() > joined.len() + ours {
            return Err(DeviceError::unjoined().into());
        }
        let forks = branches[1..].iter().filter_map(|&fork| self.branches.stream(fork));
        forks
            .filter(|fork| fork.status() == Ok(checks.status))
            .try_for_each(|fork| origin.wait_for(fork))
    }
}

impl Lane {
    /// Sets the guard of a block that has just been allocated on `stream`, in the open recording.
    pub(super) fn arm_own(
        &mut self,
        slot: Slot,
        stream: &Stream,
        stage: Stage,
    ) -> DeviceResult<()> {
        let Some(recording) = self.graphs.as_mut().and_then(|graphs| graphs.recording.as_mut())
        else {
            return Ok(());
        };
        let (block, branch) = (&mut self.blocks[slot], recording.branches.branch_of(stream));
        let (stream, Some(checks)) = (recording.stream_for_check(branch), &mut recording.checks)
        else {
            return Ok(());
        };
        let Some(stream) = stream else {
            checks.bare.insert(block.span());
            return Ok(());
        };
        self.core.guards.arm(&stream, (&*block).into(), stage)?;
        block.set(State::Armed);
        checks.armed.insert(slot);
        recording.note_check(branch);
        Ok(())
    }

    /// Checks and poisons a block that is being freed, if it is the open recording's own, and there is a
    /// branch that comes after all its uses.
    ///
    /// This is the one driver call that a drop makes: a stale read could be the very next node.
    pub(in crate::pool) fn poison_own(&mut self, slot: Slot) -> Option<()> {
        let (recording, block) =
            (self.graphs.as_mut()?.recording.as_mut()?, &mut self.blocks[slot]);
        recording
            .checks
            .as_mut()?
            .armed
            .take(&slot)
            .filter(|_| block.pins == 0 && block.users.is_empty())?;
        let branch = recording.branches.after(&block.birth.as_ref()?.branches)?;
        let stream = recording.stream_for_check(branch)?;
        let tag = self.core.guards.check(
            &stream,
            (&*block).into(),
            Stage::Freed,
            Some(&recording.writer.name),
        );
        recording.checks.as_mut()?.tags.push(tag.ok()?);
        recording.note_check(branch);
        block.set(State::Poisoned);
        self.note_own_use(slot, &stream);
        Some(())
    }

    /// Recycles the blocks that the open recording has held back.
    pub(in crate::pool) fn end_quarantine(&mut self) {
        let checks = self.recording_mut().and_then(|open| open.checks.as_mut());
        let held = checks.map(|checks| std::mem::take(&mut checks.quarantine));
        held.into_iter().flatten().for_each(|slot| self.release(slot));
    }

    /// Holds back a block that has been poisoned, and says whether it has.
    pub(super) fn quarantine(&mut self, slot: Slot) -> bool {
        let (max_blocks, max_bytes) = QUARANTINE;
        if !self.blocks[slot].is(State::Poisoned) || self.blocks[slot].len() > max_bytes {
            return false;
        }
        let Some(checks) = self.recording_mut().and_then(|open| open.checks.as_mut()) else {
            return false;
        };
        let mut held = std::mem::take(&mut checks.quarantine);
        held.push_back(slot);
        while held.len() > max_blocks
            || held.iter().map(|&slot| self.blocks[slot].len()).sum::<u64>() > max_bytes
        {
            held.pop_front().into_iter().for_each(|oldest| self.release(oldest));
        }
        self.recording_mut()
            .and_then(|open| open.checks.as_mut())
            .map(|checks| checks.quarantine = held)
            .is_some()
    }
}

impl Recorder {
    /// Adds the last checks, for the blocks that are still live. Call this just before the capture ends.
    pub(crate) fn seal(&self) -> Result<()> {
        let lane = &mut *self.pool.lane();
        let Some(recording) = lane.graphs.as_mut().and_then(|graphs| graphs.recording.as_mut())
        else {
            return Ok(());
        };
        let origin = recording.stream_for_check(0);
        origin.iter().try_for_each(|origin| recording.join_forks(origin))?;
        let Some(checks) = &mut recording.checks else { return Ok(()) };
        checks.sealed = true;
        let Some(origin) = origin else { return Ok(()) };
        let mut live: Vec<_> = checks.armed.drain().map(|slot| &lane.blocks[slot]).collect();
        live.sort_unstable_by_key(|block| block.serial);
        for block in live {
            checks.tags.push(lane.core.guards.check(
                &origin,
                block.into(),
                Stage::Alive,
                Some(&recording.writer.name),
            )?);
        }
        Ok(())
    }
}

/// The words that point into one of the capture's own blocks after the node that poisons it.
pub(in crate::pool) fn stale_uses(lane: &Lane, contents: &Contents) -> Vec<(Word, Option<Seen>)> {
    let Some(checks) = lane.recording().and_then(|open| open.checks.as_ref()) else {
        return Vec::new();
    };
    // No driver promises to list nodes in the order of capture, but the tags show whether it has.
    if !contents.checks.iter().map(|(_, check)| check.tag()).filter(|&tag| tag != 0).is_sorted() {
        return Vec::new();
    }
    let (mut ours, mut poisoned, mut uses) =
        (contents.checks.iter().peekable(), RangeMap::new(), Vec::new());
    for &word in &contents.words {
        while let Some((_, check)) = ours.next_if(|(before, _)| *before <= word.node()) {
            match check.stage() {
                Stage::Born | Stage::BornFull => poisoned.remove(check.span()),
                Stage::Freed => poisoned.insert(check.span(), check.tag()),
                Stage::Alive => {}
            }
        }
        // A struct's padding is full of such pointers, left there by the launches just before.
        if word.certain
            && let Some(&tag) =
                poisoned.get(&word.value).filter(|_| !checks.bare.contains(&word.value))
        {
            uses.push((word, lane.core.guards.tags.lock().get(tag)));
        }
    }
    uses
}
