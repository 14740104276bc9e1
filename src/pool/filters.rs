//! Routing by a predicate, for a framework that opens a scope before its capture begins, or for real work.
//!
//! Such a framework reports neither its outputs nor its replays. So nothing is claimed, pinned or stamped, and
//! streams are kept apart instead, in [`territories`](super::territories).

use std::fmt;

use parking_lot::Mutex;

use super::block::{Request, Slot};
use super::lane::Lane;
use super::routes::Target;
use super::territories::Territories;
use super::{Pool, reclaim};
use crate::device::{CaptureId, Patience};
use crate::{Checks, Error, Result, Stream};

/// Sends to a pool the allocations that a predicate accepts, until it is dropped. Any thread may drop it.
///
/// Use this where [`Pool::attach`] cannot be: it may open before a capture begins and end after it, and
/// it takes real work too. There is no audit, and the only leak check is [`Pool::check_live`].
///
/// The rules are PyTorch's. Bytes are reused only on the stream that first had them, so what is allocated on
/// one stream shares memory, in graphs or not. They stay mapped while the pool has a handle, so keep one
/// while its graphs can run. Then they go at a trim, which waits for every stream that has allocated.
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
    /// The capture that was last counted.
    counted: Mutex<Option<CaptureId>>,
}

/// What a pool that takes scopes keeps between them.
///
/// Its graphs are given no lease: the driver charges each launch of a graph that owns a user object.
#[derive(Default)]
pub(super) struct Scopes {
    /// The number of the one under way.
    pub open: Option<u64>,
    pub territories: Territories,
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
        if graphs.scopes.is_none() && !graphs.is_unused() {
            return Err(Error::MixedScopes { pool: pool.name().to_owned() });
        }
        let graph = graphs.next_number();
        graphs.scopes.get_or_insert_default().open = Some(graph);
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
            counted: Mutex::default(),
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
    /// Whether it takes an allocation on `stream`, which is in `capture`.
    pub(super) fn takes(&self, stream: &Stream, capture: Option<CaptureId>) -> bool {
        let accepted = (self.accepts)(stream);
        if accepted
            && capture.is_some()
            && std::mem::replace(&mut *self.counted.lock(), capture) != capture
        {
            self.target
                .lane
                .lock()
                .inspect(|lane| lane.account.update(|stats| stats.captures += 1));
        }
        accepted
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
}

impl fmt::Debug for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Scope").field(&self.pool).finish()
    }
}
