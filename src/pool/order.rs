//! The order of a pool's replays.

use super::Pool;
use crate::device::{BoundStream, Fence, RawGraph, Stream};
use crate::{Error, Result};

impl Pool {
    /// Launches `graph`, one of this pool's, after all work that uses the bytes it will overwrite:
    /// the pool's last replay, and the streams that have used the pool's blocks since.
    pub(crate) fn launch_in_order(&self, graph: &RawGraph, stream: &Stream) -> Result<()> {
        self.allocator().device().check_stream(stream)?;
        stream.refuse_capture("replay a graph")?;
        let mut last_replay = self.0.last_replay.lock();
        let elsewhere = |other: &BoundStream| other.key() != stream.key();
        let (previous, readers) = self.with_graphs(|graphs| {
            let previous = graphs.last_replay.as_ref().filter(|&previous| elsewhere(previous));
            (previous.cloned(), std::mem::take(&mut graphs.readers))
        });

        // Waiting for the previous replay's whole stream covers the reads that followed it there.
        let waited = (previous
            .iter()
            .try_for_each(|previous| follow(stream, previous, last_replay.as_ref())))
        .and_then(|()| {
            readers
                .iter()
                .filter(|&reader| elsewhere(reader))
                .try_for_each(|reader| follow(stream, reader, None))
        });
        self.with_graphs(|graphs| match &waited {
            Ok(()) if graphs.last_replay.as_ref().is_some_and(|previous| !elsewhere(previous)) => {}
            Ok(()) => graphs.last_replay = Some(stream.bind()),
            Err(_) => graphs.readers.extend(readers),
        });
        waited?;

        graph.launch_pooled(stream)?;
        *last_replay = stream.fence().ok();
        Ok(())
    }
}

/// Makes `stream` wait for `other`, or if a capture hides that stream, for `fallback`.
fn follow(stream: &Stream, other: &BoundStream, fallback: Option<&Fence>) -> Result<()> {
    let fence = other.fence()?;
    let hidden =
        Error::Capturing { action: "order a replay after a stream that has used its pool" };
    Ok(stream.wait(fence.as_deref().or(fallback).ok_or(hidden)?)?)
}
