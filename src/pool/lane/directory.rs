//! Finding a lane from an address, a stream or a number, with no shared lock in the common cases.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use super::{BlockRef, LaneRef};
use crate::device::{DeviceResult, StreamKey};
use crate::pool::private::PinnedBlock;
use crate::sync::{Mutex, RwLock, per_thread, rank};

/// Every lane in the process, by number.
static LANES: RwLock<rank::Directory, BTreeMap<u64, LaneRef>> = RwLock::new(BTreeMap::new());

/// Every region and segment in the process, by start, with its end and its lane.
static REGIONS: RwLock<rank::Directory, BTreeMap<u64, (u64, LaneRef)>> =
    RwLock::new(BTreeMap::new());

/// The last few regions to have gone, so that the audit can still recognise a pointer into one.
static RELEASED: Mutex<rank::Directory, VecDeque<Range<u64>>> = Mutex::new(VecDeque::new());
const MAX_RELEASED: usize = 64;

per_thread! {
    /// Keyed by a region's start and end.
    static BY_REGION: Recent<(u64, u64)> = const { Recent::new() };
}
per_thread! {
    /// Keyed by an allocator's number and a stream.
    static BY_STREAM: Recent<(u64, StreamKey)> = const { Recent::new() };
}

/// The lanes that this thread has used lately, newest first. An entry may be out of date, so callers
/// check it under the lane's lock. The table has no destructor, so it works while the thread exits.
struct Recent<K>([Cell<Option<(K, LaneRef)>>; 16]);

impl<K: Copy + PartialEq> Recent<K> {
    const fn new() -> Self {
        Self([const { Cell::new(None) }; 16])
    }

    /// Only the first two are tried inline: a thread with one stream has a region for each arena.
    #[inline(always)]
    fn find(&self, matches: impl Fn(K) -> bool) -> Option<LaneRef> {
        for cell in &self.0[..2] {
            let (key, lane) = cell.get()?;
            if matches(key) {
                return Some(lane);
            }
        }
        self.find_older(matches)
    }

    #[inline(never)]
    fn find_older(&self, matches: impl Fn(K) -> bool) -> Option<LaneRef> {
        let mut older = self.0[2..].iter().map_while(Cell::get);
        older.find(|&(key, _)| matches(key)).map(|(_, lane)| lane)
    }

    /// Puts an entry first, and moves the others down as far as the one that it replaces.
    fn remember(&self, key: K, lane: LaneRef) {
        self.0.iter().try_fold((key, lane), |newer, cell| {
            cell.replace(Some(newer)).filter(|&(older, _)| older != key)
        });
    }
}

pub(super) fn add_lane(lane: LaneRef) {
    LANES.write().insert(lane.number(), lane);
}

pub(super) fn remove_lane(lane: LaneRef) {
    LANES.write().remove(&lane.number());
}

pub(crate) fn lane(number: u64) -> Option<LaneRef> {
    LANES.read().get(&number).copied()
}

/// The block that a graph has pinned. Its lane cannot go while the pin lasts.
pub(crate) fn block(pin: PinnedBlock) -> Option<BlockRef> {
    lane(pin.lane).map(|lane| BlockRef { lane, slot: pin.slot })
}

pub(super) fn add_region(region: Range<u64>, lane: LaneRef) {
    REGIONS.write().insert(region.start, (region.end, lane));
}

/// Forgets `region`, and then has `release` give its addresses back. That order keeps the entry from
/// hiding the next owner's. If `release` fails, the entry is put back.
pub(crate) fn remove_region(
    region: Range<u64>,
    release: impl FnOnce(Range<u64>) -> DeviceResult<()>,
) -> DeviceResult<()> {
    let entry = REGIONS.write().remove(&region.start);
    if let Err(error) = release(region.clone()) {
        REGIONS.write().extend(entry.map(|entry| (region.start, entry)));
        return Err(error);
    }
    let mut released = RELEASED.lock();
    released.truncate(MAX_RELEASED - 1);
    released.push_front(region);
    Ok(())
}

/// Whether `address` was in a region not long ago. Someone else may have it by now.
pub(crate) fn was_released(address: u64) -> bool {
    RELEASED.lock().iter().any(|region| region.contains(&address))
}

/// Divides `items`, whose addresses ascend, into runs that each lie in one region or in none.
pub(crate) fn divide<T>(items: &[T], address: impl Fn(&T) -> u64) -> Vec<(Option<LaneRef>, &[T])> {
    let regions = REGIONS.read();
    let mut rest = items;
    let mut runs = Vec::new();
    while let Some(first) = rest.first().map(&address) {
        let (end, lane) = match regions.range(..=first).next_back() {
            Some((_, &(end, lane))) if first < end => (end, Some(lane)),
            _ => (regions.range(first..).next().map_or(u64::MAX, |(&start, _)| start), None),
        };
        let len = rest.partition_point(|item| address(item) < end).max(1);
        runs.push((lane, &rest[..len]));
        rest = &rest[len..];
    }
    runs
}

/// The lane whose region contains `address`.
pub(crate) fn lane_at(address: u64) -> Option<LaneRef> {
    let (&start, &(end, lane)) = REGIONS.read().range(..=address).next_back()?;
    (address < end).then(|| {
        BY_REGION.with(|recent| recent.remember((start, end), lane));
        lane
    })
}

/// A guess at [`lane_at`], which takes no lock.
#[inline]
pub(crate) fn recent_lane_at(address: u64) -> Option<LaneRef> {
    BY_REGION.try_with(|recent| recent.find(|(start, end)| (start..end).contains(&address))).ok()?
}

/// The lane that this thread last used for `stream`, in the allocator numbered `allocator`.
#[inline]
pub(crate) fn recent_lane_for(allocator: u64, stream: StreamKey) -> Option<LaneRef> {
    BY_STREAM.try_with(|recent| recent.find(|key| key == (allocator, stream))).ok()?
}

pub(crate) fn remember_lane_for(allocator: u64, stream: StreamKey, lane: LaneRef) {
    BY_STREAM.with(|recent| recent.remember((allocator, stream), lane));
}
