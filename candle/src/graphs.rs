//! Capturing candle code into a private pool.

use std::fmt;
use std::ops::Deref;
use std::panic::Location;
use std::sync::Arc;

use candle_core::{Device, Result, bail};
use graphpool::report::Use;
use graphpool::{Capture, CaptureOptions, Claims, Outputs, Pool, Rehearsal, Stream};

use crate::bridge::Bridge;
use crate::closure::{Rules, Writes};
use crate::cuda::Blas;
use crate::error::theirs_at;
use crate::journal::Journal;
use crate::output::OnGpu;
use crate::{Output, Tensors, loans};

/// A private pool for the graphs of one GPU. They share its memory, and replay one at a time.
pub struct Graphs {
    pool: Pool,
    options: CaptureOptions,
    blas: Arc<Blas>,
    bridge: Arc<Bridge>,
}

/// A captured closure. It keeps its device's kernels, and the bytes of the tensors that it uses.
///
/// Through `Deref` it has its audit, its pins and its uploads.
#[derive(Debug)]
pub struct Graph {
    graph: graphpool::Graph,
    stream: Stream,
    /// The call that was given its closure.
    call: &'static Location<'static>,
}

/// Outputs that have been accounted for already.
struct Claimed<T>(T);

impl<T> Outputs for Claimed<T> {
    fn claim(&self, _: &mut Claims) {}
}

/// Parts of the names of the kernels that are the first to use a workspace of candle's quantized products, each
/// with its parameter for that. candle replaces those as they grow, and no value passes from call to call in one.
const WORKSPACES: [(&str, usize); 3] =
    [("mmvq_gguf_quantize_q8_1", 1), ("quantize_mmq_q8_1", 2), ("mul_mat_q", 5)];

fn is_workspace(first_use: &Use) -> bool {
    WORKSPACES.iter().any(|&(kernel, parameter)| {
        first_use.operation.contains(kernel) && first_use.parameter == Some(parameter)
    })
}

impl Graphs {
    /// Fails unless `device` is a GPU whose tensors come from graphpool.
    pub fn new(device: &Device) -> Result<Self> {
        Self::with_options(device, CaptureOptions::default())
    }

    /// Like [`new`](Self::new), with `options` for every capture. Graphs that are alternatives, such as one
    /// for each batch size, should be [`transient`](CaptureOptions::transient).
    pub fn with_options(device: &Device, options: CaptureOptions) -> Result<Self> {
        let Some(bridge) = Bridge::new(device)? else {
            bail!(
                "`Graphs` needs a CUDA device and `GRAPHPOOL_HOOK` on, since a replay has no closure to run instead\nhelp: `Tree` and `Buckets` work without either"
            );
        };
        let blas = Arc::new(Blas::new(&bridge)?);
        Ok(Self { pool: bridge.allocator().private_pool(), options, blas, bridge })
    }

    /// [Rehearses](Self::rehearse) `body`, and then captures it twice with a plan. If the two captures differ,
    /// some host value changes from call to call, and that is an error.
    ///
    /// Each replay does just what `body` did then: on the same tensors, with the same host values. The capture
    /// fails if `body` keeps a tensor that it has made, reads one back to the host, or sets a `Var`.
    #[track_caller]
    pub fn capture<T: Tensors>(
        &self,
        name: impl Into<String>,
        mut body: impl FnMut() -> Result<T>,
    ) -> Result<(Graph, T::Checked)> {
        let rehearsal =
            self.rehearse_with(name.into(), Writes::JournalledButNoVariables, &mut body)?;
        let call = Location::caller();
        let run = move |capture: &Capture| self.run(capture, Writes::Ignored, call, &mut body).0;
        self.finish(call, self.pool.capture_verified(self.bridge.stream(), &rehearsal, run))
    }

    /// Runs `body` outside the pool, so that candle loads its kernels and grows its caches there. Then runs it
    /// as [`Pool::rehearse`] does, for a capture or an [estimate](Pool::estimate).
    ///
    /// What each run has written with `slice_set`, `scatter_set`, `Var::set` and their like is put back as it
    /// was. A write that only the first has made is taken to fill a cache, and stays.
    #[track_caller]
    pub fn rehearse<T: Tensors>(
        &self,
        name: impl Into<String>,
        body: impl FnMut() -> Result<T>,
    ) -> Result<Rehearsal> {
        self.rehearse_with(name.into(), Writes::Journalled, body)
    }

    #[track_caller]
    fn rehearse_with<T: Tensors>(
        &self,
        name: String,
        writes: Writes,
        mut body: impl FnMut() -> Result<T>,
    ) -> Result<Rehearsal> {
        let (call, stream) = (Location::caller(), self.bridge.stream());
        // Not with our cuBLAS workspace, which a replay on another thread may be using.
        let (outside, seen) =
            Rules { writes, ..Rules::new(&self.bridge, None) }.run(|| body().map(drop));
        outside.map_err(|error| theirs_at(error, call))?;

        let (mut first, mut later) = (seen.journal, Vec::new());
        let rehearsal = self.pool.rehearse(stream, self.options.clone().name(name), |capture| {
            let (outputs, journal) = self.run(capture, writes, call, &mut body);
            first.keep_repeated_in(&journal);
            later.push(journal);
            outputs
        });
        let undone =
            later.into_iter().rev().chain([first]).try_for_each(|journal| journal.undo(stream));
        rehearsal
            .and_then(|rehearsal| undone.map(|()| rehearsal))
            .map_err(|error| theirs_at(error, call))
    }

    /// Captures `body` as [`Pool::capture_rehearsed`] does. That freezes whatever host values it uses.
    #[track_caller]
    pub fn capture_rehearsed<T: Tensors>(
        &self,
        rehearsal: &Rehearsal,
        body: impl FnOnce() -> Result<T>,
    ) -> Result<(Graph, T::Checked)> {
        let call = Location::caller();
        let run = |capture: &Capture| self.run(capture, Writes::Ignored, call, body).0;
        self.finish(call, self.pool.capture_rehearsed(self.bridge.stream(), rehearsal, run))
    }

    /// Captures `body` with no plan, and so without running it. It should have run with these shapes before.
    /// This too freezes whatever host values it uses.
    #[track_caller]
    pub fn capture_warm<T: Tensors>(
        &self,
        name: impl Into<String>,
        body: impl FnOnce() -> Result<T>,
    ) -> Result<(Graph, T::Checked)> {
        let call = Location::caller();
        let run = |capture: &Capture| self.run(capture, Writes::Ignored, call, body).0;
        self.finish(
            call,
            self.pool.capture_with(self.bridge.stream(), self.options.clone().name(name), run),
        )
    }

    fn run<T: Tensors>(
        &self,
        capture: &Capture,
        writes: Writes,
        call: &'static Location<'static>,
        body: impl FnOnce() -> Result<T>,
    ) -> (graphpool::Result<Claimed<T::Checked>>, Journal) {
        let mut check = |tensor| {
            let output = OnGpu::of(&tensor, &self.bridge)?;
            // A result may also be a tensor from outside, which is not for the pool to account for.
            capture.claim(&Some(&output.buffer).filter(|buffer| self.pool.contains(buffer)));
            Ok(Output::from_gpu(output, call))
        };
        let rules = Rules { writes, ..Rules::new(&self.bridge, Some(&self.blas)) };
        let (outputs, seen) = rules.run(|| body()?.map(&mut check));
        capture.keep((self.bridge.device().clone(), self.blas.clone(), seen.generators));
        (outputs.map(Claimed), seen.journal)
    }

    /// The closure must have been dropped by now. The tensors that it alone has owned are then constants.
    fn finish<T>(
        &self,
        call: &'static Location<'static>,
        captured: graphpool::Result<(graphpool::Graph, Claimed<T>)>,
    ) -> Result<(Graph, T)> {
        let (mut graph, Claimed(outputs)) = captured.map_err(|error| theirs_at(error, call))?;
        if loans::is_any_used_by(&graph) {
            bail!(
                "the closure given at {call} uses a tensor from `Output::lend`, which no replay changes\nhelp: use `live_view` to follow the other graph's replays, or `copy` for a constant"
            );
        }
        graph.watch_inputs(|first_use| !first_use.is_some_and(is_workspace));
        Ok((Graph { graph, stream: self.bridge.stream().clone(), call }, outputs))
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
    ///
    /// It fails, and runs nothing, once a tensor that the closure used has been dropped. Its owner may have put
    /// another in its place, which the graph would not see. So it does after `set_seed`, if it draws random numbers.
    pub fn replay(&self) -> Result<()> {
        self.graph.replay(&self.stream).map_err(|error| theirs_at(error, self.call))
    }

    /// Lets the graph go on using the tensors and the seed of its capture, whoever drops or replaces them.
    pub fn allow_dropped_tensors(&mut self) {
        self.graph.watch_inputs(|_| false);
    }
}

impl Deref for Graph {
    type Target = graphpool::Graph;

    fn deref(&self) -> &Self::Target {
        &self.graph
    }
}
