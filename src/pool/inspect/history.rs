//! Turning an allocator's history on and off.

use crate::device::Stream;
use crate::history::{Control, HistoryOptions, Trees};
use crate::pool::engine::{Core, GrowthGuard, PoolHandle};
use crate::pool::lane::LaneRef;

/// Gives the history new options, and returns its old ones.
pub(crate) fn set_options(core: &Core, options: HistoryOptions) -> HistoryOptions {
    let growth = core.lock_growth();
    let history = core.shared().history();
    history.resize(options);
    let before = apply(core, &growth, |control| std::mem::replace(&mut control.options, options));
    for mut lane in core.locked_lanes() {
        lane.tape_mut().seal();
    }
    if !history.control().is_on() {
        history.clear();
    }
    history.shed_stacks();
    for mut lane in core.locked_lanes().take_while(|_| history.has_too_many_stacks()) {
        let dropped = lane.memory_mut().drop_recorded_stacks();
        history.admit(|missing| missing.stacks_dropped += dropped as u64);
    }
    before
}

/// Changes anything about the history but its options.
pub(crate) fn control<T>(core: &Core, change: impl FnOnce(&mut Control) -> T) -> T {
    apply(core, &core.lock_growth(), change)
}

/// Makes a change, notes any gap that it leaves in the history, and has every lane follow it.
fn apply<T>(core: &Core, _: &GrowthGuard<'_>, change: impl FnOnce(&mut Control) -> T) -> T {
    let history = core.shared().history();
    let before = history.control();
    let result = history.change(change);
    let after = history.control();

    let is_idle = |control: Control| control.is_on() && !control.records();
    let begins_mid_run = !before.is_on() && after.is_on() && core.reserved() > 0;
    history.admit(|missing| {
        missing.began_mid_run |= begins_mid_run;
        missing.gaps += u64::from(is_idle(after) && !is_idle(before));
    });
    core.follow_settings();
    result
}

/// Keeps one lane's history paused until it is dropped.
pub(crate) struct LanePause(LaneRef);

impl LanePause {
    /// If a scheduled profile asks for it, pauses the history of what a tree allocates in order to set up
    /// `key`. That is in the tree's `pool`, unless the call runs `outside` it on some stream.
    ///
    /// With no `key` this is for a verification, which is routine and so worth no warning.
    pub(crate) fn for_tree(
        pool: &PoolHandle,
        key: Option<&str>,
        outside: Option<&Stream>,
    ) -> Option<Self> {
        let history = pool.shared().history();
        let before = history.change(|control| {
            let applies = control.records() && control.trees != Trees::Recorded;
            let next = if key.is_some() { Trees::LeftOutAndWarned } else { control.trees };
            applies.then(|| std::mem::replace(&mut control.trees, next))
        })?;
        if let Some(key) = key.filter(|_| before == Trees::LeftOut) {
            tracing::warn!(
                key,
                "a tree warms up or records in the profile's active steps, and that is left out; \
                 wait for more steps, or set `record_tree_warm_ups`"
            );
        }
        history.admit(|missing| missing.gaps += 1);
        let core = pool.core();
        let pause = Self(match outside {
            Some(stream) => core.open_default_lane(&core.lock_growth(), Some(stream)),
            None => pool.lane(),
        });
        pause.add(1);
        Some(pause)
    }

    fn add(&self, change: isize) {
        if let Some(mut lane) = self.0.lock() {
            lane.add_history_pauses(change);
        }
    }
}

impl Drop for LanePause {
    fn drop(&mut self) {
        self.add(-1);
    }
}
