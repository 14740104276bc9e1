//! Finding a lane from an address or a stream, with no shared lock in the common case.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use parking_lot::{Mutex, RwLock};

use super::lane::LaneRef;
use crate::device::{DeviceResult, StreamKey};

/// Every region of every allocator in the process, by start: its end and its lane.
static REGIONS: RwLock<BTreeMap<u64, (u64, LaneRef)>> = RwLock::new(BTreeMap::new());

/// The last few regions to have gone, so that the audit can still tell a pointer into one.
static RELEASED: Mutex<VecDeque<Range<u64>>> = Mutex::new(VecDeque::new());
const REMEMBERED: usize = 64;

thread_local! {
    static BY_REGION: Recent<(u64, u64)> = const { Recent::new() };
    static BY_STREAM: Recent<(u64, StreamKey)> = const { Recent::new() };
}

/// The lanes that this thread has used lately, newest first. An entry may be out of date, so
/// callers check it under the lane's lock. It has no destructor, so it works while the thread exits.
struct Recent<K>([Cell<Option<(K, LaneRef)>>; 16]);

impl<K: Copy> Recent<K> {
    const fn new() -> Self {
        Self([const { Cell::new(None) }; 16])
    }

    #[inline]
    fn find(&self, matches: impl Fn(K) -> bool) -> Option<LaneRef> {
        for cell in &self.0 {
            let (key, lane) = cell.get()?;
            if matches(key) {
                return Some(lane);
            }
        }
        None
    }

    fn remember(&self, key: K, lane: LaneRef) {
        self.0.iter().try_fold((key, lane), |newer, cell| cell.replace(Some(newer)));
    }
}

pub(super) fn insert(region: Range<u64>, lane: LaneRef) {
    REGIONS.write().insert(region.start, (region.end, lane));
}

/// Forgets `region` before `release` lets anyone else have its addresses, unless that fails.
pub(super) fn remove(
    region: Range<u64>,
    release: impl FnOnce(Range<u64>) -> DeviceResult<()>,
) -> DeviceResult<()> {
    let entry = REGIONS.write().remove(&region.start);
    release(region.clone())
        .inspect_err(|_| REGIONS.write().extend(entry.map(|entry| (region.start, entry))))?;
    let mut released = RELEASED.lock();
    released.truncate(REMEMBERED - 1);
    released.push_front(region);
    Ok(())
}

/// Whether `address` was in a region not long ago. Someone else may have it by now.
pub(super) fn was_released(address: u64) -> bool {
    RELEASED.lock().iter().any(|region| region.contains(&address))
}

/// Divides `items`, whose addresses ascend, into runs that lie in one region or in none.
pub(super) fn divide<T>(items: &[T], address: impl Fn(&T) -> u64) -> Vec<(Option<LaneRef>, &[T])> {
    let regions = REGIONS.read();
    let (mut rest, mut runs) = (items, Vec::new());
    while let Some(first) = rest.first().map(&address) {
        let (end, lane) = match regions.range(..=first).next_back() {
            Some((_, &(end, lane))) if first < end => (end, Some(lane)),
            _ => (regions.range(first..).next().map_or(u64::MAX, |(&start, _)| start), None),
        };
        let run;
        (run, rest) = rest.split_at(rest.partition_point(|item| address(item) < end));
        runs.push((lane, run));
    }
    runs
}

/// The lane whose region contains `address`.
pub(super) fn lane_at(address: u64) -> Option<LaneRef> {
    let (&start, &(end, lane)) = REGIONS.read().range(..=address).next_back()?;
    (address < end).then(|| {
        BY_REGION.with(|recent| recent.remember((start, end), lane));
        lane
    })
}

/// A guess at [`lane_at`].
#[inline]
pub(super) fn recent_lane_at(address: u64) -> Option<LaneRef> {
    BY_REGION.try_with(|recent| recent.find(|(start, end)| (start..end).contains(&address))).ok()?
}

/// The lane that allocator number `core` last used for `stream` on this thread.
#[inline]
pub(super) fn recent_lane_for(core: u64, stream: StreamKey) -> Option<LaneRef> {
    BY_STREAM.try_with(|recent| recent.find(|key| key == (core, stream))).ok()?
}

pub(super) fn remember_lane_for(core: u64, stream: StreamKey, lane: LaneRef) {
    if recent_lane_for(core, stream) != Some(lane) {
        BY_STREAM.with(|recent| recent.remember((core, stream), lane));
    }
}
