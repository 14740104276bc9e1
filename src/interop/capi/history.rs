//! What is recorded.

use std::ffi::{c_char, c_void};

use super::arguments::{allocator, required, string};
use super::foreign::{Destructor, Foreign};
use super::status::{Failure, Status, guard};
use crate::history::{Context, HistoryOptions, Level};

/// For `graphpool_set_history`: no events.
pub const GRAPHPOOL_HISTORY_OFF: u32 = 0;
/// For `graphpool_set_history`: events that do not say who made the call.
pub const GRAPHPOOL_HISTORY_EVENTS: u32 = 1;
/// For `graphpool_set_history`: events, each with its stack.
pub const GRAPHPOOL_HISTORY_STACKS: u32 = 2;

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
        Context::sweep();
        Ok(())
    })
}

/// Puts `note` on every thread's events from now on. An empty one ends that. This does nothing while the
/// history is off.
///
/// # Safety
/// `note` must be a string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn graphpool_set_history_note(device: i32, note: *const c_char) -> Status {
    // SAFETY: the caller's duty.
    let note = unsafe { string(note) };
    guard(|| {
        allocator(device)?.set_history_note(&required("note", note)?.to_string_lossy());
        Ok(())
    })
}

/// Has `gather` make a *context*, such as an interpreter's traceback, whenever graphpool takes a stack for
/// an allocation or a free: in a scope, and at `GRAPHPOOL_HISTORY_STACKS`. It runs with no lock held, and may
/// return null. `graphpool_visit_snapshot` hands contexts back, and the history counts each as 1 KiB.
///
/// Once no block, event or checkpoint has a context, it goes to `destroy` at the next gathering or trim.
/// A process can set this once.
///
/// # Safety
/// Any thread must be able to call both functions, for the rest of the process.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn graphpool_set_context_source(
    gather: Option<unsafe extern "C" fn(is_free: bool) -> *mut c_void>,
    destroy: Destructor,
) -> Status {
    guard(|| {
        let gather = required("gather", gather)?;
        let source = move |is_free| {
            // SAFETY: the caller's duty.
            let data = std::ptr::NonNull::new(unsafe { gather(is_free) })?;
            // SAFETY: likewise.
            Some(Box::new(unsafe { Foreign::new(data.as_ptr(), destroy) }) as _)
        };
        let taken = || Failure::argument("the process has a source of contexts already".into());
        Context::set_source(Box::new(source)).then_some(()).ok_or_else(taken)
    })
}
