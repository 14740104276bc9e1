//! Finding out when a stream has passed a point, without disturbing any capture.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Instant;

use super::backend::{CaptureStatus, RawEvent, RawStream};
use super::{Device, DeviceResult, Stream, StreamKey, Watch};
use crate::sync::atomic::{AtomicBool, Ordering};
use crate::sync::{assert_no_lane_is_locked, per_thread};

/// A point in a stream's work.
pub(crate) struct Fence {
    device: Device,
    event: RawEvent,
    recorded: Instant,
    passed: AtomicBool,
    /// Its event is not one that an open capture may have.
    is_reusable: bool,
}

/// How long to wait for a [`Fence`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Patience {
    /// Not at all.
    None,
    /// Only for as long as an idle stream would take: some tens of microseconds.
    Brief,
    /// For as long as it takes.
    Endless,
}

/// How a capture that we began has left its stream.
pub(super) struct Origin {
    /// Tells this capture from a later one, should it be ended behind our back.
    pub status: CaptureStatus,
    /// The end of the real work that was queued before it.
    pub fence: Arc<Fence>,
    /// A pool will end it.
    pub pooled: bool,
    /// Filled as it ends, if anyone else holds this.
    pub watch: Watch,
}

impl Fence {
    /// The current end of `stream`. On a capturing stream the fence can only be waited for by
    /// another stream.
    pub(super) fn record(device: &Device, stream: RawStream) -> DeviceResult<Self> {
        let spare = device.0.spare_events.lock().pop();
        let event = spare.map_or_else(|| device.relaxed(|backend| backend.create_event()), Ok)?;
        let passed = AtomicBool::new(false);
        let fence = Self {
            device: device.clone(),
            event,
            recorded: Instant::now(),
            passed,
            is_reusable: true,
        };
        device.backend().record_event(event, stream)?;
        Ok(fence)
    }

    /// Whether the stream has passed this point.
    pub(crate) fn passed(&self, patience: Patience) -> DeviceResult<bool> {
        if patience == Patience::Endless {
            assert_no_lane_is_locked("waiting for a fence");
        }
        if self.passed.load(Ordering::Acquire) {
            return Ok(true);
        }
        let deadline = self.recorded + self.device.0.properties.event_latency;
        let passed = self.device.relaxed(|backend| {
            if patience == Patience::Endless {
                return backend.synchronize_event(self.event).map(|()| true);
            }
            while !backend.query_event(self.event)? {
                if patience == Patience::None || Instant::now() >= deadline {
                    return Ok(false);
                }
            }
            Ok(true)
        })?;
        self.passed.fetch_or(passed, Ordering::Release);
        Ok(passed)
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        self.device.0.spare_events.lock().extend(self.is_reusable.then_some(self.event));
    }
}

impl Stream {
    /// The current end of a stream that is not capturing.
    pub(crate) fn fence(&self) -> DeviceResult<Fence> {
        Fence::record(self.device(), self.raw())
    }

    /// Makes this stream wait for `other`, which is capturing.
    ///
    /// No other thread may record the event while that capture might be ending, so each thread keeps its own.
    pub(super) fn join_capture_of(&self, other: &Stream) -> DeviceResult<()> {
        per_thread!(static KEPT: Cell<Option<Fence>> = const { Cell::new(None) });
        let device = self.device();
        let kept = KEPT.try_with(Cell::take).ok().flatten().filter(|kept| kept.device == *device);
        let is_recorded = kept.is_none();
        let fence = kept.map_or_else(|| other.fence(), Ok)?;
        let recorded = if is_recorded {
            Ok(())
        } else {
            device.backend().record_event(fence.event, other.raw())
        };
        // A stream must not enter a capture while it is being fenced.
        let joined = recorded.and_then(|()| {
            let _no_fences = device.0.origins.write();
            self.wait(&fence)
        });
        _ = KEPT.try_with(|kept| kept.set(Some(fence)));
        joined
    }

    pub(crate) fn wait(&self, fence: &Fence) -> DeviceResult<()> {
        self.device().backend().wait_event(self.raw(), fence.event)
    }

    /// The stream that this handle means on the calling thread, in a form that other threads can
    /// reason about.
    pub(crate) fn bind(&self) -> BoundStream {
        BoundStream { stream: self.clone(), key: self.key(), counts_captured_work: false }
    }
}

/// One particular stream, whichever thread looks at it.
#[derive(Clone)]
pub(crate) struct BoundStream {
    stream: Stream,
    key: StreamKey,
    counts_captured_work: bool,
}

impl BoundStream {
    /// One that has no [`fence`](Self::fence) until its capture is over, even if we began that.
    pub(crate) fn with_captured_work(self) -> Self {
        Self { counts_captured_work: true, ..self }
    }

    #[inline]
    pub(crate) fn key(&self) -> StreamKey {
        self.key
    }

    /// The `CUstream`.
    pub(crate) fn handle(&self) -> u64 {
        self.stream.handle()
    }

    /// A handle for the stream, unless it is another thread's per-thread stream, which has none.
    pub(crate) fn local(&self) -> Option<&Stream> {
        (self.stream.key() == self.key).then_some(&self.stream)
    }

    /// Whether nobody can queue work on the stream any more.
    pub(crate) fn is_abandoned(&self) -> bool {
        self.stream.is_only_handle()
    }

    /// A fence behind all the real work queued so far, or `None` while a capture hides it.
    pub(crate) fn fence(&self) -> DeviceResult<Option<Arc<Fence>>> {
        let device = self.stream.device();
        let origins = device.0.origins.read();
        if let Some(origin) = origins.get(&self.key).filter(|_| !self.counts_captured_work) {
            let now = self.local().filter(|_| !origin.pooled).map(Stream::status).transpose()?;
            if now.is_none_or(|now| now == origin.status) {
                return Ok(Some(origin.fence.clone()));
            }
        }
        // Work on the legacy stream waits for every per-thread stream, so it can stand in for one.
        let raw = self.local().map_or(RawStream::LEGACY, Stream::raw);
        if !device.backend().runs(raw)? {
            return Ok(None);
        }
        let mut fence = Fence::record(device, raw)?;
        // Someone else's capture may have begun in between. Recording did it no harm; a query would.
        let runs = device.backend().runs(raw);
        fence.is_reusable = runs != Ok(false);
        Ok(runs?.then(|| Arc::new(fence)))
    }
}

impl PartialEq for BoundStream {
    fn eq(&self, other: &Self) -> bool {
        self.key == other.key
    }
}
