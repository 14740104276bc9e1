//! Putting a pool behind a capture that the caller begins and ends.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use super::capture::Audited;
use super::{Capture, CaptureOptions, Claims, Outputs};
use crate::device::{CaptureStatus, Watch};
use crate::pool::Kind;
use crate::report::Audit;
use crate::{Error, Pool, Result, Stream};

/// A pool's hold on the caller's own capture. Dropping it skips the audit and leaves the leak check to
/// the pool's next capture, but the graph's memory is kept all the same.
#[must_use = "dropping this stops routing allocations to the pool"]
pub struct Attachment {
    capture: Capture,
    /// `None` if checks are off.
    audited: Option<Audited>,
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
        let capture = Capture::open(self, stream, &options, options.for_recorder(Kind::Attached))?;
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
        self.refuse_event_tracking()?;
        let read = || Ok(((), self.contents()?));
        let ((), finished) = self.recorder.finish(&Claims::of(outputs), read)?;
        Ok(finished.audit)
    }

    /// What the graph holds, if it is to be audited and can still be reached.
    fn contents(&self) -> Result<Option<Watch>> {
        let Some(audited) = &self.audited else { return Ok(None) };
        if self.stream().status()? != CaptureStatus::Active(audited.capture) {
            return Ok(audited.contents.clone());
        }
        Ok(Some(Arc::new(self.stream().contents()?.into())))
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
