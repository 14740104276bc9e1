//! Capturing a closure's work.

use std::fmt;

use bytemuck::Pod;

use super::{CaptureOptions, Claims, Graph, Outputs};
use crate::device::{CaptureId, CaptureStatus, Contents, OwnCapture, Watch};
use crate::pool::{Kind, Recorder, Script};
use crate::report::{Audit, Coverage, Severity};
use crate::{Buffer, Checks, Error, Pool, Result, Stream};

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
        let mut recorder =
            Recorder::open(pool, stream, kind, options.name.as_deref(), options.stacks)?;
        recorder.lenient = options.lenient;
        Ok(Self { recorder, stream: stream.clone() })
    }

    /// Routes real work on `stream` to `pool`, until [`finish_warm_up`](Self::finish_warm_up) or a drop.
    pub(crate) fn begin_warm_up(
        pool: &Pool,
        stream: &Stream,
        options: &CaptureOptions,
        logged: bool,
    ) -> Result<Self> {
        pool.allocator().device().check_stream(stream)?;
        stream.refuse_capture("warm up")?;
        let capture = Self::open(pool, stream, Kind::WarmUp, options)?;
        if logged {
            capture.recorder.begin_log();
        }
        capture.route()?;
        Ok(capture)
    }

    /// Checks for leaks, and returns the script if there is one.
    pub(crate) fn finish_warm_up(
        self,
        outputs: &impl Outputs,
        transient: bool,
    ) -> Result<Option<Script>> {
        self.recorder.seal()?;
        self.claim(outputs);
        self.recorder.excuse_forks();
        self.check()?;
        let script = self.recorder.end_log();
        self.recorder.finish_warm_up(transient);
        Ok(script)
    }

    /// Starts routing. For a capture that is to be audited, returns where its contents will be.
    pub(super) fn route(&self) -> Result<Option<(CaptureId, Option<Watch>)>> {
        let capture =
            self.recorder.route(&self.stream)?.filter(|_| self.recorder.checks() > Checks::Off);
        Ok(capture.map(|capture| (capture, self.stream.watch(capture))))
    }

    /// Fails if the capture has been invalidated, and cudarc's event tracking is the likely cause.
    pub(super) fn refuse_event_tracking(&self) -> Result<()> {
        let is_broken = self.stream.is_event_tracked()
            && self.stream.status() == Ok(CaptureStatus::Invalidated);
        if is_broken { Err(Error::EventTracking) } else { Ok(()) }
    }

    /// Audits the graph's `contents`, and checks for leaks.
    pub(super) fn conclude(
        &self,
        contents: Option<&Contents>,
        outputs: &(impl Outputs + ?Sized),
    ) -> Result<Audit> {
        let audit = self.recorder.audit(contents);
        self.claim(outputs);
        self.check()?;
        if audit.severity() == Some(Severity::Error) && !self.recorder.lenient {
            return Err(Error::Audit(Box::new(audit)));
        }
        let is_expected =
            audit.coverage == Coverage::Complete || self.recorder.checks() == Checks::Off;
        if !audit.is_clean() || !is_expected {
            tracing::warn!("{audit}");
        }
        Ok(audit)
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

    /// Whether this run is only to learn from, in [`Pool::rehearse`] or a tree's warm-up.
    pub fn is_rehearsal(&self) -> bool {
        self.recorder.is_rehearsal()
    }

    /// Drops an earlier output of the pool, so that this graph can reuse its bytes. A rehearsal leaves it there
    /// for the next run, and plans as if it had gone.
    pub fn release(&self, output: &mut Option<Buffer>) {
        match output {
            Some(output) if self.is_rehearsal() => self.recorder.log_as_freed(output),
            _ => *output = None,
        }
    }

    /// Accounts for blocks that are outputs of the graph but will not be returned, such as those
    /// stored in a model.
    pub fn claim(&self, outputs: &(impl Outputs + ?Sized)) {
        self.recorder.claim(&Claims::of(outputs));
    }

    /// Has the graph own `owner`, for what the audit cannot see, such as a kernel's module or a communicator.
    /// For a buffer that is reached through a pointer in device memory, [`Buffer::address_on`] is better: that
    /// pins it, which a sleep knows about.
    ///
    /// Once the graph has gone and its last replay has finished, the next [`trim`](crate::Allocator::trim) of
    /// any allocator on the device drops it, if nothing has before.
    pub fn keep(&self, owner: impl Send + 'static) {
        self.recorder.keep(Box::new(owner), 0..0);
    }

    /// Like [`keep`](Self::keep), for host memory that the graph copies from or to, such as an
    /// `Arc<[f32]>`. The audit then has no finding for those copies.
    pub fn keep_host<T>(&self, owner: impl AsRef<[T]> + Send + 'static) {
        let owner = Box::new(owner);
        let memory = (*owner).as_ref().as_ptr_range();
        self.recorder.keep(owner, memory.start as u64..memory.end as u64);
    }

    /// Captures a write of `values` to `buffer`, which must be as long. The graph has its own copy of them,
    /// so they are a constant. In a warm-up this is [`Buffer::write`].
    pub fn upload<T: Pod>(&self, buffer: &Buffer, values: &[T]) -> Result<()> {
        buffer.check_len(size_of_val(values))?;
        let (address, bytes) = (buffer.address_on(&self.stream)?, bytemuck::cast_slice(values));
        match self.pool().allocator().capture_upload(&self.stream, address, bytes)? {
            true => Ok(()),
            false => buffer.write(&self.stream, values),
        }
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
    /// [`Error::Leak`]. The graph keeps the outside blocks that it uses, and a use of freed memory is an
    /// [`Error::Audit`]. After an error or a panic, the stream and the pool are ready for another capture.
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
        let watch = capture.route()?.and_then(|(_, watch)| watch);

        let outputs = body(&capture);

        capture.refuse_event_tracking()?;
        let outputs = outputs?;
        stream.capture_id()?;
        capture.recorder.seal()?;
        let strays = capture.recorder.strays();
        let free_bytes = || strays.and_then(|_| stream.device().free_bytes().ok());
        let (before, graph) = (free_bytes(), driver.end()?);
        let driver_bytes =
            before.zip(free_bytes()).map(|(before, after)| before.saturating_sub(after));
        let contents = watch.as_ref().and_then(|watch| watch.get());
        let audit = capture.conclude(contents, &outputs)?;
        if contents.map_or(graph.nodes(), |contents| contents.nodes.len()) == 0 {
            tracing::warn!(
                graph = &**capture.recorder.name(),
                "the captured graph is empty: was its work sent to another stream?"
            );
        }
        let constants = capture.recorder.take_constants();
        let replayer = capture.recorder.into_replayer(graph, options.transient == Some(true));
        Ok((Graph { replayer, audit, constants, strays, driver_bytes }, outputs))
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
        self.run_warm_up(stream, &options, false, body).map(|(outputs, _)| outputs)
    }

    /// If it is to be `logged` and keeps to one stream, this also returns its script.
    pub(super) fn run_warm_up<T: Outputs>(
        &self,
        stream: &Stream,
        options: &CaptureOptions,
        logged: bool,
        body: impl FnOnce(&Capture) -> Result<T>,
    ) -> Result<(T, Option<Script>)> {
        let capture = Capture::begin_warm_up(self, stream, options, logged)?;
        let outputs = body(&capture)?;
        let script = capture.finish_warm_up(&outputs, options.transient == Some(true))?;
        Ok((outputs, script))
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
