//! Routing by a predicate, for a framework that opens a scope before its capture begins, or for real work.
//!
//! Such a framework reports neither its outputs nor its replays. So nothing is claimed, pinned or stamped, and
//! streams are kept apart instead, in [`territories`](super::territories).

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::block::{Request, Slot};
use super::lane::{Lane, LaneRef};
use super::records::{Lease, Record};
use super::routes::Target;
use super::territories::Territories;
use super::{Pool, reclaim};
use crate::device::{CaptureId, Patience};
use crate::{Checks, Error, Result, Stream};

/// How long the driver may take to let go of a graph that has been destroyed.
const LEASE_DELAY: Duration = Duration::from_millis(20);

/// Sends to a pool the allocations that a predicate accepts, until it is dropped. Any thread may drop it.
///
/// Use this where [`Pool::attach`] cannot be: it may open before a capture begins and end after it, and
/// it takes real work too. There is no audit, and the only leak check is [`Pool::check_live`].
///
/// The rules are PyTorch's. Bytes are reused only on the stream that first had them, so what is allocated on
/// one stream shares memory, in graphs or not. They stay mapped while the pool has a handle, and then until
/// the graphs that allocated them have gone.
///
/// ```
/// use graphpool::{Allocator, raw};
///
/// let alloc = Allocator::for_device(0)?;
/// let (stream, pool) = (alloc.device().new_stream()?, alloc.private_pool());
/// let this_thread = std::thread::current().id();
///
/// let scope = raw::Scope::open(&pool, move |_| std::thread::current().id() == this_thread)?;
/// let address = raw::allocate(&alloc, 4096, &stream)?;
/// drop(scope);
/// pool.check_live([address])?;
/// # raw::free(address)?;
/// # Ok::<(), graphpool::Error>(())
/// ```
#[must_use = "dropping this stops routing allocations to the pool"]
pub struct Scope {
    pool: Pool,
}

/// An open [`Scope`], as allocations see it.
pub(super) struct Filter {
    pub target: Target,
    accepts: Box<dyn Fn(&Stream) -> bool + Send + Sync>,
    /// The capture that was last given the lease.
    leased_to: Mutex<Option<CaptureId>>,
    lease: Arc<Lease>,
}

/// What a pool that takes scopes keeps between them.
pub(super) struct Scopes {
    /// The number of the one under way.
    pub open: Option<u64>,
    pub territories: Territories,
    /// That of the one record that they share, until the pool's handles have gone; and then, when that was.
    lease: Result<Arc<Lease>, Instant>,
}

impl Scope {
    /// Opens a scope. A pool has one at a time, and a pool that has had one takes no other kind of capture.
    ///
    /// `accepts` is called on the allocating thread with no lock held, and must not allocate. The newest
    /// scope that accepts a stream gets the block, unless the stream's capture has a pool of its own.
    pub fn open(
        pool: &Pool,
        accepts: impl Fn(&Stream) -> bool + Send + Sync + 'static,
    ) -> Result<Self> {
        // The last chance to fence a stream before a capture hides it.
        reclaim::finish_frees(pool.0.lane, Patience::Brief)?;
        let (core, mut lane) = (pool.allocator().core(), pool.lane());
        lane.refuse_recording()?;
        lane.refuse_asleep()?;
        let graphs = lane.graphs_mut();
        if graphs.is_unused() {
            let lease = Ok(Arc::new(graphs.lease().1));
            graphs.scopes = Some(Scopes { open: None, territories: Territories::default(), lease });
        }
        let graph = graphs.next_number();
        let Some(Scopes { open, lease: Ok(lease), .. }) = &mut graphs.scopes else {
            return Err(Error::MixedScopes { pool: pool.name().to_owned() });
        };
        *open = Some(graph);
        let lease = lease.clone();
        drop(lane);

        core.routes.open_filter(Filter {
            target: Target {
                core: core.id,
                lane: pool.0.lane,
                graph,
                stacks: true,
                checks: Checks::Off,
                rehearsal: false,
                filtered: true,
            },
            accepts: Box::new(accepts),
            leased_to: Mutex::default(),
            lease,
        });
        Ok(Self { pool: pool.clone() })
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        let filter = self.pool.allocator().core().routes.close_filter(self.pool.0.lane);
        let mut lane = self.pool.lane();
        if let Some(scopes) = &mut lane.graphs_mut().scopes {
            scopes.open = None;
            scopes.territories.take_parked().into_iter().for_each(|slot| lane.vacate(slot));
        }
        // The predicate's destructor is the user's code.
        drop(lane);
        drop(filter);
    }
}

impl Filter {
    /// Whether it takes an allocation on `stream`, which is in `capture`. If so, that graph keeps the pool's memory.
    pub(super) fn admits(&self, stream: &Stream, capture: Option<CaptureId>) -> Result<bool> {
        if !(self.accepts)(stream) {
            return Ok(false);
        }
        let mut leased_to = self.leased_to.lock();
        if capture.is_some() && capture != *leased_to {
            stream.retain_in_capture(Box::new(self.lease.clone()))?;
            *leased_to = capture;
            self.target
                .lane
                .lock()
                .inspect(|lane| lane.account.update(|stats| stats.captures += 1));
        }
        Ok(true)
    }
}

impl Lane {
    /// Present in a private pool that has had a scope.
    pub(super) fn scopes(&self) -> Option<&Scopes> {
        self.graphs.as_ref()?.scopes.as_ref()
    }

    /// Makes a block for scope number `scope`.
    pub(super) fn take_in_scope(
        &mut self,
        request: Request,
        stream: &Stream,
        scope: u64,
    ) -> Result<Option<Slot>> {
        let scopes = self.graphs.as_mut().and_then(|graphs| graphs.scopes.as_mut());
        let scopes =
            scopes.filter(|scopes| scopes.open == Some(scope)).ok_or(Error::NotCapturing)?;
        let slot = scopes.territories.allocate(&mut self.arenas, request, stream.key());
        Ok(slot.inspect(|&slot| {
            let address = self.commit(slot, request);
            self.graphs_mut().index.iter_mut().for_each(|index| _ = index.insert(address, slot));
        }))
    }

    /// As the pool's last handle goes, leaves what its scopes have used to their graphs.
    pub(super) fn close_scopes(&mut self) {
        let Some(scopes) = &mut self.graphs_mut().scopes else { return };
        let footprint = std::mem::take(&mut scopes.territories).footprint();
        if let Ok(lease) = std::mem::replace(&mut scopes.lease, Err(Instant::now())) {
            let graph = lease.graph;
            self.file_record(
                graph,
                Record { graph, footprint, name: "scopes".into(), ..Record::default() },
            );
        }
    }
}

/// If the pool has only just been closed, gives the driver a moment to end its graphs' leases. A framework
/// destroys its graphs and trims in one breath.
pub(super) fn wait_for_leases(lane: LaneRef) {
    let is_due = |lane: &Lane| {
        lane.scopes().is_some_and(|scopes| {
            scopes.lease.as_ref().is_err_and(|closed| closed.elapsed() < LEASE_DELAY)
        }) && lane.graphs.as_ref().is_some_and(|graphs| graphs.surviving().next().is_some())
    };
    while lane.lock().is_some_and(|lane| is_due(&lane)) {
        std::thread::sleep(LEASE_DELAY / 100);
    }
}

impl fmt::Debug for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Scope").field(&self.pool).finish()
    }
}
