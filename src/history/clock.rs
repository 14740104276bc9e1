//! Times that put all events in their true order, without reading the clock for each.
//!
//! A reading costs more than the rest of an event. But one thread's events need no clock to order
//! them, so the thread that has the *floor* counts on from each reading a few times. Any other
//! thread's event takes the floor away, and then each reads the clock for itself. Threads bid for
//! it rarely, so those that record at once seldom write to the word that they share.

use std::cell::Cell;
use std::sync::LazyLock;
use std::time::{Instant, SystemTime};

use crate::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use crate::sync::per_thread;

/// How many later events may take their time from one reading.
const REUSES: u8 = 7;

/// How many events a thread records between bids.
const BID_EVERY: u8 = 64;

const NOBODY: usize = 0;

/// Time 0, and that in microseconds since 1970.
static START: LazyLock<(Instant, u64)> = LazyLock::new(|| {
    (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_micros() as u64))
});

/// Gives the times of one history, in nanoseconds.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct Clock {
    /// The address of a thread's [`Hand`].
    floor: AtomicUsize,
}

struct Hand {
    time: Cell<u64>,
    reuses: Cell<u8>,
    until_bid: Cell<u8>,
}

per_thread! {
    static HAND: Hand =
        const { Hand { time: Cell::new(0), reuses: Cell::new(0), until_bid: Cell::new(0) } };
}

impl Hand {
    #[inline]
    fn owner(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}

impl Clock {
    /// A time after every event so far, which may be behind the clock.
    #[inline]
    pub(super) fn next(&self) -> u64 {
        let counted = HAND.with(|hand| {
            let reuses = hand.reuses.get().checked_sub(1)?;
            (self.floor.load(Relaxed) == hand.owner()).then(|| {
                hand.reuses.set(reuses);
                hand.time.update(|time| time + 1);
                hand.time.get()
            })
        });
        counted.unwrap_or_else(|| self.now())
    }

    /// The time by the clock.
    #[inline(never)]
    pub(super) fn now(&self) -> u64 {
        HAND.with(|hand| {
            let floor = self.floor.load(Relaxed);
            let bids = floor == hand.owner() || hand.until_bid.get() == 0;
            hand.until_bid.update(|left| if bids { BID_EVERY } else { left - 1 });
            let holder = if bids { hand.owner() } else { NOBODY };
            if floor != holder {
                self.floor.store(holder, Relaxed);
            }
            hand.reuses.set(REUSES);
            // A coarse clock may not have moved on as far as the count has.
            hand.time.update(|time| (time + 1).max(START.0.elapsed().as_nanos() as u64));
            hand.time.get()
        })
    }
}

/// `time` in microseconds since 1970.
pub(super) fn unix_us(time: u64) -> u64 {
    START.1 + time / 1000
}
