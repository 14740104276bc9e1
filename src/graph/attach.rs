//! Putting a pool behind a capture that the caller begins and ends.

use std::ops::Deref;

use super::{Capture, CaptureOptions, Outputs};
use crate::pool::Kind;
use crate::{Error, Pool, Result, Stream};

/// A pool's hold on the caller's own capture. Dropping it leaves the leak check to the pool's next
/// capture, but the graph's memory is kept all the same.
#[derive(Debug)]
#[must_use = "dropping this stops routing allocations to the pool"]
pub struct Attachment(Capture);

impl Pool {
    /// Routes the allocations of the capture that `stream` is in to this pool, from now until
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
    /// let graph = stream.end_capture()?;
    /// attachment.finish(&output)?;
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
        capture.recorder.route(stream, options.stacks)?;
        capture.recorder.lease_to_capture(stream)?;
        Ok(Attachment(capture))
    }
}

impl Attachment {
    /// Stops routing, and checks that `outputs` are all that the capture has left live.
    ///
    /// Call this once the capture has ended, or at least after its last allocation.
    pub fn finish(self, outputs: &(impl Outputs + ?Sized)) -> Result<()> {
        self.claim(outputs);
        self.check()
    }
}

impl Deref for Attachment {
    type Target = Capture;

    fn deref(&self) -> &Capture {
        &self.0
    }
}
