//! Every lock, atomic and thread-local of the library comes from this module.
//!
//! That has two uses. Each lock has a [rank], so debug builds panic on any path that could
//! deadlock, whether or not it does. And building with `--cfg graphpool_shuttle` swaps all of them
//! for ones that the shuttle model checker schedules, which is how `tests/races` runs the library's
//! own source.

pub(crate) mod barrier;
mod biased;
mod forked;
mod locks;
mod moment;
pub(crate) mod rank;
#[cfg(graphpool_shuttle)]
pub(crate) mod scheduled;
mod thread_end;

#[cfg(not(graphpool_shuttle))]
pub(crate) use std::{sync::atomic, thread, thread_local as per_thread};

pub(crate) use biased::{BiasedGuard, BiasedMutex};
pub(crate) use forked::{is_forked_child, note_forked_child};
pub(crate) use locks::{Mutex, MutexGuard, ReadGuard, RwLock};
pub(crate) use moment::Moment;
#[cfg(not(graphpool_shuttle))]
use parking_lot as unranked;
pub(crate) use rank::assert_no_lane_is_locked;
#[cfg(graphpool_shuttle)]
use shuttle_parking_lot as unranked;
pub(crate) use thread_end::ThreadEnd;
#[cfg(graphpool_shuttle)]
pub(crate) use {
    scheduled::{atomic, per_thread},
    shuttle::thread,
};
