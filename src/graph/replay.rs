//! A captured graph.

use std::fmt;
use std::sync::Arc;

use crate::pool::{Lease, Recorder};
use crate::{Pool, RawGraph, Result, Stream};

/// A CUDA graph, and its hold on the memory that it uses.
///
/// It can be dropped at any time, even with replays in flight. Its outputs stay readable.
pub struct Graph {
    raw: RawGraph,
    name: Arc<str>,
    /// Dropped before the pool, which may be the last thing to hold the allocator.
    _lease: Arc<Lease>,
    pool: Pool,
}

impl Graph {
    pub(super) fn new(raw: RawGraph, recorder: &Recorder) -> Self {
        Self {
            raw,
            name: recorder.name().clone(),
            _lease: recorder.lease(),
            pool: recorder.pool().clone(),
        }
    }

    /// Queues one run of the graph on `stream`, which need not be the one it was captured on.
    ///
    /// The run waits for the pool's previous replay, and for the streams that have used the pool's
    /// outputs since. It overwrites this graph's outputs, and may overwrite those of graphs that were
    /// captured into the pool later, so read each graph's outputs before replaying another.
    pub fn replay(&self, stream: &Stream) -> Result<()> {
        self.pool.launch_in_order(&self.raw, stream)
    }

    /// What reports call this graph.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The pool that it was captured into.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph").field("name", &self.name).field("pool", &self.pool).finish()
    }
}
