//! The captures that we have begun, and how a stream can be waited for in spite of them.
//!
//! A stream cannot be fenced while it captures: the capture *hides* it. Another thread's per-thread stream
//! can be fenced only through the legacy stream, which waits for all of those, and which a capture on any of
//! them hides. So we take both fences before a capture begins. Where those do not help, the caller can
//! [wait until no capture is open](Device::between_captures).

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use super::backend::{CaptureId, CaptureStatus, RawStream};
use super::{
    BoundStream, CaptureMode, CaptureUnderWay, Device, DeviceResult, Fence, Stream, StreamKey,
    Watch,
};
use crate::sync::{Moment, Mutex, RwLock, rank};

#[derive(Default)]
pub(super) struct Origins {
    /// By the stream that each began on. This is written throughout a capture's beginning and its end, so
    /// that no fence is recorded at those moments.
    open: RwLock<rank::CaptureOrigins, BTreeMap<StreamKey, Origin>>,
    /// The latest fence on the legacy stream that is kept for per-thread streams, and when it was taken.
    all_threads: Mutex<rank::Leaf, Option<(Moment, Weak<Fence>)>>,
}

/// How a capture that we began has left its stream.
struct Origin {
    /// Tells this capture from a later one, should it be ended behind our back.
    status: CaptureStatus,
    /// The end of the real work that was queued before it.
    fence: Arc<Fence>,
    /// The same for each stream that we have seen join it.
    forks: BTreeMap<StreamKey, (Arc<Fence>, BoundStream)>,
    /// A pool will end it.
    pooled: bool,
    /// Filled as it ends, if anyone else holds this.
    watch: Watch,
    _under_way: CaptureUnderWay,
    /// Keeps the stream's key the same, whatever becomes of its handles.
    _stream: BoundStream,
    /// Keeps [`Origins::all_threads`] while the capture hides the legacy stream.
    _all_threads: Option<Arc<Fence>>,
}

/// Beginning and ending.
impl Stream {
    pub(super) fn begin_with_origin(&self, mode: CaptureMode, pooled: bool) -> DeviceResult<()> {
        let device = self.device();
        let (stream, under_way) = (self.bind(), device.announce_capture());
        let mut open = device.0.origins.open.write();
        let fence = Arc::new(self.fence()?);
        let all_threads = match self.key().is_per_thread() {
            true => device.record_for_all_threads()?.or_else(|| device.kept_for_all_threads(None)),
            false => None,
        };
        device.backend().begin_capture(self.raw(), mode)?;
        let status = self.status().inspect_err(|_| device.backend().abort_capture(self.raw()))?;
        let origin = Origin {
            status,
            fence,
            forks: BTreeMap::new(),
            pooled,
            watch: Watch::default(),
            _under_way: under_way,
            _stream: stream,
            _all_threads: all_threads,
        };
        open.insert(self.key(), origin);
        Ok(())
    }

    /// Has `end` end this stream's capture. Also returns the capture's watch, if anyone else holds that.
    pub(super) fn end_with_origin<T>(&self, end: impl FnOnce() -> T) -> (T, Option<Watch>) {
        let mut open = self.device().0.origins.open.write();
        let watch = open.remove(&self.key()).map(|origin| origin.watch);
        (end(), watch.filter(|watch| Arc::strong_count(watch) > 1))
    }

    /// Has `join` make this stream part of the capture of `other`, at a moment when it is not being fenced.
    pub(super) fn enter_capture_of(
        &self,
        other: &Stream,
        join: impl FnOnce() -> DeviceResult<()>,
    ) -> DeviceResult<()> {
        let (device, stream) = (self.device(), self.bind());
        let mut open = device.0.origins.open.write();
        // Only a pool's capture is sure to keep the stream until we hear of its end.
        if !open.values().any(|origin| origin.pooled) || !self.is_known_to_run() {
            return join();
        }
        let status = other.status()?;
        let Some(origin) =
            open.values_mut().find(|origin| origin.pooled && origin.status == status)
        else {
            return join();
        };
        let fence = Arc::new(self.fence()?);
        join()?;
        origin.forks.insert(self.key(), (fence, stream));
        Ok(())
    }

    /// Whether a pool has begun a capture on this stream.
    pub(super) fn has_pooled_origin(&self) -> bool {
        self.device().0.origins.open.read().get(&self.key()).is_some_and(|origin| origin.pooled)
    }

    /// Where the contents of `capture` will be once it has ended, provided that we end it.
    pub(crate) fn watch(&self, capture: CaptureId) -> Option<Watch> {
        let open = self.device().0.origins.open.read();
        let origin = open.values().find(|origin| origin.status == CaptureStatus::Active(capture));
        origin.map(|origin| origin.watch.clone())
    }
}

/// Fences. Each of these gives `None` if a capture hides the stream.
impl Device {
    /// A fence behind the real work that a stream had at `moment`. There is no `raw` handle for another
    /// thread's per-thread stream. If the stream's `key` is given, its own capture does not hide it.
    pub(super) fn fence_of(
        &self,
        raw: Option<RawStream>,
        key: Option<StreamKey>,
        moment: Moment,
    ) -> DeviceResult<Option<Arc<Fence>>> {
        let open = self.0.origins.open.read();
        if let Some(origin) = key.and_then(|key| open.get(&key)) {
            let asked = raw.filter(|_| !origin.pooled);
            let now = asked.map(|raw| self.backend().capture_status(raw)).transpose()?;
            if now.is_none_or(|now| now == origin.status) {
                return Ok(Some(origin.fence.clone()));
            }
        }
        if let Some((fence, _)) = open.values().find_map(|origin| origin.forks.get(&key?)) {
            return Ok(Some(fence.clone()));
        }
        let mut fence = self.record_unless_capturing(raw.unwrap_or(RawStream::LEGACY))?;
        if fence.is_none() && raw.is_none_or(|raw| raw == RawStream::LEGACY) {
            fence = self.kept_for_all_threads(Some(moment));
        }
        Ok(fence)
    }

    /// A fence behind all the work of a stream, real or captured.
    pub(super) fn fence_outside_capture(&self, raw: RawStream) -> DeviceResult<Option<Arc<Fence>>> {
        let _no_new_capture = self.0.origins.open.read();
        self.record_unless_capturing(raw)
    }

    /// A fence behind the work that all per-thread streams had at `moment`.
    pub(super) fn fence_all_threads(&self, moment: Moment) -> DeviceResult<Option<Arc<Fence>>> {
        let _no_new_capture = self.0.origins.open.read();
        match self.kept_for_all_threads(Some(moment)) {
            None => self.record_for_all_threads(),
            kept => Ok(kept),
        }
    }

    fn record_for_all_threads(&self) -> DeviceResult<Option<Arc<Fence>>> {
        let moment = Moment::begin_next();
        let fence = self.record_unless_capturing(RawStream::LEGACY)?;
        if let Some(fence) = &fence {
            *self.0.origins.all_threads.lock() = Some((moment, Arc::downgrade(fence)));
        }
        Ok(fence)
    }

    fn kept_for_all_threads(&self, after: Option<Moment>) -> Option<Arc<Fence>> {
        let kept = self.0.origins.all_threads.lock();
        kept.as_ref().filter(|(taken, _)| Some(*taken) > after)?.1.upgrade()
    }
}
