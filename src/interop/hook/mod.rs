//! Serving cudarc's allocations, and so candle's, with no change to either.
//!
//! With the feature `hook`, this crate defines `cuMemAllocAsync` and `cuMemFreeAsync` for the program or
//! library that it is linked into. Every `CudaSlice` then comes from [`Allocator::for_device`], and is routed
//! to a private pool like any other block. That needs cudarc's feature `dynamic-linking`, which candle turns on.
//!
//! ```no_run
//! graphpool::hook::self_test(0)?; // The one line: it links the hook, and proves that it works.
//! # Ok::<(), graphpool::Error>(())
//! ```
//!
//! `GRAPHPOOL_HOOK=off` in the environment sends every call on to the driver. A value that means neither
//! on nor off fails [`self_test`] and every allocation with [`Error::BadVariable`].

mod calls;
mod driver;
mod new_blocks;
mod streams;

use std::cell::Cell;
use std::sync::OnceLock;

use cudarc::driver::CudaContext;

pub use new_blocks::NewBlocks;

use crate::environment::{self, BadVariable};
use crate::history::Stack;
use crate::report::Frame;
use crate::sync::per_thread;
use crate::{Allocator, Error, Result, raw};

per_thread! {
    static LAST_ERROR: Cell<Option<Error>> = const { Cell::new(None) };
}

/// Whether `GRAPHPOOL_HOOK` leaves the hook on. The variable is read once.
fn switch() -> Result<bool, BadVariable> {
    static SWITCH: OnceLock<Result<bool, BadVariable>> = OnceLock::new();
    SWITCH.get_or_init(|| Ok(environment::hook()?.unwrap_or(true))).clone()
}

/// Whether the environment leaves the hook on. It is read once.
pub fn is_enabled() -> bool {
    matches!(switch(), Ok(true))
}

/// Allocates through cudarc on GPU `ordinal`, and fails with [`Error::NotHooked`] unless that came from
/// graphpool. It passes at once if the hook has been switched off.
pub fn self_test(ordinal: usize) -> Result<()> {
    if !switch()? {
        return Ok(());
    }
    // This comes first because cudarc panics if there is no driver.
    crate::Device::cuda(ordinal)?;
    Allocator::for_device(ordinal)?;
    let context = CudaContext::new(ordinal).map_err(Error::other)?;
    if !context.has_async_alloc() {
        return Err(Error::NotHooked {
            reason: "this GPU has no memory pools, so cudarc allocates with cuMemAlloc",
        });
    }
    let stream = context.per_thread_stream();
    // SAFETY: the memory is never read.
    let slice = unsafe { stream.alloc::<u8>(1) }
        .map_err(|error| take_error().unwrap_or_else(|| Error::other(error)))?;
    expect_hooked(cudarc::driver::DevicePtr::device_ptr(&slice, &stream).0)
}

/// Fails with [`Error::NotHooked`] unless `address`, which a framework has allocated, came from graphpool.
///
/// [`self_test`] speaks for the cudarc that graphpool uses. This also finds a framework that has another.
pub fn expect_hooked(address: u64) -> Result<()> {
    if raw::device_at(address).is_some() {
        return Ok(());
    }
    let reason = if switch()? {
        "cudarc has bypassed it\nhelp: turn on cudarc's feature `dynamic-linking`, and use its primary context"
    } else {
        "GRAPHPOOL_HOOK has switched it off"
    };
    Err(Error::NotHooked { reason })
}

/// Why this thread's last hooked call failed, if that has not been asked yet. cudarc itself sees only a code
/// such as `CUDA_ERROR_OUT_OF_MEMORY`.
pub fn take_error() -> Option<Error> {
    LAST_ERROR.try_with(Cell::take).ok().flatten()
}

/// The place in this thread's stack that a report would give as the user's: the innermost outside cudarc and
/// candle, and if it can, in the program's own source. This reads debug information, and so is slow.
pub fn caller() -> Option<Frame> {
    Frame::of_user(&Stack::take().resolve()).cloned()
}
