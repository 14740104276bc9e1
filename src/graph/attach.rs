//! Putting a pool behind a capture that the caller begins and ends.

use std::fmt;
use std::ops::Deref;

use super::{Capture, CaptureOptions, Outputs};
use crate::device::{CaptureId, CaptureStatus, Watch};
use crate::pool::Kind;
use crate::report::Audit;
use crate::{Error, Pool, Result, Stream};

/// A pool's hold on the caller's own capture. Dropping it skips the audit and leaves the leak check to
/// the pool's next capture, but the graph's memory is kept all the same.
#[must_use = "dropping this stops routing allocations to the pool"]
pub struct Attachment {
    capture: Capture,
    /// Unless checks are off: the driver's capture, and where its contents will be if we end it.
    audited: Option<(CaptureId, Option<Watch>)>,
}

impl Pool {
    /// Routes the allocations of the capture that began on `stream` to this pool, from now until
    /// [`Attachment::finish`].
    ///
    /// The CUDA graph itself keeps its memory alive, until it, its executables and their launches
    /// have all gone. The caller launches it, and so must keep graphs that share a pool from running
    /// at the same time.
    ///
    /// ```
    /// # use graphpool::CaptureMode;
    /// # let alloc = graphpool::Allocator::for_device(0)?;
    /// # let (stream, pool) = (alloc.device().new_stream()?, alloc.private_pool());
    /// stream.begin_capture(CaptureMode::ThreadLocal)?; // or through cudarc, or the driver
    /// let attachment = pool.attach(&stream)?;
    /// let output = alloc.allocate(1024, &stream)?;
    /// output.fill(&stream, 1)?;
    /// attachment.finish(&output)?;
    /// let graph = stream.end_capture()?;
    /// # Ok::<(), graphpool::Error>(())
    /// ```
    pub fn attach(&self, stream: &Stream) -> Result<Attachment> {
        self.attach_with(stream, CaptureOptions::default())
    }

    /// Like [`attach`](Self::attach), with options.
    pub fn attach_with(&self, stream: &Stream, options: CaptureOptions) -> Result<Attachment> {
        self.allocator().device().check_stream(stream)?;
        stream.capture_id()?.ok_or(Error::NotCapturing)?;
        let capture = Capture::open(self, stream, Kind::Attached, &options)?;
        let audited = capture.route()?;
        capture.recorder.lease_to_capture(stream)?;
        Ok(Attachment { capture, audited })
    }
}

impl Attachment {
    /// Stops routing, audits the graph, and checks that `outputs` are all that the capture has left live.
    ///
    /// Call this on the capturing thread, after the capture's last work and just before its end. Once
    /// cudarc or the driver has ended the capture, its graph is out of reach, and there is no audit.
    pub fn finish(self, outputs: &(impl Outputs + ?Sized)) -> Result<Audit> {
        let stream = self.stream();
        self.refuse_event_tracking()?;
        let Some((capture, watch)) = &self.audited else { return self.conclude(None, outputs) };
        if stream.status()? != CaptureStatus::Active(*capture) {
            return self.conclude(watch.as_ref().and_then(|watch| watch.get()), outputs);
        }
        self.recorder.seal()?;
        self.conclude(Some(&stream.contents()?), outputs)
    }
}

impl fmt::Debug for Attachment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Attachment").field(&self.capture).finish()
    }
}

impl Deref for Attachment {
    type Target = Capture;

    fn deref(&self) -> &Capture {
        &self.capture
    }
}
