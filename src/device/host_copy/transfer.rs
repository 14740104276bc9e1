//! Moving bytes between the device and pageable memory, at nearly the speed of the bus.
//!
//! One thread faults in and copies about a tenth of what the bus carries. So many share the work, and each
//! copies from one half of its staging buffer while the bus fills the other.

use std::mem::swap;
use std::ops::Range;
use std::thread;

use memmap2::MmapMut;

use super::pages::{HostPages, map_huge, pin};
use crate::device::memory::len_of;
use crate::device::{Device, DeviceResult, Stream};
use crate::sync::{Mutex, rank};

const MAX_THREADS: usize = 16;

/// The least work that repays a thread and its staging buffer.
const BYTES_PER_THREAD: u64 = 64 << 20;

/// Half of a staging buffer.
const STEP: usize = 2 << 20;

/// A pinned buffer of two [`STEP`]s. The device keeps those that it has made, because the driver may wait for
/// every stream when it unpins one.
pub(in crate::device) struct Staging(MmapMut);

/// One thread's means of copying.
pub(super) struct Mover {
    stream: Stream,
    /// Without this, pageable memory goes through the driver's own buffers.
    staging: Option<Staging>,
}

/// Calls `work` on each of `items`, on as many threads as `bytes` of work repay. Each thread has its own state
/// from `prepare`. A failure stops all of them.
pub(super) fn in_parallel<T: Send, S>(
    items: Vec<T>,
    bytes: u64,
    prepare: impl Fn() -> DeviceResult<S> + Sync,
    work: impl Fn(&mut S, T) -> DeviceResult<()> + Sync,
) -> DeviceResult<()> {
    if items.is_empty() {
        return Ok(());
    }
    let queue = Mutex::<rank::Leaf, _>::new(items.into_iter());
    let run = || {
        let mut items = std::iter::from_fn(|| queue.lock().next());
        let done =
            prepare().and_then(|mut state| items.try_for_each(|item| work(&mut state, item)));
        items.for_each(drop);
        done
    };
    let threads = match (bytes / BYTES_PER_THREAD) as usize {
        0 | 1 => return run(),
        wanted => {
            wanted.min(MAX_THREADS).min(thread::available_parallelism().map_or(1, Into::into))
        }
    };
    thread::scope(|scope| {
        // The others take over the share of a thread that cannot be started.
        let spawn =
            |_| thread::Builder::new().name("graphpool copy".into()).spawn_scoped(scope, run).ok();
        let helpers: Vec<_> = (1..threads).filter_map(spawn).collect();
        let results = helpers.into_iter().map(thread::ScopedJoinHandle::join);
        results.fold(run(), |all, one| {
            all.and(one.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })
    })
}

impl Staging {
    fn take(device: &Device) -> Option<Self> {
        let spare = device.0.spare_staging.lock().pop();
        spare.or_else(|| {
            let mut map = map_huge(2 * STEP)?;
            // SAFETY: a mover leaves its buffer with the device.
            unsafe { pin(&mut map, device) }.then_some(Self(map))
        })
    }
}

impl Mover {
    /// For one of the threads that are to move `pageable` bytes between them.
    pub(super) fn new(device: &Device, pageable: u64) -> DeviceResult<Self> {
        let stream = device.create_stream()?;
        let staging = (pageable >= BYTES_PER_THREAD).then(|| Staging::take(device)).flatten();
        Ok(Self { stream, staging })
    }

    /// Copies the device's `spans` into `pages`, end to end.
    pub(super) fn download(
        &mut self,
        spans: &[Range<u64>],
        pages: &mut HostPages,
    ) -> DeviceResult<()> {
        let stream = &self.stream;
        let Some(staging) = self.staging.as_mut().filter(|_| !pages.is_pinned()) else {
            return parts(spans, usize::MAX)
                .try_for_each(|(from, to)| stream.download(&mut pages[to], from));
        };
        let (mut filling, mut full) = staging.0.split_at_mut(STEP);
        let mut arrived = 0..0;
        for (from, to) in parts(spans, STEP) {
            let half = &raw mut filling[..to.len()];
            stream.device().relaxed(|backend| {
                // SAFETY: this half is left alone until the stream has been waited for.
                unsafe { backend.start_download(stream.raw(), half, from) }
            })?;
            pages[arrived.clone()].copy_from_slice(&full[..arrived.len()]);
            stream.finish()?;
            swap(&mut filling, &mut full);
            arrived = to;
        }
        pages[arrived.clone()].copy_from_slice(&full[..arrived.len()]);
        Ok(())
    }

    /// The reverse of [`download`](Self::download).
    pub(super) fn upload(&mut self, spans: &[Range<u64>], pages: &HostPages) -> DeviceResult<()> {
        let stream = &self.stream;
        let Some(staging) = self.staging.as_mut().filter(|_| !pages.is_pinned()) else {
            return parts(spans, usize::MAX)
                .try_for_each(|(to, from)| stream.upload(to, &pages[from]));
        };
        let (mut filling, mut draining) = staging.0.split_at_mut(STEP);
        for (to, from) in parts(spans, STEP) {
            let half = &mut filling[..from.len()];
            half.copy_from_slice(&pages[from]);
            stream.finish()?;
            stream.device().relaxed(|backend| {
                // SAFETY: this half is left alone until the stream has next been waited for.
                unsafe { backend.start_upload(stream.raw(), to, half) }
            })?;
            swap(&mut filling, &mut draining);
        }
        stream.finish()
    }
}

impl Drop for Mover {
    fn drop(&mut self) {
        self.stream.device().0.spare_staging.lock().extend(self.staging.take());
    }
}

/// Cuts `spans` into parts of at most `most` bytes. Each has its device address, and its offsets when the spans
/// lie end to end.
fn parts(spans: &[Range<u64>], most: usize) -> impl Iterator<Item = (u64, Range<usize>)> {
    let mut offset = 0;
    spans.iter().flat_map(move |span| {
        let (first, len) = (offset, len_of(span));
        offset += len;
        (0..len).step_by(most).map(move |skip| {
            (span.start + skip as u64, first + skip..first + skip + most.min(len - skip))
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_cover_each_span_and_leave_no_gap_on_the_host() {
        let spans = [100..105, 200..202];
        assert!(parts(&spans, 2).eq([(100, 0..2), (102, 2..4), (104, 4..5), (200, 5..7)]));
        assert!(parts(&spans, usize::MAX).eq([(100, 0..5), (200, 5..7)]));
    }
}
