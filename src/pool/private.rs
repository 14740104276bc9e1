//! Private pools.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::lane::{Lane, LaneGuard, LaneRef};
use super::ledger::{Ledger, Scope};
use super::records::Graphs;
use super::{Allocator, Backing, Stats};
use crate::Result;
use crate::device::Fence;

/// Memory that only the graphs captured into it can use. Clones are the same pool.
///
/// Graphs in one pool share their scratch memory, so the pool is about as large as the largest of
/// them, and they replay one at a time. It lives while a handle, a graph or a block needs it; its
/// memory then goes back at the next [`Allocator::trim`], or unless it is in segments, as soon as another pool has to grow.
#[derive(Clone)]
pub struct Pool(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub allocator: Allocator,
    pub lane: LaneRef,
    pub name: Arc<str>,
    ledger: Arc<Ledger>,
    /// Locked throughout a replay, which makes their order total. It holds the end of the last one,
    /// if that was on a per-thread stream, which other threads cannot always wait for.
    pub order: Mutex<Option<Fence>>,
}

/// How to build a [`Pool`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct PoolOptions {
    name: Option<String>,
    backing: Option<Backing>,
    id: Option<(u64, u64)>,
}

impl PoolOptions {
    /// What reports call the pool; a number by default.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Where its memory comes from; the allocator's choice by default.
    pub fn backing(self, backing: Backing) -> Self {
        Self { backing: Some(backing), ..self }
    }

    /// Its [id in snapshots](crate::snapshot::PoolInfo::id), for a framework that numbers its own pools. Pools
    /// with one id show as one, and `(0, 0)` is ignored. The default has two equal numbers, as PyTorch's never do.
    pub fn id(self, id: (u64, u64)) -> Self {
        Self { id: Some(id).filter(|&id| id != (0, 0)), ..self }
    }
}

impl Allocator {
    /// A new private pool. It takes no device memory until a capture allocates from it.
    pub fn private_pool(&self) -> Pool {
        self.private_pool_with(PoolOptions::default())
    }

    /// Like [`private_pool`](Self::private_pool), with options.
    pub fn private_pool_with(&self, options: PoolOptions) -> Pool {
        static NUMBER: AtomicU64 = AtomicU64::new(1);
        let number = || format!("#{}", NUMBER.fetch_add(1, Ordering::Relaxed));
        let name: Arc<str> = options.name.unwrap_or_else(number).into();
        let (core, ledger) = (self.core(), Ledger::new(Scope::Pool));
        let backing = options.backing.unwrap_or(core.backing());
        let set_up = |lane: &mut Lane| lane.graphs.insert(Box::new(Graphs::new())).id = options.id;
        let lane = Lane::open(core, name.clone(), backing, ledger.clone(), set_up);
        core.add_lane(lane);
        Pool(Arc::new(Shared {
            allocator: self.clone(),
            lane,
            name,
            ledger,
            order: Mutex::default(),
        }))
    }
}

impl Pool {
    /// What reports call this pool.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The allocator that the pool belongs to.
    pub fn allocator(&self) -> &Allocator {
        &self.0.allocator
    }

    /// The statistics of this pool alone, in constant time.
    pub fn stats(&self) -> Stats {
        self.0.ledger.stats()
    }

    /// Lowers the peaks in [`stats`](Self::stats) to the current values.
    pub fn reset_peaks(&self) {
        self.0.ledger.reset_peaks();
    }

    #[inline]
    pub(super) fn lane(&self) -> LaneGuard {
        self.0.lane.lock().expect("a pool's lane stays open while it has a handle")
    }

    /// Like [`Allocator::trim`], for this pool alone.
    pub fn trim(&self) -> Result<u64> {
        self.allocator().device().sweep();
        Ok(self.allocator().core().trim_pool(self.0.lane)?)
    }

    pub(crate) fn graph_bytes(&self) -> u64 {
        self.lane().graph_bytes()
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if let Some(mut lane) = self.lane.lock() {
            lane.graphs_mut().closed = true;
        }
        if self.lane.close_if(Lane::is_finished) {
            self.allocator.core().forget_lane(self.lane);
        }
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pool").field(&self.name()).finish()
    }
}
