//! What the commands work out from a snapshot: who held what, and when.

mod holders;
mod lives;
mod roles;
mod sites;
mod timeline;

use std::num::NonZeroU32;
use std::ops::Range;

use graphpool::snapshot::{BlockState, DeviceInfo, PoolIndex, Snapshot};

pub use holders::{Holder, Origin, holders};
pub use lives::Life;
pub use sites::{Site, Sites};
pub use timeline::{Moment, Timeline};

use crate::text::{self, count};

/// The addresses of `size` bytes from `start`. A file may claim more than there are, so this stops at the last.
pub fn addresses(start: u64, size: u64) -> Range<u64> {
    start..start.saturating_add(size)
}

pub fn reserved_bytes(snapshot: &Snapshot) -> u64 {
    snapshot.segments.iter().map(|segment| segment.size).sum()
}

/// The size of the live blocks, after rounding.
pub fn allocated_bytes(snapshot: &Snapshot) -> u64 {
    let live = snapshot.blocks().filter(|(_, block)| block.state == BlockState::Live);
    live.map(|(_, block)| block.size).sum()
}

/// A pool's name, or else its id.
pub fn pool_name(snapshot: &Snapshot, pool: Option<PoolIndex>) -> String {
    let Some(pool) = pool.and_then(|pool| snapshot.pool(pool)) else { return "unknown".into() };
    match &pool.name {
        Some(name) => text::name(name),
        None if pool.is_private() => format!("{:?}", pool.id),
        None => "default".into(),
    }
}

pub fn is_private(snapshot: &Snapshot, pool: Option<PoolIndex>) -> bool {
    pool.and_then(|pool| snapshot.pool(pool)).is_some_and(|pool| pool.is_private())
}

/// The device's ordinal, unless nothing in the file is of any device.
pub fn device(snapshot: &Snapshot) -> Option<u8> {
    let is_empty = snapshot.segments.is_empty()
        && snapshot.events.is_empty()
        && snapshot.out_of_memory.is_none();
    (!is_empty || snapshot.device != DeviceInfo::default()).then_some(snapshot.device.index)
}

/// The user's text with that `number`, safe to print.
pub fn note(snapshot: &Snapshot, number: Option<NonZeroU32>) -> Option<String> {
    snapshot.notes.get(number?.get() as usize - 1).map(|note| text::name(note))
}

/// A sentence on the file's pinned host memory, if it has any.
pub fn pinned_host_memory(snapshot: &Snapshot) -> Option<String> {
    let (bytes, events) = (snapshot.pinned_host_bytes, snapshot.pinned_host_events);
    (bytes > 0 || events > 0).then(|| {
        let (bytes, events) = (text::bytes(bytes), count(events, "event"));
        format!("the file also has {bytes} of pinned host memory and {events} of that, which are not analysed")
    })
}

/// Whose snapshot this is, as in "rank 3, step 10, device 0 (NVIDIA H100)".
pub fn identity(snapshot: &Snapshot) -> String {
    let name = snapshot.device.name.as_deref().map(|name| format!(" ({})", text::name(name)));
    let parts = [
        snapshot.rank.map(|rank| format!("rank {rank}")),
        snapshot.step.map(|step| format!("step {step}")),
        Some(device(snapshot).map_or("no device".into(), |index| {
            format!("device {index}{}", name.unwrap_or_default())
        })),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

/// A phrase for each thing that a history lacks.
pub fn caveats(snapshot: &Snapshot, timeline: &Timeline) -> Vec<String> {
    let missing = &snapshot.missing;
    let counts = [
        (missing.overwritten, "older event", "overwritten"),
        (missing.trimmed, "older event", "left out to fit a cap"),
        (missing.gaps, "gap", "in the recording"),
        (missing.skipped, "event", "not recorded"),
        (missing.bridged, "event", "made up to bridge gaps"),
        (missing.stacks_dropped, "stack", "dropped to fit a cap"),
        (missing.unknown, "event", "of unknown kinds ignored"),
    ];
    let counts = counts.into_iter().filter(|&(number, ..)| number > 0);
    let counts = counts.map(|(number, noun, fate)| format!("{} {fate}", count(number, noun)));
    let start = missing.began_mid_run.then(|| "begins mid-run".to_owned());
    start.into_iter().chain(counts).chain(timeline.omissions()).collect()
}
