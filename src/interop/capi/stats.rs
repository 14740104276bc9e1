//! Statistics, in a struct that can grow.

use super::arguments::{allocator, required};
use super::pools::PoolHandle;
use super::status::{Failure, Status, guard};
use crate::Stats;

/// The state of a device or of one pool. Later releases may add fields at the end, so calls take its size.
#[repr(C)]
pub struct Counters {
    /// The sizes that were asked for, over the live blocks.
    pub requested_bytes: u64,
    /// The live blocks' sizes, each rounded up to 512 bytes, and with its guard bytes if it has any.
    pub allocated_bytes: u64,
    /// In blocks that were freed, but are pinned by a graph or wait for another stream.
    pub pending_bytes: u64,
    /// Device memory held, whether in use or not.
    pub reserved_bytes: u64,
    /// The highest `requested_bytes`.
    pub peak_requested_bytes: u64,
    /// The highest `allocated_bytes`.
    pub peak_allocated_bytes: u64,
    /// The highest `reserved_bytes`.
    pub peak_reserved_bytes: u64,
    /// How many blocks are live.
    pub live_blocks: u64,
    /// How many blocks have been allocated.
    pub allocations: u64,
    /// How many blocks have been freed.
    pub frees: u64,
    /// How often all idle memory was released to retry a request.
    pub retries: u64,
    /// How many requests have failed for want of memory.
    pub out_of_memory_errors: u64,
    /// How many captures have been attached, or have allocated in a scope.
    pub captures: u64,
    /// How many snapshots the leak check has taken: one for each mismatch.
    pub snapshots: u64,
    /// How many times the live check has run.
    pub live_checks: u64,
    /// How many checkpoints have been taken.
    pub checkpoints: u64,
    /// How many times one has been restored.
    pub restores: u64,
    /// Device memory that sleeping pools have given back, and will need again to wake.
    pub sleeping_bytes: u64,
    /// Host memory that holds the contents of sleeping pools, or is kept for their next sleep.
    pub host_copy_bytes: u64,
}

/// Fills `size` bytes, with zeros for the fields of later releases, and for all if `read` fails.
///
/// # Safety
/// `out` must be null, or have room for `size` bytes.
unsafe fn write(
    out: *mut Counters,
    size: usize,
    read: impl FnOnce() -> Result<Stats, Failure>,
) -> Result<(), Failure> {
    let out = required("out", std::ptr::NonNull::new(out))?.cast::<u8>();
    // SAFETY: `out` has room.
    unsafe { out.write_bytes(0, size) };
    let stats = read()?;
    let counters = Counters {
        requested_bytes: stats.requested_bytes,
        allocated_bytes: stats.allocated_bytes,
        pending_bytes: stats.pending_bytes,
        reserved_bytes: stats.reserved_bytes,
        peak_requested_bytes: stats.peak_requested_bytes,
        peak_allocated_bytes: stats.peak_allocated_bytes,
        peak_reserved_bytes: stats.peak_reserved_bytes,
        live_blocks: stats.live_blocks,
        allocations: stats.allocations,
        frees: stats.frees,
        retries: stats.retries,
        out_of_memory_errors: stats.out_of_memory_errors,
        captures: stats.captures,
        snapshots: stats.snapshots,
        live_checks: stats.live_checks,
        checkpoints: stats.raw_checkpoints,
        restores: stats.raw_restores,
        sleeping_bytes: stats.sleeping_bytes,
        host_copy_bytes: stats.host_copy_bytes,
    };
    let known = size.min(size_of::<Counters>());
    // SAFETY: `out` has room, and `counters` is a local with no padding and at least `known` bytes.
    unsafe { out.as_ptr().copy_from_nonoverlapping((&raw const counters).cast(), known) };
    Ok(())
}

/// Gives the statistics of all the device's pools together.
///
/// # Safety
/// `size` must be `sizeof *out`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn graphpool_get_stats(
    device: i32,
    out: *mut Counters,
    size: usize,
) -> Status {
    // SAFETY: the caller's duty.
    guard(|| unsafe { write(out, size, || Ok(allocator(device)?.stats())) })
}

/// Gives the statistics of one pool.
///
/// # Safety
/// `size` must be `sizeof *out`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn graphpool_pool_get_stats(
    pool: Option<&PoolHandle>,
    out: *mut Counters,
    size: usize,
) -> Status {
    // SAFETY: the caller's duty.
    guard(|| unsafe { write(out, size, || Ok(required("pool", pool)?.0.stats())) })
}

/// Lowers the device's peaks to the current values.
#[unsafe(no_mangle)]
pub extern "C" fn graphpool_reset_peaks(device: i32) -> Status {
    guard(|| allocator(device).map(|allocator| allocator.reset_peaks()))
}
