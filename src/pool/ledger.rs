//! Statistics, kept so that streams do not write to a shared counter.
//!
//! Each lane counts for itself, and a reader adds up the lanes. A peak is not a sum, so it is shared
//! out as *allowances*: while every lane is within its own, the total is within the peak. Only a lane
//! that exceeds its allowance visits the [`Ledger`], to take what others are not using or else to
//! raise the peak.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use parking_lot::Mutex;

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
    /// The highest `requested_bytes`. Exact unless threads have allocated at the same instant; then
    /// it may miss one block, or rise as far as the sum of each stream's own peak.
    pub peak_requested_bytes: u64,
    /// The highest `allocated_bytes`, on the same terms.
    pub peak_allocated_bytes: u64,
    /// The highest `reserved_bytes`.
    pub peak_reserved_bytes: u64,
    /// How many blocks are live.
    pub live_blocks: u64,
    /// How many blocks have been allocated or restored. A request for zero bytes takes none.
    pub allocations: u64,
    /// How many blocks have lost their last owner, or become transient.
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
    /// How many snapshots the leak check has taken: one for each mismatch.
    pub snapshots: u64,
    /// How many times [`Pool::check_live`](crate::Pool::check_live) has run.
    pub live_checks: u64,
    /// How many checkpoints of the [address layer](crate::raw::Checkpoint) have been taken.
    pub raw_checkpoints: u64,
    /// How many times one of those has been restored.
    pub raw_restores: u64,
}

/// A value for the requested bytes, and one for the allocated bytes.
type Pair<T> = [T; 2];

/// One lane's counters. Only the holder of the lane's lock counts, so none needs an atomic addition.
#[derive(Default)]
#[repr(align(128))]
struct Meter {
    live: Pair<AtomicU64>,
    /// One for each [`Scope`], written under that ledger's lock.
    allowances: [Pair<AtomicU64>; 2],
    pending: AtomicU64,
    allocations: AtomicU64,
    frees: AtomicU64,
}

#[inline]
fn add(counter: &AtomicU64, change: i64) -> u64 {
    let value = counter.load(Relaxed).wrapping_add_signed(change);
    counter.store(value, Relaxed);
    value
}

/// What a ledger covers. Every lane is in one ledger of each scope.
#[derive(Clone, Copy)]
pub(super) enum Scope {
    Pool,
    Device,
}

/// The statistics of a set of lanes.
pub(super) struct Ledger {
    scope: Scope,
    book: Mutex<Book>,
    /// How many threads are in [`Ledger::raise`].
    raising: AtomicUsize,
}

/// ```text
/// peak = unassigned + the sum of the meters' allowances
/// ```
#[derive(Default)]
struct Book {
    meters: Vec<Arc<Meter>>,
    peak: Pair<u64>,
    unassigned: Pair<u64>,
    /// What changes only on slow paths, and the counts of lanes that have gone.
    rest: Stats,
}

impl Ledger {
    pub(super) fn new(scope: Scope) -> Arc<Self> {
        Arc::new(Self { scope, book: Mutex::default(), raising: AtomicUsize::new(0) })
    }

    pub(super) fn stats(&self) -> Stats {
        let book = self.book.lock();
        let mut stats = book.rest;
        [stats.peak_requested_bytes, stats.peak_allocated_bytes] = book.peak;
        for meter in &book.meters {
            stats.requested_bytes += meter.live[0].load(Relaxed);
            stats.allocated_bytes += meter.live[1].load(Relaxed);
            stats.pending_bytes += meter.pending.load(Relaxed);
            stats.frees += meter.frees.load(Relaxed);
            stats.allocations += meter.allocations.load(Relaxed);
        }
        // A lane can be robbed of allowance in the instant that it uses it.
        stats.peak_requested_bytes = stats.peak_requested_bytes.max(stats.requested_bytes);
        stats.peak_allocated_bytes = stats.peak_allocated_bytes.max(stats.allocated_bytes);
        stats.live_blocks = stats.allocations.saturating_sub(stats.frees);
        stats
    }

    pub(super) fn reserved(&self) -> u64 {
        self.book.lock().rest.reserved_bytes
    }

    pub(super) fn reset_peaks(&self) {
        let book = &mut *self.book.lock();
        (book.peak, book.unassigned) = ([0; 2], [0; 2]);
        book.rest.peak_reserved_bytes = book.rest.reserved_bytes;
        for meter in &book.meters {
            for (kind, allowance) in self.allowance(meter).iter().enumerate() {
                let live = meter.live[kind].load(Relaxed);
                allowance.store(live, Relaxed);
                book.peak[kind] += live;
            }
        }
    }

    fn allowance<'a>(&self, meter: &'a Meter) -> &'a Pair<AtomicU64> {
        &meter.allowances[self.scope as usize]
    }

    /// Raises `meter`'s allowances to what it has live.
    fn raise(&self, meter: &Meter) {
        // Threads that took allowance from each other would be back here for ever. When two meet,
        // the peak gives way instead, until it has room for both.
        let alone = self.raising.fetch_add(1, Relaxed) == 0;
        let book = &mut *self.book.lock();
        for (kind, allowance) in self.allowance(meter).iter().enumerate() {
            let mut short = meter.live[kind].load(Relaxed).saturating_sub(allowance.load(Relaxed));
            add(allowance, short as i64);
            let unassigned = short.min(book.unassigned[kind]);
            book.unassigned[kind] -= unassigned;
            short -= unassigned;
            let mut others = book.meters.iter().filter(|_| alone);
            while short > 0
                && let Some(other) = others.next()
            {
                let theirs = &self.allowance(other)[kind];
                let spare =
                    short.min(theirs.load(Relaxed).saturating_sub(other.live[kind].load(Relaxed)));
                if spare > 0 {
                    add(theirs, -(spare as i64));
                    short -= spare;
                }
            }
            book.peak[kind] += short;
        }
        self.raising.fetch_sub(1, Relaxed);
    }
}

/// A sum over some blocks.
#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    pub blocks: u64,
    pub requested: u64,
    pub len: u64,
}

/// A lane's place in its pool's ledger and its device's.
pub(super) struct Account {
    meter: Arc<Meter>,
    ledgers: [Arc<Ledger>; 2],
}

impl Account {
    pub(super) fn open(pool: Arc<Ledger>, device: Arc<Ledger>) -> Self {
        let account = Self { meter: Arc::default(), ledgers: [pool, device] };
        for ledger in &account.ledgers {
            ledger.book.lock().meters.push(account.meter.clone());
        }
        account
    }

    #[inline]
    pub(super) fn allocated(&mut self, requested: u64, len: u64) {
        self.add_live(Tally { blocks: 1, requested, len });
    }

    #[inline(always)]
    fn add_live(&mut self, Tally { blocks, requested, len }: Tally) {
        let meter = &*self.meter;
        add(&meter.allocations, blocks as i64);
        let live = [add(&meter.live[0], requested as i64), add(&meter.live[1], len as i64)];
        for (scope, allowance) in meter.allowances.iter().enumerate() {
            if live[0] > allowance[0].load(Relaxed) || live[1] > allowance[1].load(Relaxed) {
                std::hint::cold_path();
                self.ledgers[scope].raise(meter);
            }
        }
    }

    #[inline]
    pub(super) fn freed(&mut self, requested: u64, len: u64) {
        add(&self.meter.frees, 1);
        add(&self.meter.live[0], -(requested as i64));
        add(&self.meter.live[1], -(len as i64));
    }

    /// Counts many blocks at once, as one step down and one step up.
    pub(super) fn exchanged(&mut self, freed: Tally, allocated: Tally) {
        add(&self.meter.frees, freed.blocks as i64);
        add(&self.meter.live[0], -(freed.requested as i64));
        add(&self.meter.live[1], -(freed.len as i64));
        self.add_live(allocated);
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

    /// Counts a rare event in both ledgers.
    pub(super) fn update(&self, change: impl Fn(&mut Stats)) {
        self.ledgers.iter().for_each(|ledger| change(&mut ledger.book.lock().rest));
    }

    /// How many blocks the lane has allocated or restored.
    pub(super) fn allocations(&self) -> u64 {
        self.meter.allocations.load(Relaxed)
    }

    /// The sizes of the lane's live blocks.
    pub(super) fn allocated_bytes(&self) -> u64 {
        self.meter.live[1].load(Relaxed)
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        for ledger in &self.ledgers {
            let book = &mut *ledger.book.lock();
            book.meters.retain(|meter| !Arc::ptr_eq(meter, &self.meter));
            book.rest.allocations += self.meter.allocations.load(Relaxed);
            book.rest.frees += self.meter.frees.load(Relaxed);
            for (unassigned, allowance) in
                book.unassigned.iter_mut().zip(ledger.allowance(&self.meter))
            {
                *unassigned += allowance.load(Relaxed);
            }
        }
    }
}
