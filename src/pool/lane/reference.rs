//! Referring to lanes and blocks, and locking them.

use std::hash::{Hash, Hasher};
use std::ops::{Deref, DerefMut};

use super::{Lane, PoolParts};
use crate::pool::memory::Slot;
use crate::pool::private::{PinnedBlock, PrivatePool};
use crate::sync::atomic::{AtomicU64, Ordering};
use crate::sync::{BiasedGuard, BiasedMutex, Mutex, rank};

/// Where a lane lives. A shell is never deallocated, only reused, so that a handle can point at one
/// with no reference count: counting would add half again to the cost of an allocation.
#[repr(align(128))]
struct Shell(BiasedMutex<rank::Lane, Option<Lane>>);

static VACANT_SHELLS: Mutex<rank::Leaf, Vec<&'static Shell>> = Mutex::new(Vec::new());

/// Names one lane, even after it has gone.
#[derive(Clone, Copy)]
pub(crate) struct LaneRef {
    shell: &'static Shell,
    number: u64,
}

pub(crate) type LaneGuard = BiasedGuard<'static, rank::Lane, Lane>;

/// Names a block for as long as it has an owner or a pin.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct BlockRef {
    pub lane: LaneRef,
    pub slot: Slot,
}

/// A new block and its address.
pub(crate) type Taken = (BlockRef, u64);

/// A locked lane that is known to be a private pool's.
pub(crate) struct PoolLane(LaneGuard);

impl LaneRef {
    /// Puts the lane that `make` returns into a vacant shell.
    pub(super) fn fill_shell(make: impl FnOnce(Self) -> Lane) -> Self {
        static NEXT_NUMBER: AtomicU64 = AtomicU64::new(1);
        let vacant = VACANT_SHELLS.lock().pop();
        let shell = vacant.unwrap_or_else(|| Box::leak(Box::new(Shell(BiasedMutex::new(None)))));
        let this = Self { shell, number: NEXT_NUMBER.fetch_add(1, Ordering::Relaxed) };
        let lane = make(this);
        *shell.0.lock() = Some(lane);
        this
    }

    /// Drops the lane if `is_over`, and says whether it did.
    pub(super) fn empty_shell_if(self, is_over: impl FnOnce(&mut Lane) -> bool) -> bool {
        let lane = self.shell.0.lock().take_if(|lane| lane.this == self && is_over(lane));
        if lane.is_some() {
            VACANT_SHELLS.lock().push(self.shell);
        }
        lane.is_some()
    }

    /// Unique in the process, and not 0.
    pub(crate) fn number(self) -> u64 {
        self.number
    }

    /// Locks the lane, unless it has gone. A lane stays while it has a block or a pool handle.
    #[inline(always)]
    pub(crate) fn lock(self) -> Option<LaneGuard> {
        self.shell
            .0
            .lock_unless_forked()?
            .narrow(|lane| lane.as_mut().filter(|lane| lane.this == self))
    }

    /// Like [`lock`](Self::lock), unless the lane is the default pool's.
    #[inline]
    pub(crate) fn lock_pool(self) -> Option<PoolLane> {
        self.lock().filter(|lane| lane.is_private()).map(PoolLane)
    }
}

impl PartialEq for LaneRef {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.number == other.number
    }
}

impl Eq for LaneRef {}

impl Hash for LaneRef {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.number.hash(state);
    }
}

impl From<BlockRef> for PinnedBlock {
    fn from(block: BlockRef) -> Self {
        Self { lane: block.lane.number, slot: block.slot }
    }
}

const KEEPS_ITS_ROLE: &str = "a lane's role never changes";

impl PoolLane {
    /// Stands in for a private pool's lane in a forked child, which cannot lock the real one.
    pub(super) fn stand_in(lane: Lane) -> Option<Self> {
        BiasedMutex::stand_in(Some(lane)).narrow(Option::as_mut).map(Self)
    }

    #[inline]
    pub(crate) fn pool(&self) -> &PrivatePool {
        self.0.private().expect(KEEPS_ITS_ROLE)
    }

    #[inline]
    pub(crate) fn pool_mut(&mut self) -> &mut PrivatePool {
        self.parts().pool
    }

    #[inline]
    pub(crate) fn parts(&mut self) -> PoolParts<'_> {
        self.0.as_pool().expect(KEEPS_ITS_ROLE)
    }

    pub(crate) fn into_guard(self) -> LaneGuard {
        self.0
    }
}

impl Deref for PoolLane {
    type Target = Lane;

    #[inline]
    fn deref(&self) -> &Lane {
        &self.0
    }
}

impl DerefMut for PoolLane {
    #[inline]
    fn deref_mut(&mut self) -> &mut Lane {
        &mut self.0
    }
}
