//! What all the lanes of one allocator share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use ahash::AHashMap;
use parking_lot::{Mutex, RwLock};

use super::arena::Backing;
use super::checks::{Checks, Level};
use super::guards::Guards;
use super::lane::{Lane, LaneRef};
use super::ledger::{Ledger, Scope};
use super::observers::Observers;
use super::routes::Routes;
use crate::device::{Device, Stream, StreamKey};
use crate::history::History;

/// Every lane holds its core, so a core outlives the allocator's handles while it has memory.
pub(super) struct Core {
    /// Unique in the process.
    pub id: u64,
    pub device: Device,
    pub routes: Arc<Routes>,
    pub checks: Level,
    pub guards: Guards,
    pub ledger: Arc<Ledger>,
    pub default_ledger: Arc<Ledger>,
    /// `u64::MAX` for none.
    pub limit: AtomicU64,
    pub history: Arc<History>,
    pub observers: Observers,
    /// Held to grow or shrink any lane, to open or close one of the default pool, to change what the
    /// history does, and to take a snapshot.
    pub slow: Mutex<()>,
    /// Held throughout a sleep or a wake, and before any other lock.
    pub napping: Mutex<()>,
    /// The default pool is asleep, and so is any lane that it gains.
    pub asleep: AtomicBool,
    /// Some block has been discarded at some time.
    pub discards: AtomicBool,
    /// See [`raw::expect_unrecorded_uses`](super::raw::expect_unrecorded_uses).
    pub expects_unrecorded_uses: AtomicBool,
    backing: Backing,
    lanes: RwLock<Lanes>,
}

#[derive(Default)]
struct Lanes {
    /// Oldest first.
    all: Vec<LaneRef>,
    /// The default pool's, by home stream.
    default: AHashMap<Option<StreamKey>, LaneRef>,
}

impl Core {
    pub(super) fn new(device: &Device, backing: Backing, checks: Checks) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let core = Arc::new(Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            device: device.clone(),
            routes: Routes::of(device),
            checks: Level::new(checks),
            guards: Guards::default(),
            ledger: Ledger::new(Scope::Device),
            default_ledger: Ledger::new(Scope::Pool),
            limit: AtomicU64::new(u64::MAX),
            history: Arc::default(),
            observers: Observers::default(),
            slow: Mutex::default(),
            napping: Mutex::default(),
            asleep: AtomicBool::new(false),
            discards: AtomicBool::new(false),
            expects_unrecorded_uses: AtomicBool::new(false),
            backing,
            lanes: RwLock::default(),
        });
        core.routes.add_core(&core);
        core
    }

    pub(super) fn backing(&self) -> Backing {
        self.backing
    }

    pub(super) fn limit(&self) -> Option<u64> {
        Some(self.limit.load(Ordering::Relaxed)).filter(|&limit| limit != u64::MAX)
    }

    /// The most that can be reserved.
    pub(super) fn ceiling(&self) -> u64 {
        self.limit().unwrap_or(u64::MAX).min(self.device.capacity())
    }

    pub(super) fn has_room_for(&self, bytes: u64) -> bool {
        self.ledger.reserved() + bytes <= self.ceiling()
    }

    pub(super) fn lanes(&self) -> Vec<LaneRef> {
        self.lanes.read().all.clone()
    }

    pub(super) fn lane_count(&self) -> usize {
        self.lanes.read().all.len()
    }

    pub(super) fn default_lane(&self, home: Option<&Stream>) -> Option<LaneRef> {
        self.lanes.read().default.get(&home.map(Stream::key)).copied()
    }

    /// Needs `slow`.
    pub(super) fn open_default_lane(self: &Arc<Self>, home: Option<&Stream>) -> LaneRef {
        self.default_lane(home).unwrap_or_else(|| {
            let set_up = |lane: &mut Lane| lane.home = home.map(Stream::bind);
            let lane = Lane::open(
                self,
                "default".into(),
                self.backing,
                self.default_ledger.clone(),
                set_up,
            );
            self.add_lane(lane);
            self.lanes.write().default.insert(home.map(Stream::key), lane);
            lane
        })
    }

    pub(super) fn add_lane(&self, lane: LaneRef) {
        self.lanes.write().all.push(lane);
        lane.follow_history();
    }

    pub(super) fn forget_lane(&self, lane: LaneRef) {
        let mut lanes = self.lanes.write();
        lanes.all.retain(|&other| other != lane);
        lanes.default.retain(|_, &mut other| other != lane);
    }
}
