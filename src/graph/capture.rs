//! Capturing a closure's work.

use std::fmt;

use super::{Claims, Graph, Outputs};
use crate::device::OwnCapture;
use crate::pool::Recorder;
use crate::{CaptureMode, Pool, Result, Stream};

/// How to capture one graph.
#[derive(Clone, Debug)]
#[must_use]
pub struct CaptureOptions {
    pub(super) name: Option<String>,
    pub(super) stacks: bool,
    mode: CaptureMode,
}

impl Default for CaptureOptions {
    fn default() -> Self {
        Self { name: None, stacks: true, mode: CaptureMode::default() }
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

    /// The driver's capture mode; thread-local by default. An attached capture has its own already.
    pub fn mode(self, mode: CaptureMode) -> Self {
        Self { mode, ..self }
    }
}

/// A capture that is under way.
pub struct Capture {
    pub(super) recorder: Recorder,
    pub(super) stream: Stream,
}

impl Capture {
    /// The stream that the capture began on.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// The pool that it goes into.
    pub fn pool(&self) -> &Pool {
        self.recorder.pool()
    }

    /// Accounts for blocks that are outputs of the graph but will not be returned, such as those
    /// stored in a model.
    pub fn claim(&self, outputs: &(impl Outputs + ?Sized)) {
        self.recorder.claim(&Claims::of(outputs));
    }

    /// Runs the leak check now, in constant time: every block that the capture has allocated so far
    /// must have been dropped or claimed. A failure leaves the capture as it was.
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
        let capture = Capture {
            recorder: Recorder::open(self, stream, options.name.as_deref())?,
            stream: stream.clone(),
        };
        let driver = OwnCapture::begin(stream, options.mode)?;
        capture.recorder.route(stream, options.stacks)?;

        let outputs = body(&capture)?;

        stream.capture_id()?;
        let graph = driver.end()?;
        capture.claim(&outputs);
        capture.check()?;
        Ok((Graph::new(graph, &capture.recorder), outputs))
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
