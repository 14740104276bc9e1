//! Things that wait for streams to pass the point at which they were given up.
//!
//! Giving something up makes no driver call. The point is marked later, by a slow path, with one
//! fence for everything that has gathered since the last.

use std::collections::VecDeque;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::device::{BoundStream, DeviceResult, Fence, Patience};

pub(super) type Streams = SmallVec<[BoundStream; 1]>;

pub(super) struct Waitlist<T>(Vec<Queue<T>>);

/// All that waits for one set of streams. Batches pass in order, so only the oldest is ever queried.
struct Queue<T> {
    streams: Streams,
    unfenced: Vec<T>,
    batches: VecDeque<(Fences, Vec<T>)>,
}

/// One fence on each of a set of streams.
#[derive(Clone)]
pub(super) struct Fences(SmallVec<[Arc<Fence>; 1]>);

impl Fences {
    /// The current end of all `streams`, or `None` while a capture hides one of them.
    fn of(streams: &[BoundStream]) -> DeviceResult<Option<Self>> {
        streams
            .iter()
            .map(BoundStream::fence)
            .collect::<DeviceResult<Option<_>>>()
            .map(|all| all.map(Self))
    }

    /// Whether `streams` can be seen to finish the work that they have now.
    pub(super) fn idle(streams: &[BoundStream], patience: Patience) -> DeviceResult<bool> {
        Self::of(streams)?.map_or(Ok(false), |fences| fences.passed(patience))
    }

    pub(super) fn passed(&self, patience: Patience) -> DeviceResult<bool> {
        self.0.iter().try_fold(true, |all, fence| Ok(all && fence.passed(patience)?))
    }
}

impl<T> Waitlist<T> {
    pub(super) fn new() -> Self {
        Self(Vec::new())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Everything that waits, with the streams that it waits for.
    pub(super) fn iter(&self) -> impl Iterator<Item = (&T, &Streams)> {
        self.0.iter().flat_map(|queue| {
            let fenced = queue.batches.iter().flat_map(|(_, items)| items);
            fenced.chain(&queue.unfenced).map(|item| (item, &queue.streams))
        })
    }

    pub(super) fn push(&mut self, item: T, mut streams: Streams) {
        streams.sort_unstable_by_key(BoundStream::key);
        match self.0.iter_mut().find(|queue| queue.streams == streams) {
            Some(queue) => queue.unfenced.push(item),
            None => self.0.push(Queue { streams, unfenced: vec![item], batches: VecDeque::new() }),
        }
    }

    /// Fences what has gathered, where captures allow it.
    pub(super) fn fence(&mut self) -> DeviceResult<()> {
        for queue in self.0.iter_mut().filter(|queue| !queue.unfenced.is_empty()) {
            if let Some(fences) = Fences::of(&queue.streams)? {
                queue.batches.push_back((fences, std::mem::take(&mut queue.unfenced)));
            }
        }
        Ok(())
    }

    /// Once these have passed, so has everything that is fenced.
    pub(super) fn last_fences(&self) -> Vec<Fences> {
        self.0.iter().filter_map(|queue| Some(queue.batches.back()?.0.clone())).collect()
    }

    /// Moves what has passed into `passed`, without blocking.
    pub(super) fn take_passed(&mut self, passed: &mut Vec<T>) -> DeviceResult<()> {
        let result = self.0.iter_mut().try_for_each(|queue| {
            while let Some((fences, items)) = queue.batches.front_mut()
                && fences.passed(Patience::None)?
            {
                passed.append(items);
                queue.batches.pop_front();
            }
            Ok(())
        });
        self.0.retain(|queue| !queue.unfenced.is_empty() || !queue.batches.is_empty());
        result
    }
}

/// Adds `stream` to a short list, unless it is there.
pub(super) fn add_once(streams: &mut Streams, stream: &crate::Stream) {
    let key = stream.key();
    if !streams.iter().any(|known| known.key() == key) {
        streams.push(stream.bind());
    }
}

/// Like [`add_once`], for a stream that is bound already.
pub(super) fn add_bound_once(streams: &mut Streams, stream: BoundStream) {
    if !streams.contains(&stream) {
        streams.push(stream);
    }
}
