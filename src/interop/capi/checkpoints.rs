//! Checkpoints.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use super::arguments::{output, required};
use super::pools::PoolHandle;
use super::status::{Status, guard, release};
use crate::raw;

/// The addresses that were live in a pool at one moment. It keeps none of them alive.
pub struct CheckpointHandle(raw::Checkpoint);

/// Notes the pool's live addresses, but not their contents. It must have no scope open.
#[unsafe(no_mangle)]
pub extern "C" fn graphpool_checkpoint_take(
    pool: Option<&PoolHandle>,
    out: Option<&mut MaybeUninit<Option<Box<CheckpointHandle>>>>,
) -> Status {
    guard(|| {
        let (out, pool) = (output(out, None)?, required("pool", pool)?);
        *out = Some(Box::new(CheckpointHandle(raw::Checkpoint::take(&pool.0)?)));
        Ok(())
    })
}

/// Makes the pool's live addresses those of the checkpoint: it frees the others, and allocates anew those
/// that have been freed since. No contents change, and a restore that fails changes nothing.
///
/// `visit`, unless null, is then given each address that was freed, and after those each that is live. An
/// address can be both.
///
/// # Safety
/// `visit` must accept `data`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn graphpool_checkpoint_restore(
    checkpoint: Option<&CheckpointHandle>,
    pool: Option<&PoolHandle>,
    visit: Option<unsafe extern "C" fn(data: *mut c_void, address: u64, is_live: bool)>,
    data: *mut c_void,
) -> Status {
    guard(|| {
        let (checkpoint, pool) = (required("checkpoint", checkpoint)?, required("pool", pool)?);
        let restored = checkpoint.0.restore(&pool.0)?;
        let Some(visit) = visit else { return Ok(()) };
        for (addresses, is_live) in [(restored.freed, false), (restored.live, true)] {
            // SAFETY: the caller's duty.
            addresses.into_iter().for_each(|address| unsafe { visit(data, address, is_live) });
        }
        Ok(())
    })
}

/// Ends a handle.
#[unsafe(no_mangle)]
pub extern "C" fn graphpool_checkpoint_release(
    checkpoint: Option<Box<CheckpointHandle>>,
) -> Status {
    release(checkpoint)
}
