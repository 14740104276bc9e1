//! The public statistics.

/// The state of an allocator or of one pool.
///
/// `requested_bytes <= allocated_bytes`, and `allocated_bytes + pending_bytes <= reserved_bytes + sleeping_bytes`.
/// While other threads allocate, the fields may be from slightly different moments.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The sizes that were asked for, over the live blocks: those that have an owner and are not transient.
    pub requested_bytes: u64,
    /// The live blocks' sizes, each rounded up to 512 bytes.
    pub allocated_bytes: u64,
    /// In blocks that were freed, but are pinned by a graph or wait for another stream.
    pub pending_bytes: u64,
    /// Device memory held, whether in use or not.
    pub reserved_bytes: u64,
    /// Device memory that sleeping pools have given back, and will need again to wake.
    pub sleeping_bytes: u64,
    /// Host memory that holds the contents of sleeping pools, or is kept for their next sleep.
    pub host_copy_bytes: u64,
    /// The highest `requested_bytes`. Exact unless threads have allocated at the same instant; then
    /// it may miss one block, or rise as far as the sum of each stream's own peak.
    pub peak_requested_bytes: u64,
    /// The highest `allocated_bytes`, on the same terms.
    pub peak_allocated_bytes: u64,
    /// The highest `reserved_bytes`.
    pub peak_reserved_bytes: u64,
    /// How many blocks are live.
    pub live_blocks: u64,
    /// How many blocks have been allocated, restored or resized. A request for zero bytes takes none.
    pub allocations: u64,
    /// How many blocks have lost their last owner, become transient or been resized.
    pub frees: u64,
    /// How often all idle memory was released to retry a request.
    pub retries: u64,
    /// How many requests have failed for want of memory.
    pub out_of_memory_errors: u64,
    /// How many captures have begun.
    pub captures: u64,
    /// How many captures have succeeded with a plan from a rehearsal.
    pub planned_captures: u64,
    /// How many blocks of those did not go where it had them, or were not made.
    pub strays: u64,
    /// How many times a closure has been captured again, to verify that it still queues the same work.
    pub verifications: u64,
    /// How many of those have found that it does not.
    pub divergences: u64,
    /// How many snapshots the leak check has taken: one for each mismatch.
    pub snapshots: u64,
    /// How many times [`Pool::check_live`](crate::Pool::check_live) has run.
    pub live_checks: u64,
    /// How many checkpoints of the [address layer](crate::raw::Checkpoint) have been taken.
    pub raw_checkpoints: u64,
    /// How many times one of those has been restored.
    pub raw_restores: u64,
}
