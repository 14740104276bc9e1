//! Capturing candle code into a private pool.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use candle_core::{Device, Result};
use graphpool::{Buffer, Capture, CaptureOptions, Claims, Outputs, Pool, Rehearsal, Stream};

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

/// Outputs that have been accounted for already.
struct Claimed<T>(T);

impl<T> Outputs for Claimed<T> {
    fn claim(&self, _: &mut Claims) {}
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

    /// [Rehearses](Self::rehearse) `body`, which runs it twice for real, and then captures it twice with a plan.
    /// If the two captures differ, some host value changes from call to call, and that is an error.
    ///
    /// Each replay does just what `body` did then: on the same tensors, with the same host values. A tensor
    /// that `body` makes, and neither returns nor drops, fails the capture.
    #[track_caller]
    pub fn capture<T: Tensors>(
        &self,
        name: impl Into<String>,
        mut body: impl FnMut() -> Result<T>,
    ) -> Result<(Graph, T::Checked)> {
        let rehearsal = self.rehearse(name, &mut body)?;
        let run = |capture: &Capture| self.run(capture, &mut body);
        self.finish(self.pool.capture_verified(&self.bridge.stream, &rehearsal, run))
    }

    /// Runs `body` outside the pool, so that candle loads its kernels and grows its caches there. Then runs it
    /// as [`Pool::rehearse`] does, for a capture or an [estimate](Pool::estimate).
    pub fn rehearse<T: Tensors>(
        &self,
        name: impl Into<String>,
        mut body: impl FnMut() -> Result<T>,
    ) -> Result<Rehearsal> {
        // Not with our workspace, which a replay on another thread may be using.
        explained(&mut body).map_err(theirs)?;
        let options = self.options.clone().name(name);
        self.pool
            .rehearse(&self.bridge.stream, options, |capture| self.run(capture, &mut body))
            .map_err(theirs)
    }

    /// Captures `body` as [`Pool::capture_rehearsed`] does.
    pub fn capture_rehearsed<T: Tensors>(
        &self,
        rehearsal: &Rehearsal,
        body: impl FnOnce() -> Result<T>,
    ) -> Result<(Graph, T::Checked)> {
        self.finish(
            self.pool.capture_rehearsed(&self.bridge.stream, rehearsal, |capture| {
                self.run(capture, body)
            }),
        )
    }

    /// Captures `body` with no plan, and so without running it. It should have run with these shapes before.
    pub fn capture_warm<T: Tensors>(
        &self,
        name: impl Into<String>,
        body: impl FnOnce() -> Result<T>,
    ) -> Result<(Graph, T::Checked)> {
        let options = self.options.clone().name(name);
        self.finish(
            self.pool.capture_with(&self.bridge.stream, options, |capture| self.run(capture, body)),
        )
    }

    fn run<T: Tensors>(
        &self,
        capture: &Capture,
        body: impl FnOnce() -> Result<T>,
    ) -> graphpool::Result<Claimed<T::Checked>> {
        capture.keep(self.bridge.device.clone());
        let mut check = |tensor| {
            let output = Output::of(&tensor, &self.bridge)?;
            // A result may also be a tensor from outside, which is not for the pool to account for.
            capture.claim(&Some(&output).filter(|output| self.pool.contains(&output.buffer)));
            Ok(output)
        };
        self.bridge.with_workspace(&self.workspace, || body()?.map(&mut check)).map(Claimed)
    }

    fn finish<T>(
        &self,
        captured: graphpool::Result<(graphpool::Graph, Claimed<T>)>,
    ) -> Result<(Graph, T)> {
        let (graph, Claimed(outputs)) = captured.map_err(theirs)?;
        Ok((Graph { graph, stream: self.bridge.stream.clone() }, outputs))
    }

    /// The pool, for its statistics, estimates and sleep.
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
