//! What PyTorch's files imply but do not say.

use rangemap::RangeMap;

use crate::snapshot::{Action, PoolIndex, PoolInfo, Snapshot};

/// Gives each event the pool of its segment, and finds out whether the history began mid-run.
///
/// This undoes the history, since an address may have been in other pools before its last. Events in
/// a segment that has since been released stay without a pool, if the file has any but the default.
pub(super) fn pools_and_start(snapshot: &mut Snapshot) {
    if snapshot.pools.is_empty() && !snapshot.events.is_empty() {
        snapshot.pools.push(PoolInfo::default());
    }
    let only_pool =
        matches!(&snapshot.pools[..], [only] if !only.is_private()).then(PoolIndex::default);
    let range = |start: u64, size: u64| start..start.saturating_add(size);
    let segments = snapshot.segments.iter();
    let mut reserved: RangeMap<_, _> = segments
        .map(|segment| (range(segment.address, segment.size), Some(segment.pool)))
        .filter(|(range, _)| !range.is_empty())
        .collect();
    for event in snapshot.events.iter_mut().rev() {
        if matches!(event.action, Action::OutOfMemory | Action::Snapshot) {
            continue;
        }
        event.pool = event.pool.or_else(|| *reserved.get(&event.address)?).or(only_pool);
        let range = range(event.address, event.size);
        match event.action {
            _ if range.is_empty() => {}
            Action::SegmentAlloc | Action::SegmentMap => reserved.remove(range),
            Action::SegmentFree | Action::SegmentUnmap => reserved.insert(range, event.pool),
            _ => {}
        }
    }
    snapshot.missing.began_mid_run = !reserved.is_empty() && !snapshot.events.is_empty();
}
