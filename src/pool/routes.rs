//! Which pool each capture on a device goes into, and which outside blocks its graph has pinned.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use ahash::AHashSet;
use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use super::lane::{BlockRef, LaneRef};
use crate::device::{CaptureId, Device, StreamKey};

/// The open captures of one device, whichever allocators they belong to.
pub(super) struct Routes {
    device: Device,
    /// The length of `open`, so that with no capture the fast path need not ask the driver.
    count: AtomicUsize,
    open: RwLock<Vec<Route>>,
}

pub(super) struct Route {
    pub capture: CaptureId,
    pub target: Target,
    pub origin: StreamKey,
    pub pins: Mutex<AHashSet<BlockRef>>,
}

/// Where a capture's allocations go.
#[derive(Clone, Copy)]
pub(super) struct Target {
    pub core: u64,
    pub lane: LaneRef,
    pub graph: u64,
    pub stacks: bool,
}

impl Routes {
    pub(super) fn of(device: &Device) -> Arc<Self> {
        static ALL: Mutex<Vec<Weak<Routes>>> = Mutex::new(Vec::new());
        let mut all = ALL.lock();
        all.retain(|routes| routes.strong_count() > 0);
        let known = all.iter().filter_map(Weak::upgrade).find(|routes| routes.device == *device);
        known.unwrap_or_else(|| {
            let (count, open) = Default::default();
            let routes = Arc::new(Self { device: device.clone(), count, open });
            all.push(Arc::downgrade(&routes));
            routes
        })
    }

    #[inline]
    pub(super) fn any(&self) -> bool {
        self.count.load(Ordering::Acquire) > 0
    }

    pub(super) fn all(&self) -> RwLockReadGuard<'_, Vec<Route>> {
        self.open.read()
    }

    pub(super) fn target(&self, capture: CaptureId) -> Option<Target> {
        self.all().iter().find(|route| route.capture == capture).map(|route| route.target)
    }

    /// Adds `route`, or says where its capture goes already.
    pub(super) fn open(&self, route: Route) -> Result<(), Target> {
        let mut open = self.open.write();
        if let Some(other) = open.iter().find(|other| other.capture == route.capture) {
            return Err(other.target);
        }
        open.push(route);
        self.count.store(open.len(), Ordering::Release);
        Ok(())
    }

    /// Removes the route into `lane`, and hands over its pins.
    pub(super) fn close(&self, lane: LaneRef) -> Vec<BlockRef> {
        let mut open = self.open.write();
        let closed = open.extract_if(.., |route| route.target.lane == lane);
        let pins = closed.flat_map(|route| route.pins.into_inner()).collect();
        self.count.store(open.len(), Ordering::Release);
        pins
    }
}

thread_local! {
    static PERSISTENT: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread's allocations keep out of private pools.
pub(super) fn is_persistent() -> bool {
    PERSISTENT.get()
}

pub(super) fn with_persistent<T>(body: impl FnOnce() -> T) -> T {
    struct Restore(bool);

    impl Drop for Restore {
        fn drop(&mut self) {
            PERSISTENT.set(self.0);
        }
    }

    let _restore = Restore(PERSISTENT.replace(true));
    body()
}
