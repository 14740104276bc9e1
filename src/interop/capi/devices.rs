//! What applies to a device's whole allocator.

use std::ffi::{OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::arguments::{allocator, required, string};
use super::status::{Failure, Status, guard};
use crate::history::{HistoryOptions, Level};

/// For `graphpool_set_history`: no events.
pub const GRAPHPOOL_HISTORY_OFF: u32 = 0;
/// For `graphpool_set_history`: events that do not say who made the call.
pub const GRAPHPOOL_HISTORY_EVENTS: u32 = 1;
/// For `graphpool_set_history`: events, each with its stack.
pub const GRAPHPOOL_HISTORY_STACKS: u32 = 2;

/// Gives all idle memory back to the device. This is safe during captures.
#[unsafe(no_mangle)]
pub extern "C" fn graphpool_trim(device: i32) -> Status {
    guard(|| Ok(allocator(device)?.trim().map(drop)?))
}

/// Waits for the work that uses the device's memory, and reports any overrun or stale read as
/// `GRAPHPOOL_STATUS_CORRUPTION`. Only `GRAPHPOOL_CHECKS=full` finds those. Messages call this `Allocator::verify`.
#[unsafe(no_mangle)]
pub extern "C" fn graphpool_verify(device: i32) -> Status {
    guard(|| Ok(allocator(device)?.verify()?))
}

/// Caps the reserved bytes. `UINT64_MAX` lifts the cap, and lowering it releases nothing by itself.
#[unsafe(no_mangle)]
pub extern "C" fn graphpool_set_limit(device: i32, bytes: u64) -> Status {
    guard(|| allocator(device).map(|allocator| allocator.set_limit(Some(bytes))))
}

/// Keeps the newest `events` events in at most `max_bytes` of host memory, at a `GRAPHPOOL_HISTORY_` level.
/// A bound of 0 stands for its default: 100,000 events, and 64 MiB.
#[unsafe(no_mangle)]
pub extern "C" fn graphpool_set_history(
    device: i32,
    level: u32,
    events: usize,
    max_bytes: usize,
) -> Status {
    guard(|| {
        let options = HistoryOptions::new(match level {
            GRAPHPOOL_HISTORY_OFF => Level::Off,
            GRAPHPOOL_HISTORY_EVENTS => Level::CallSite,
            GRAPHPOOL_HISTORY_STACKS => Level::Stacks,
            _ => return Err(Failure::argument(format!("`level` is {level}, not 0, 1 or 2"))),
        });
        let or = |given, default| if given == 0 { default } else { given };
        let (events, max_bytes) = (or(events, options.events), or(max_bytes, options.max_bytes));
        allocator(device)?.set_history(options.events(events).max_bytes(max_bytes));
        Ok(())
    })
}

/// Writes a snapshot that appears whole or not at all: JSON if `path` ends in `.json`, and otherwise a
/// pickle for PyTorch's tools. The folder must exist.
///
/// # Safety
/// `path` must be a string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn graphpool_save_snapshot(device: i32, path: *const c_char) -> Status {
    // SAFETY: the caller's duty.
    let path = unsafe { string(path) };
    guard(|| {
        let path = Path::new(OsStr::from_bytes(required("path", path)?.to_bytes()));
        let failure = |error| Failure(Status::File, format!("cannot write {path:?}: {error}"));
        allocator(device)?.snapshot().save(path).map_err(failure)
    })
}
