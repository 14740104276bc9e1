//! Waiting until no capture is under way, for a call that has found one in its way.
//!
//! A capture can [hide a stream](super::origins), and it keeps the blocks that are freed while it lasts. Those
//! are no reasons to refuse another thread's call.

use std::time::Duration;

use super::{Device, StreamKey};
use crate::sync::{assert_no_lane_is_locked, thread};
use crate::{Error, Result};

/// A capture may itself be waiting for the thread that waits for it, so no wait lasts for more than
/// this many pauses, or about five seconds.
const MAX_PAUSES: usize = 20_000;
const PAUSE: Duration = Duration::from_micros(200);

#[derive(Default)]
pub(super) struct Turns {
    /// The thread of each capture that is under way.
    capturing: Vec<StreamKey>,
    /// How many captures have ended.
    ended: u64,
    /// How many threads want no new capture to begin.
    waiters: usize,
}

/// Stands for a capture, from before it begins until all that it has kept has been let go.
pub(crate) struct CaptureUnderWay {
    device: Device,
    thread: StreamKey,
}

/// No capture is under way, and none begins while this lasts.
pub(crate) struct BetweenCaptures<'a>(&'a Device);

/// Tells later whether any capture has been under way since it was made.
pub(crate) struct CaptureWatch<'a> {
    device: &'a Device,
    ended: u64,
}

impl Device {
    /// Lets the threads that are waiting for a moment with no capture have theirs first.
    pub(crate) fn announce_capture(&self) -> CaptureUnderWay {
        let thread = StreamKey::of_this_thread();
        let enter_if = |is_overdue: bool| {
            let mut turns = self.0.turns.lock();
            let may_enter = is_overdue || turns.waiters == 0 || turns.capturing.contains(&thread);
            turns.capturing.extend(may_enter.then_some(thread));
            may_enter
        };
        if !wait_until(|| enter_if(false)) {
            enter_if(true);
        }
        CaptureUnderWay { device: self.clone(), thread }
    }

    pub(crate) fn watch_for_captures(&self) -> CaptureWatch<'_> {
        CaptureWatch { device: self, ended: self.0.turns.lock().ended }
    }

    /// Waits until no capture is under way. `None` if one is this thread's, or lasts too long.
    pub(crate) fn between_captures(&self) -> Option<BetweenCaptures<'_>> {
        assert_no_lane_is_locked("waiting for captures");
        let mut turns = self.0.turns.lock();
        if turns.capturing.contains(&StreamKey::of_this_thread()) {
            return None;
        }
        turns.waiters += 1;
        drop(turns);
        let guard = BetweenCaptures(self);
        wait_until(|| self.0.turns.lock().capturing.is_empty()).then_some(guard)
    }

    /// Calls `attempt`, and again [between captures](Self::between_captures) if one has hidden a stream.
    #[inline]
    pub(crate) fn despite_captures<T>(&self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        let mut no_captures = None;
        loop {
            match attempt() {
                Err(Error::UserCapturing) if no_captures.is_none() => {
                    no_captures = Some(self.between_captures().ok_or(Error::UserCapturing)?);
                }
                result => return result,
            }
        }
    }
}

impl CaptureWatch<'_> {
    pub(crate) fn has_seen_one(&self) -> bool {
        let turns = self.device.0.turns.lock();
        turns.ended != self.ended || !turns.capturing.is_empty()
    }
}

impl Drop for CaptureUnderWay {
    fn drop(&mut self) {
        let mut turns = self.device.0.turns.lock();
        if let Some(index) = turns.capturing.iter().position(|&thread| thread == self.thread) {
            turns.capturing.swap_remove(index);
        }
        turns.ended += 1;
    }
}

impl Drop for BetweenCaptures<'_> {
    fn drop(&mut self) {
        let mut turns = self.0.0.turns.lock();
        turns.waiters = turns.waiters.saturating_sub(1);
    }
}

/// Says whether `is_done` came true in time.
fn wait_until(is_done: impl Fn() -> bool) -> bool {
    (0..MAX_PAUSES).any(|_| {
        let done = is_done();
        if !done {
            thread::sleep(PAUSE);
        }
        done
    })
}
