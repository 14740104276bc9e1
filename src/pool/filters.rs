//! Routing by a predicate, for a framework that opens a scope before its capture begins, or for real work.
//!
//! Such a framework reports neither its outputs nor its replays. So nothing is claimed, pinned or stamped, and
//! the pool relies on the rule of the default pool instead: a block is used on its own stream, or on one that was recorded.

use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

use super::branches::Branches;
use super::overwrites::Writer;
use super::recording::Recording;
use super::records::Lease;
use super::routes::Target;
use super::{Kind, Pool, reclaim};
use crate::device::{CaptureId, Fence, Patience, StreamKey};
use crate::history::Stack;
use crate::{Checks, Error, Result, Stream};

/// Sends to a pool the allocations that a predicate accepts, until it is dropped. Any thread may drop it.
///
/// Use this where [`Pool::attach`] cannot be: it may open before a capture begins and end after it, and
/// it takes real work too. There is no audit, and the only leak check is [`Pool::check_live`].
///
/// All that a pool has handed out in this way stays mapped while the pool has a handle, and then until the
/// graphs that allocated it have gone. Those graphs must not run at the same time as each other, or as
/// real work in the pool.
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
    /// The end of the real work that may have touched the pool's free bytes before it opened, unless a
    /// capture hid that.
    earlier: Vec<(StreamKey, Option<Arc<Fence>>)>,
    /// The streams that have been ordered after `earlier`, each with the capture that it was in.
    admitted: Mutex<Vec<(StreamKey, Option<CaptureId>)>>,
    lease: Arc<Lease>,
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
        let core = pool.allocator().core();
        reclaim::finish_frees(pool.0.lane, Patience::Brief)?;

        let mut lane = pool.lane();
        lane.refuse_recording()?;
        lane.refuse_asleep()?;
        let mixed = || Error::MixedScopes { pool: pool.name().to_owned() };
        let lease = lane.standing_lease().ok_or_else(mixed)?;
        let graphs = lane.graphs_mut();
        graphs.forget_finished_readers();
        let (graph, readers) = (graphs.next_number(), graphs.readers.clone());
        let writer = Writer::new(format!("#{graph}").into());
        graphs.recording =
            Some(Recording::new(graph, Kind::Filtered, writer, Branches::new(), Stack::default()));
        drop(lane);

        let scope = Self { pool: pool.clone() };
        let earlier = readers.iter().map(|reader| Ok((reader.key(), reader.fence()?)));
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
            earlier: earlier.collect::<Result<_>>()?,
            admitted: Mutex::default(),
            lease,
        });
        Ok(scope)
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        let filter = self.pool.allocator().core().routes.close_filter(self.pool.0.lane);
        let mut lane = self.pool.lane();
        if let Some(Recording { branches, footprint, .. }) = lane.graphs_mut().recording.take() {
            branches.streams().iter().for_each(|stream| lane.graphs_mut().add_reader(stream));
            branches.into_parked().for_each(|slot| lane.vacate(slot));
            lane.extend_standing_record(footprint);
        }
        // The predicate's destructor is the user's code.
        drop(lane);
        drop(filter);
    }
}

impl Filter {
    /// Whether it takes an allocation on `stream`, which is in `capture`. If so, the stream may then have
    /// any bytes that were free when it opened.
    pub(super) fn admits(&self, stream: &Stream, capture: Option<CaptureId>) -> Result<bool> {
        if !(self.accepts)(stream) {
            return Ok(false);
        }
        let (key, mut admitted) = (stream.key(), self.admitted.lock());
        if admitted.contains(&(key, capture)) {
            return Ok(true);
        }
        for (_, fence) in self.earlier.iter().filter(|&&(other, _)| other != key) {
            match (fence, capture) {
                (Some(fence), None) => stream.wait(fence)?,
                // A capture cannot wait for outside work, so this thread does.
                (Some(fence), Some(_)) => _ = fence.passed(Patience::Endless)?,
                (None, None) => return Err(Error::UserCapturing),
                (None, Some(_)) => {}
            }
        }
        if capture.is_some() && admitted.iter().all(|&(_, known)| known != capture) {
            stream.retain_in_capture(Box::new(self.lease.clone()))?;
            self.target
                .lane
                .lock()
                .inspect(|lane| lane.account.update(|stats| stats.captures += 1));
        }
        admitted.push((key, capture));
        Ok(true)
    }
}

impl fmt::Debug for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Scope").field(&self.pool).finish()
    }
}
