//! Capturing a closure's work.

use std::fmt;

use super::{Claims, Graph, Outputs};
use crate::device::OwnCapture;
use crate::pool::{Kind, Recorder};
use crate::{CaptureMode, Pool, Result, Stream};

/// How to capture one graph.
#[derive(Clone, Debug)]
#[must_use]
pub struct CaptureOptions {
    name: Option<String>,
    pub(super) stacks: bool,
    /// `None` leaves it to whoever captures.
    pub(super) transient: Option<bool>,
    mode: CaptureMode,
}

impl Default for CaptureOptions {
    fn default() -> Self {
        Self { name: None, stacks: true, transient: None, mode: CaptureMode::default() }
    }
}

impl CaptureOptions {
    /// What reports call the graph; its number in the pool by default.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Whether each allocation takes a stack for leak reports; it does by default. That costs
    /// microseconds. Without stacks a report still gives each block's size and call site.
    pub fn stacks(self, stacks: bool) -> Self {
        Self { stacks, ..self }
    }

    /// Whether later captures may reuse the outputs' bytes. Except in a [`GraphSet`](crate::GraphSet),
    /// by default they may not, and the outputs are *held*. Using either kind after it has been overwritten is an error.
    ///
    /// Raw addresses, and the outputs of an attached capture, are always held.
    pub fn transient(self, transient: bool) -> Self {
        Self { transient: Some(transient), ..self }
    }

    /// The driver's capture mode; thread-local by default. An attached capture has its own already.
    pub fn mode(self, mode: CaptureMode) -> Self {
        Self { mode, ..self }
    }
}

/// A capture, or a warm-up, that is under way.
pub struct Capture {
    pub(super) recorder: Recorder,
    stream: Stream,
}

impl Capture {
    pub(super) fn open(
        pool: &Pool,
        stream: &Stream,
        kind: Kind,
        options: &CaptureOptions,
    ) -> Result<Self> {
        Ok(Self {
            recorder: Recorder::open(pool, stream, kind, options.name.as_deref())?,
            stream: stream.clone(),
        })
    }

    /// The stream that the capture began on.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// The pool that it goes into.
    pub fn pool(&self) -> &Pool {
        self.recorder.pool()
    }

    /// Whether the work runs for real, in [`Pool::warm_up`].
    pub fn is_warm_up(&self) -> bool {
        self.recorder.is_warm_up()
    }

    /// Accounts for blocks that are outputs of the graph but will not be returned, such as those
    /// stored in a model.
    pub fn claim(&self, outputs: &(impl Outputs + ?Sized)) {
        self.recorder.claim(&Claims::of(outputs));
    }

    /// Runs the leak check now, in constant time: every live block of the pool must be an output
    /// of an earlier graph, or have been claimed. A failure leaves the capture as it was.
    pub fn check(&self) -> Result<()> {
        self.recorder.check()
    }
}

impl Pool {
    /// Captures the work that `body` queues on `stream`, and on streams forked from it. None of that
    /// work runs until the graph is replayed.
    ///
    /// Whatever is allocated on those streams, by any thread, comes from this pool. What `body`
    /// returns are the graph's outputs, and any other block that it leaves live is an
    /// [`Error::Leak`](crate::Error::Leak). After an error or a panic, the stream and the pool are
    /// ready for another capture.
    ///
    /// ```
    /// # let alloc = graphpool::Allocator::for_device(0)?;
    /// # let stream = alloc.device().new_stream()?;
    /// let input = alloc.allocate(4, &stream)?;
    /// let (graph, output) = alloc.private_pool().capture(&stream, |_| {
    ///     let output = alloc.allocate(4, &stream)?;
    ///     output.copy_from(&stream, &input)?;
    ///     Ok(output)
    /// })?;
    ///
    /// input.write(&stream, &[7u32])?;
    /// graph.replay(&stream)?;
    /// assert_eq!(output.read::<u32>(&stream)?, [7]);
    /// # Ok::<(), graphpool::Error>(())
    /// ```
    pub fn capture<T: Outputs>(
        &self,
        stream: &Stream,
        body: impl FnOnce(&Capture) -> Result<T>,
    ) -> Result<(Graph, T)> {
        self.capture_with(stream, CaptureOptions::default(), body)
    }

    /// Like [`capture`](Self::capture), with options.
    pub fn capture_with<T: Outputs>(
        &self,
        stream: &Stream,
        options: CaptureOptions,
        body: impl FnOnce(&Capture) -> Result<T>,
    ) -> Result<(Graph, T)> {
        self.allocator().device().check_stream(stream)?;
        stream.check_capturable()?;
        // Each early return, and a panic, rolls back by dropping these two.
        let capture = Capture::open(self, stream, Kind::Own, &options)?;
        let driver = OwnCapture::begin(stream, options.mode)?;
        capture.recorder.route(stream, options.stacks)?;

        let outputs = body(&capture)?;

        stream.capture_id()?;
        let graph = driver.end()?;
        capture.claim(&outputs);
        capture.check()?;
        if graph.nodes() == 0 {
            tracing::warn!(
                graph = &**capture.recorder.name(),
                "the captured graph is empty: was its work sent to another stream?"
            );
        }
        Ok((Graph(capture.recorder.into_replayer(graph, options.transient == Some(true))), outputs))
    }

    /// Runs `body` for real, with what it allocates on `stream` taken from this pool.
    ///
    /// A framework has to run once before it can be captured. Doing that here needs no memory beyond
    /// what the pool's graphs already share. It is ordered like a replay, overwrites like one, and is
    /// checked for leaks like a capture.
    pub fn warm_up<T: Outputs>(
        &self,
        stream: &Stream,
        body: impl FnOnce(&Capture) -> Result<T>,
    ) -> Result<T> {
        self.warm_up_with(stream, CaptureOptions::default(), body)
    }

    /// Like [`warm_up`](Self::warm_up), with options.
    pub fn warm_up_with<T: Outputs>(
        &self,
        stream: &Stream,
        options: CaptureOptions,
        body: impl FnOnce(&Capture) -> Result<T>,
    ) -> Result<T> {
        self.allocator().device().check_stream(stream)?;
        stream.refuse_capture("warm up")?;
        let capture = Capture::open(self, stream, Kind::WarmUp, &options)?;
        capture.recorder.route(stream, options.stacks)?;
        let outputs = body(&capture)?;
        capture.claim(&outputs);
        capture.check()?;
        capture.recorder.finish_warm_up(options.transient == Some(true));
        Ok(outputs)
    }
}

impl fmt::Debug for Capture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Capture")
            .field("graph", self.recorder.name())
            .field("pool", self.pool())
            .finish()
    }
}
