//! Capturing candle code into a private pool.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use candle_core::{Device, Result};
use graphpool::{Buffer, CaptureOptions, Pool, Stream};

use crate::bridge::{Bridge, explained, theirs};
use crate::{Output, Tensors};

/// A private pool for the graphs of one device. They share its memory, and replay one at a time.
pub struct Graphs {
    pool: Pool,
    options: CaptureOptions,
    /// For cuBLAS, in all of the pool's graphs.
    workspace: Buffer,
    bridge: Arc<Bridge>,
}

/// A captured closure. It keeps the tensors that it reads, and its device's kernels.
///
/// Through `Deref` it has its audit, its pins and its uploads.
#[derive(Debug)]
pub struct Graph {
    graph: graphpool::Graph,
    stream: Stream,
}

impl Graphs {
    /// Fails unless the tensors of `device` come from graphpool.
    pub fn new(device: &Device) -> Result<Self> {
        Self::with_options(device, CaptureOptions::default())
    }

    /// Like [`new`](Self::new), with `options` for every capture. Graphs that are alternatives, such as one
    /// for each batch size, should be [`transient`](CaptureOptions::transient).
    pub fn with_options(device: &Device, options: CaptureOptions) -> Result<Self> {
        let bridge = Bridge::new(device)?;
        Ok(Self {
            pool: bridge.allocator.private_pool(),
            options,
            workspace: bridge.new_workspace()?,
            bridge,
        })
    }

    /// Runs `body` once for real, so that candle loads its kernels and grows its caches, and then captures it.
    ///
    /// Each replay does just what `body` did then: on the same tensors, with the same host values. A tensor
    /// that `body` makes, and neither returns nor drops, fails the capture.
    pub fn capture<T: Tensors>(
        &self,
        name: impl Into<String>,
        mut body: impl FnMut() -> Result<T>,
    ) -> Result<(Graph, T::Checked)> {
        // Not with our workspace, which a replay on another thread may be using.
        explained(&mut body).map_err(theirs)?;
        self.capture_warm(name, body)
    }

    /// Like [`capture`](Self::capture) with no first run, for code that has run with these shapes before.
    pub fn capture_warm<T: Tensors>(
        &self,
        name: impl Into<String>,
        body: impl FnOnce() -> Result<T>,
    ) -> Result<(Graph, T::Checked)> {
        let (Self { pool, bridge, .. }, mut checked) = (self, None);
        let captured =
            pool.capture_with(&bridge.stream, self.options.clone().name(name), |capture| {
                capture.keep(bridge.device.clone());
                let mut check = |tensor| {
                    let output = Output::of(&tensor, bridge)?;
                    // A result may also be a tensor from outside, which is not for the pool to account for.
                    capture.claim(&Some(&output).filter(|output| pool.contains(&output.buffer)));
                    Ok(output)
                };
                checked = Some(bridge.with_workspace(&self.workspace, || body()?.map(&mut check))?);
                Ok(())
            });
        let graph = Graph { graph: captured.map_err(theirs)?.0, stream: bridge.stream.clone() };
        Ok((graph, checked.expect("the closure has run")))
    }

    /// The pool, for its statistics.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }
}

impl fmt::Debug for Graphs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Graphs").field(&self.pool).finish()
    }
}

impl Graph {
    /// Queues one run on its device's stream.
    pub fn replay(&self) -> Result<()> {
        self.graph.replay(&self.stream).map_err(theirs)
    }
}

impl Deref for Graph {
    type Target = graphpool::Graph;

    fn deref(&self) -> &Self::Target {
        &self.graph
    }
}
