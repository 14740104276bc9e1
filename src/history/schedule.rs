//! Which steps of a loop are recorded.

/// A cycle of idle, warm-up and recorded steps, for a [`Profiler`](crate::profile::Profiler).
///
/// ```
/// use graphpool::history::{Phase, Schedule};
///
/// let schedule = Schedule::active(2).wait(5).warm_up(1).repeat(1);
/// let phases = [4, 5, 6, 7, 8].map(|finished| schedule.phase(finished));
/// assert_eq!(phases, [Phase::Wait, Phase::WarmUp, Phase::Active, Phase::Active, Phase::Done]);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct Schedule {
    /// How many idle steps each cycle begins with.
    pub wait: u64,
    /// How many warm-up steps follow those.
    pub warm_up: u64,
    /// How many recorded steps follow those.
    pub active: u64,
    /// How many cycles there are, or 0 for no end.
    pub repeat: u64,
}

/// What the history does during one step of a [`Schedule`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Phase {
    /// Nothing, at no cost.
    Wait,
    /// It takes stacks and throws them away, so that the recorded steps find the unwinder warm.
    WarmUp,
    /// It records.
    #[default]
    Active,
    /// The last cycle is over. This is like waiting.
    Done,
}

impl Schedule {
    /// Cycles of `active` recorded steps, with nothing between them and no end.
    pub fn active(active: u64) -> Self {
        Self { wait: 0, warm_up: 0, active, repeat: 0 }
    }

    /// Sets [`wait`](field@Self::wait).
    pub fn wait(self, wait: u64) -> Self {
        Self { wait, ..self }
    }

    /// Sets [`warm_up`](field@Self::warm_up).
    pub fn warm_up(self, warm_up: u64) -> Self {
        Self { warm_up, ..self }
    }

    /// Sets [`repeat`](field@Self::repeat).
    pub fn repeat(self, repeat: u64) -> Self {
        Self { repeat, ..self }
    }

    /// The phase of the step that follows `finished` steps.
    pub fn phase(&self, finished: u64) -> Phase {
        let unrecorded = self.wait.saturating_add(self.warm_up);
        let cycle = unrecorded.saturating_add(self.active).max(1);
        match finished % cycle {
            _ if self.active == 0 || (1..=finished / cycle).contains(&self.repeat) => Phase::Done,
            step if step < self.wait => Phase::Wait,
            step if step < unrecorded => Phase::WarmUp,
            _ => Phase::Active,
        }
    }
}
