//! Limiting how often a program pays for a dump.

use std::time::{Duration, Instant};

/// Allows a few dumps, and then no more until an interval has passed without one.
#[derive(Default)]
pub(super) struct Pace {
    /// How many dumps may follow each other with less than `interval` between them.
    burst: u32,
    interval: Duration,
    /// How many dumps the current burst has had.
    used: u32,
    /// When the latest dump began, or when it ended if it has.
    latest: Option<Instant>,
}

impl Pace {
    pub(super) fn new(burst: u32, interval: Duration) -> Self {
        Self { burst, interval, used: 0, latest: None }
    }

    /// Whether a dump may begin at `now`. If it may, it is counted.
    pub(super) fn try_begin(&mut self, now: Instant) -> bool {
        if self.latest.is_some_and(|latest| now.duration_since(latest) >= self.interval) {
            self.used = 0;
        }
        if self.used == self.burst {
            return false;
        }
        self.used += 1;
        self.latest = Some(now);
        true
    }

    /// Starts the interval again, so that the time that a slow dump took does not count towards it.
    pub(super) fn end(&mut self, now: Instant) {
        self.latest = Some(now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_allowed_again_an_interval_after_its_last_dump_ended() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut pace = Pace::new(2, Duration::from_secs(60));
        assert_eq!([0, 1, 2].map(|time| pace.try_begin(at(time))), [true, true, false]);
        pace.end(at(30));
        let allowed = [61, 89, 90, 91, 92].map(|time| pace.try_begin(at(time)));
        assert_eq!(allowed, [false, false, true, true, false]);
    }

    #[test]
    fn an_interval_of_zero_allows_every_dump() {
        let now = Instant::now();
        let mut pace = Pace::new(1, Duration::ZERO);
        assert!((0..5).all(|_| pace.try_begin(now)));
    }
}
