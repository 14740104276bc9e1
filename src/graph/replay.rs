//! A captured graph.

use std::fmt;

use crate::pool::{Constant, Copies, Finished, Replayer};
use crate::report::{Audit, Pinned, Upload, Use};
use crate::{Buffer, Pool, Result, Stream};

/// A CUDA graph, and its hold on the memory that it uses. It keeps none of its outputs alive.
///
/// It can be dropped at any time, even with replays in flight. Its outputs stay readable.
pub struct Graph {
    replayer: Replayer,
    audit: Audit,
    constants: Vec<Constant>,
    strays: Option<u64>,
    driver_bytes: Option<u64>,
    pool: Pool,
}

impl Graph {
    pub(super) fn new(
        pool: &Pool,
        replayer: Replayer,
        Finished { audit, constants, strays, .. }: Finished,
        driver_bytes: Option<u64>,
    ) -> Self {
        Self { replayer, audit, constants, strays, driver_bytes, pool: pool.clone() }
    }

    pub(super) fn into_replayer(self) -> Replayer {
        self.replayer
    }

    /// Queues one run of the graph on `stream`, which need not be the one it was captured on.
    ///
    /// The run waits for the pool's previous one, and for the streams that have used the pool's outputs
    /// since. It writes this graph's outputs, and any other output that it overwrites becomes an error
    /// to use. If the graph itself reads a block that is unwritten, overwritten or discarded, nothing runs.
    pub fn replay(&self, stream: &Stream) -> Result<()> {
        self.replayer.replay(stream, &Copies::default(), |_, _| ())
    }

    /// Makes a replay an [`Error::InputDropped`](crate::Error::InputDropped) once one of the graph's inputs has
    /// lost its last owner. Its pin would keep it readable, but an owner that has replaced it expects the new one
    /// to be read.
    ///
    /// The inputs are those of its [`pins`](Self::pins) that have an owner now, and that `is_input` accepts. That
    /// is given the graph's first use of each, if the audit has found one. A later call replaces the choice.
    pub fn watch_inputs(&mut self, is_input: impl FnMut(Option<&Use>) -> bool) {
        self.replayer.watch_inputs(is_input);
    }

    /// What was found in the graph's nodes when its capture ended.
    pub fn audit(&self) -> &Audit {
        &self.audit
    }

    /// The outside blocks that the graph keeps, largest first.
    pub fn pins(&self) -> Vec<Pinned> {
        self.replayer.pins()
    }

    /// Whether the block of `buffer` is among the graph's [`pins`](Self::pins).
    pub fn is_pinning(&self, buffer: &Buffer) -> bool {
        self.replayer.is_pinning(buffer)
    }

    /// The host data that was uploaded during the capture, in order. Each replay writes the same values.
    pub fn uploads(&self) -> Vec<Upload> {
        self.constants.iter().map(Constant::describe).collect()
    }

    /// For a [planned](Pool::capture_planned) graph, how many blocks did not go where the plan had them, or
    /// were not made. Unless that is 0, the pool may be larger than it need be.
    pub fn strays(&self) -> Option<u64> {
        self.strays
    }

    /// For a planned graph, how far the driver's free memory fell as it was instantiated. The driver takes
    /// memory in lumps, and other work moves its count too, so this means most when summed over many graphs.
    pub fn driver_bytes(&self) -> Option<u64> {
        self.driver_bytes
    }

    /// What reports call this graph.
    pub fn name(&self) -> &str {
        self.replayer.name()
    }

    /// The pool that it was captured into.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph").field("name", &self.name()).field("pool", self.pool()).finish()
    }
}
