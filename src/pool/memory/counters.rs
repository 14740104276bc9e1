//! Statistics, kept so that streams do not write to a shared counter.
//!
//! Each lane counts for itself, and a reader adds up the lanes. A peak is not a sum, so it is shared
//! out as *allowances*: while every lane is within its own allowance, the total is within the peak.
//! Only a lane that exceeds its allowance visits the shared [`Counters`], to take what other lanes are
//! not using or else to raise the peak. A lane that is found with none to spare is passed over until it next
//! frees a block, so lanes that do nothing cost nothing.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Stats;
use crate::sync::atomic::Ordering::Relaxed;
use crate::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use crate::sync::{Mutex, rank};

/// One value for the requested bytes and one for the allocated bytes.
type Pair<T> = [T; 2];
const REQUESTED: usize = 0;
const ALLOCATED: usize = 1;

/// One lane's counts. Only the holder of the lane's lock counts, so none needs an atomic addition.
#[derive(Default)]
#[repr(align(128))]
struct Meter {
    live: Pair<AtomicU64>,
    /// One for each [`Extent`], written under the lock of that extent's counters.
    allowances: [Pair<AtomicU64>; 2],
    /// One for each [`Extent`]: whether the meter is among its [`Totals::lenders`].
    is_lender: [AtomicBool; 2],
    pending: AtomicU64,
    allocations: AtomicU64,
    frees: AtomicU64,
}

/// By address.
type Meters = BTreeMap<usize, Arc<Meter>>;

fn key(meter: &Arc<Meter>) -> usize {
    Arc::as_ptr(meter).addr()
}

#[inline]
fn add(counter: &AtomicU64, change: i64) -> u64 {
    let value = counter.load(Relaxed).wrapping_add_signed(change);
    counter.store(value, Relaxed);
    value
}

/// Which lanes a set of [`Counters`] covers. Every lane is in one set of each extent.
#[derive(Clone, Copy)]
pub(crate) enum Extent {
    Pool,
    Device,
}

/// The statistics of a set of lanes.
pub(crate) struct Counters {
    extent: Extent,
    totals: Mutex<rank::Counters, Totals>,
    /// How many threads are in [`Counters::raise`].
    raising: AtomicUsize,
}

/// ```text
/// peak = unassigned + the sum of the meters' allowances
/// ```
#[derive(Default)]
struct Totals {
    meters: Meters,
    /// The meters that may have allowance to spare.
    lenders: Meters,
    peak: Pair<u64>,
    unassigned: Pair<u64>,
    /// The counts that change only on slow paths, and the counts of lanes that have gone.
    rest: Stats,
}

impl Counters {
    pub(crate) fn new(extent: Extent) -> Arc<Self> {
        Arc::new(Self { extent, totals: Mutex::default(), raising: AtomicUsize::new(0) })
    }

    pub(crate) fn stats(&self) -> Stats {
        let totals = self.totals.lock();
        let mut stats = totals.rest;
        for meter in totals.meters.values() {
            stats.requested_bytes += meter.live[REQUESTED].load(Relaxed);
            stats.allocated_bytes += meter.live[ALLOCATED].load(Relaxed);
            stats.pending_bytes += meter.pending.load(Relaxed);
            stats.frees += meter.frees.load(Relaxed);
            stats.allocations += meter.allocations.load(Relaxed);
        }
        // One lane can take allowance from another in the instant that the other uses it.
        stats.peak_requested_bytes = totals.peak[REQUESTED].max(stats.requested_bytes);
        stats.peak_allocated_bytes = totals.peak[ALLOCATED].max(stats.allocated_bytes);
        stats.live_blocks = stats.allocations.saturating_sub(stats.frees);
        stats
    }

    pub(crate) fn reserved(&self) -> u64 {
        self.totals.lock().rest.reserved_bytes
    }

    pub(crate) fn reset_peaks(&self) {
        let totals = &mut *self.totals.lock();
        totals.peak = [0; 2];
        totals.unassigned = [0; 2];
        totals.rest.peak_reserved_bytes = totals.rest.reserved_bytes;
        for meter in totals.meters.values() {
            for (kind, allowance) in self.allowance(meter).iter().enumerate() {
                let live = meter.live[kind].load(Relaxed);
                allowance.store(live, Relaxed);
                totals.peak[kind] += live;
            }
        }
    }

    fn allowance<'a>(&self, meter: &'a Meter) -> &'a Pair<AtomicU64> {
        &meter.allowances[self.extent as usize]
    }

    /// Raises the allowances of `meter` to what it has live.
    fn raise(&self, meter: &Meter) {
        // Threads that took allowance from each other would come back here for ever. So when two meet,
        // the peak rises instead, until it has room for both.
        let is_alone = self.raising.fetch_add(1, Relaxed) == 0;
        let totals = &mut *self.totals.lock();
        let mut spent = Vec::new();
        for (kind, allowance) in self.allowance(meter).iter().enumerate() {
            let mut short = meter.live[kind].load(Relaxed).saturating_sub(allowance.load(Relaxed));
            add(allowance, short as i64);
            let unassigned = short.min(totals.unassigned[kind]);
            totals.unassigned[kind] -= unassigned;
            short -= unassigned;
            let mut others =
                totals.lenders.values().filter(|other| !std::ptr::eq(&***other, meter));
            while short > 0
                && is_alone
                && let Some(other) = others.next()
            {
                let unused = self.unused(other);
                let taken = short.min(unused[kind]);
                if taken > 0 {
                    add(&self.allowance(other)[kind], -(taken as i64));
                    short -= taken;
                } else if unused == [0; 2] {
                    spent.push(key(other));
                }
            }
            totals.peak[kind] += short;
            for other in spent.drain(..).filter_map(|key| totals.lenders.remove(&key)) {
                other.is_lender[self.extent as usize].store(false, Relaxed);
            }
        }
        self.raising.fetch_sub(1, Relaxed);
    }

    fn unused(&self, meter: &Meter) -> Pair<u64> {
        let allowance = self.allowance(meter);
        [REQUESTED, ALLOCATED].map(|kind| {
            allowance[kind].load(Relaxed).saturating_sub(meter.live[kind].load(Relaxed))
        })
    }

    #[cold]
    fn add_lender(&self, meter: &Arc<Meter>) {
        let mut totals = self.totals.lock();
        totals.lenders.insert(key(meter), meter.clone());
        meter.is_lender[self.extent as usize].store(true, Relaxed);
    }
}

/// A sum over some blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Tally {
    pub blocks: u64,
    pub requested: u64,
    pub len: u64,
}

/// One lane's part in the counters of its pool and of its device.
pub(crate) struct LaneCounters {
    meter: Arc<Meter>,
    /// Indexed by [`Extent`].
    shared: [Arc<Counters>; 2],
}

impl LaneCounters {
    pub(crate) fn open(pool: Arc<Counters>, device: Arc<Counters>) -> Self {
        let lane = Self { meter: Arc::default(), shared: [pool, device] };
        for counters in &lane.shared {
            counters.totals.lock().meters.insert(key(&lane.meter), lane.meter.clone());
        }
        lane
    }

    /// Counts a rare event, such as a capture, for both the pool and the device.
    pub(crate) fn update(&self, change: impl Fn(&mut Stats)) {
        for counters in &self.shared {
            change(&mut counters.totals.lock().rest);
        }
    }

    /// How many blocks the lane has allocated or restored.
    pub(crate) fn allocations(&self) -> u64 {
        self.meter.allocations.load(Relaxed)
    }

    /// The sum of the lane's live blocks.
    pub(crate) fn live(&self) -> Tally {
        Tally {
            blocks: self.allocations() - self.meter.frees.load(Relaxed),
            requested: self.meter.live[REQUESTED].load(Relaxed),
            len: self.meter.live[ALLOCATED].load(Relaxed),
        }
    }

    pub(crate) fn pending_bytes(&self) -> u64 {
        self.meter.pending.load(Relaxed)
    }

    #[inline]
    pub(super) fn allocated(&mut self, requested: u64, len: u64) {
        self.add_live(Tally { blocks: 1, requested, len });
    }

    #[inline]
    pub(super) fn freed(&mut self, requested: u64, len: u64) {
        self.remove_live(Tally { blocks: 1, requested, len });
    }

    /// Counts many blocks at once, as one step down and one step up.
    pub(super) fn exchanged(&mut self, freed: Tally, allocated: Tally) {
        self.remove_live(freed);
        self.add_live(allocated);
    }

    #[inline(always)]
    fn add_live(&mut self, tally: Tally) {
        let meter = &*self.meter;
        add(&meter.allocations, tally.blocks as i64);
        let requested = add(&meter.live[REQUESTED], tally.requested as i64);
        let allocated = add(&meter.live[ALLOCATED], tally.len as i64);
        for (extent, allowance) in meter.allowances.iter().enumerate() {
            if requested > allowance[REQUESTED].load(Relaxed)
                || allocated > allowance[ALLOCATED].load(Relaxed)
            {
                std::hint::cold_path();
                self.shared[extent].raise(meter);
            }
        }
    }

    #[inline(always)]
    fn remove_live(&mut self, tally: Tally) {
        add(&self.meter.frees, tally.blocks as i64);
        add(&self.meter.live[REQUESTED], -(tally.requested as i64));
        add(&self.meter.live[ALLOCATED], -(tally.len as i64));
        for (extent, is_lender) in self.meter.is_lender.iter().enumerate() {
            if !is_lender.load(Relaxed) {
                self.shared[extent].add_lender(&self.meter);
            }
        }
    }

    pub(super) fn add_pending(&mut self, change: i64) {
        add(&self.meter.pending, change);
    }

    pub(super) fn add_reserved(&self, change: i64) {
        self.update(|stats| {
            stats.reserved_bytes = stats.reserved_bytes.wrapping_add_signed(change);
            stats.peak_reserved_bytes = stats.peak_reserved_bytes.max(stats.reserved_bytes);
        });
    }

    pub(super) fn add_host_copy(&self, change: i64) {
        self.update(|stats| {
            stats.host_copy_bytes = stats.host_copy_bytes.wrapping_add_signed(change)
        });
    }

    pub(super) fn add_sleeping(&self, change: i64) {
        self.update(|stats| {
            stats.sleeping_bytes = stats.sleeping_bytes.wrapping_add_signed(change)
        });
    }
}

impl Drop for LaneCounters {
    fn drop(&mut self) {
        for counters in &self.shared {
            let totals = &mut *counters.totals.lock();
            totals.meters.remove(&key(&self.meter));
            totals.lenders.remove(&key(&self.meter));
            totals.rest.allocations += self.meter.allocations.load(Relaxed);
            totals.rest.frees += self.meter.frees.load(Relaxed);
            for (kind, allowance) in counters.allowance(&self.meter).iter().enumerate() {
                totals.unassigned[kind] += allowance.load(Relaxed);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_peak_of_lanes_that_take_turns_is_not_their_sum() {
        let device = Counters::new(Extent::Device);
        let open = || LaneCounters::open(Counters::new(Extent::Pool), device.clone());
        let [mut first, mut second] = [open(), open()];
        first.allocated(1000, 1024);
        first.freed(1000, 1024);
        second.allocated(500, 512);
        assert_eq!(device.stats().peak_allocated_bytes, 1024);

        first.allocated(1000, 1024);
        first.freed(1000, 1024);
        drop(first);
        let stats = device.stats();
        assert_eq!((stats.peak_requested_bytes, stats.peak_allocated_bytes), (1500, 1536));
        assert_eq!((stats.allocations, stats.frees, stats.live_blocks), (3, 2, 1));
    }
}
