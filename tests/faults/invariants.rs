//! What holds between any two calls, whatever has failed.

use graphpool::Allocator;
use graphpool::history::SnapshotOptions;
use graphpool::snapshot::{BlockState, Snapshot};

use crate::story::consistent;

fn snapshot(alloc: &Allocator, history: bool) -> Snapshot {
    alloc.snapshot_with(SnapshotOptions::default().symbols(false).history(history))
}

/// The address and size of each live block.
pub fn live_blocks(alloc: &Allocator) -> Vec<(u64, u64)> {
    let snapshot = snapshot(alloc, false);
    let live = snapshot.blocks().filter(|(_, block)| block.state == BlockState::Live);
    live.map(|(_, block)| (block.address, block.requested)).collect()
}

/// Blocks tile their segments, the history leads to those, and the statistics and the device agree with both.
/// This makes no device call, so it lets no queued work run.
pub fn assert_books_balance(alloc: &Allocator) {
    alloc.validate().unwrap();
    let (snapshot, stats) = (consistent(snapshot(alloc, true)), alloc.stats());
    let blocks =
        |state| snapshot.blocks().map(|(_, block)| block).filter(move |b| b.state == state);
    let bytes = |state| blocks(state).map(|block| block.size).sum::<u64>();
    assert_eq!(bytes(BlockState::Live), stats.allocated_bytes, "allocated");
    assert_eq!(bytes(BlockState::Pending), stats.pending_bytes, "pending");
    assert_eq!(blocks(BlockState::Live).count() as u64, stats.live_blocks, "live blocks");
    let requested: u64 = blocks(BlockState::Live).map(|block| block.requested).sum();
    assert_eq!(requested, stats.requested_bytes, "requested");
    let segments: u64 = snapshot.segments.iter().map(|segment| segment.size).sum();
    assert_eq!(segments, stats.reserved_bytes + stats.sleeping_bytes, "reserved");

    let host = alloc.device().host_control().unwrap();
    assert_eq!(host.mapped_bytes(), stats.reserved_bytes, "mapped");
    for segment in snapshot.segments.iter().filter(|_| stats.sleeping_bytes == 0) {
        assert!(host.is_mapped(segment.address..segment.address + segment.size), "{segment:?}");
    }
}

/// A trim gives the device back everything, graphs' executables included.
pub fn assert_nothing_is_left(alloc: &Allocator) {
    alloc.verify().unwrap();
    alloc.trim().unwrap();
    assert_books_balance(alloc);
    let (stats, device) = (alloc.stats(), alloc.device());
    assert_eq!(
        (stats.reserved_bytes, stats.sleeping_bytes),
        (0, 0),
        "{}",
        alloc.retained().unwrap()
    );
    assert_eq!(stats.allocations, stats.frees);
    assert_eq!(device.free_bytes().unwrap(), device.capacity());
}
