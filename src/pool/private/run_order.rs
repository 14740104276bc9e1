//! Making each run of a pool wait for the one before, and for whoever has read its results.

use std::sync::Arc;

use crate::device::{BoundStream, Fence, Patience, Stream, StreamKey};
use crate::pool::memory::{Fences, Streams, add_bound_once, add_once};
use crate::sync::{RwLock, rank};
use crate::{Error, Result};

/// Written throughout each replay, which puts a pool's runs in one order. Read from the check of an output
/// until the work that uses it has been queued, so that no replay can come between the two.
///
/// A thread that needs several of these takes them in order of address. The value is the end of the last
/// run if that was on a per-thread stream, which other threads cannot always wait for.
pub(crate) type RunLock = RwLock<rank::ReplayOrder, Option<Fence>>;

#[derive(Default)]
pub(crate) struct RunOrder {
    lock: Arc<RunLock>,
    /// The thread that queued the latest run.
    last_thread: Option<StreamKey>,
    /// The stream of the latest replay or warm-up, which is ordered after all earlier ones.
    last_run: Option<BoundStream>,
    /// The streams that may have used the pool's outputs since then, outside any capture.
    readers: Streams,
}

impl RunOrder {
    pub(crate) fn lock(&self) -> &Arc<RunLock> {
        &self.lock
    }

    /// Makes `stream`, which is not capturing, wait for the last run. A thread cannot know where other
    /// threads have replayed, so it could not do this for itself.
    pub(crate) fn follow_last_run(&self, stream: &Stream) -> Result<()> {
        match &self.last_run {
            Some(last) if last.key() != stream.key() => match wait_for(stream, last, None) {
                // This thread knows of its own run, and has had to order the two streams already.
                Err(Error::UserCapturing)
                    if self.last_thread == Some(StreamKey::of_this_thread()) =>
                {
                    Ok(())
                }
                result => result,
            },
            _ => Ok(()),
        }
    }

    pub(super) fn last_run(&self) -> Option<&BoundStream> {
        self.last_run.as_ref()
    }

    /// The streams whose work may still touch the pool's free bytes.
    pub(crate) fn users(&self) -> impl Iterator<Item = &BoundStream> {
        self.last_run.iter().chain(&self.readers)
    }

    pub(super) fn add_reader(&mut self, stream: &Stream) {
        add_once(&mut self.readers, stream);
    }

    pub(crate) fn add_bound_reader(&mut self, stream: BoundStream) {
        add_bound_once(&mut self.readers, stream);
    }

    /// Forgets the readers that have no work left and can get no more, so that they do not pile up.
    pub(super) fn forget_finished_readers(&mut self) {
        let is_idle = |reader: &BoundStream| {
            Fences::idle(std::slice::from_ref(reader), Patience::Brief) == Ok(true)
        };
        self.readers.retain(|reader| !(reader.is_abandoned() && is_idle(reader)));
    }

    /// Makes `stream` wait for the last run and for the readers since, and then makes it the stream of
    /// the last run. `last_end` stands in for the old one if a capture hides that, and is used up.
    #[inline]
    pub(crate) fn begin_run(
        &mut self,
        stream: &Stream,
        last_end: &mut Option<Fence>,
    ) -> Result<()> {
        let key = stream.key();
        for reader in self.readers.iter().filter(|reader| reader.key() != key) {
            wait_for(stream, reader, None)?;
        }
        if self.last_run.as_ref().is_none_or(|previous| previous.key() != key) {
            if let Some(previous) = &self.last_run {
                // Waiting for that whole stream also covers the reads that followed the run there.
                wait_for(stream, previous, last_end.as_ref())?;
            }
            self.last_run = Some(stream.bind());
        }
        self.last_thread = Some(StreamKey::of_this_thread());
        self.readers.clear();
        *last_end = None;
        Ok(())
    }
}

/// Makes `stream` wait for `other`, or if a capture hides that stream, for `fallback`.
fn wait_for(stream: &Stream, other: &BoundStream, fallback: Option<&Fence>) -> Result<()> {
    let fence = other.fence()?;
    Ok(stream.wait(fence.as_deref().or(fallback).ok_or(Error::UserCapturing)?)?)
}
