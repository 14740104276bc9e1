//! The allocator's public face.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use parking_lot::Mutex;

use super::block::Request;
use super::core::Core;
use super::{Backing, Buffer, Checks, Stats, directory, reclaim, routes};
use crate::history::Context;
use crate::{Device, Result, Stream};

/// A caching, stream-ordered allocator for one device. Clones are the same allocator, and any thread
/// can use one.
///
/// ```
/// let alloc = graphpool::Allocator::for_device(0)?;
/// let stream = alloc.device().new_stream()?;
///
/// let weights = alloc.allocate(16, &stream)?;
/// weights.write(&stream, &[1.0f32, 2.0, 3.0, 4.0])?;
/// assert_eq!(weights.read::<f32>(&stream)?, [1.0, 2.0, 3.0, 4.0]);
/// # Ok::<(), graphpool::Error>(())
/// ```
#[derive(Clone)]
pub struct Allocator(Arc<Handle>);

struct Handle(Arc<Core>);

impl Allocator {
    /// The process-wide allocator for GPU `ordinal`, or for the host device if there is no GPU. See
    /// [`Device::open`].
    ///
    /// It is an error if `GRAPHPOOL_CHECKS` names no level of [`Checks`]. [`new`](Self::new) only logs that.
    pub fn for_device(ordinal: usize) -> Result<Self> {
        static ALL: Mutex<BTreeMap<usize, Allocator>> = Mutex::new(BTreeMap::new());
        let device = Device::open(ordinal)?;
        Checks::from_environment()?;
        Ok(ALL.lock().entry(ordinal).or_insert_with(|| Self::new(&device)).clone())
    }

    /// An allocator of its own, which shares no memory with any other.
    ///
    /// When its last handle, pool, graph and block have gone, the drop that ends it waits for its
    /// streams and releases its memory.
    pub fn new(device: &Device) -> Self {
        Self::with_backing(device, Backing::default())
    }

    /// Like [`new`](Self::new), with `backing` for every pool that does not choose its own.
    pub fn with_backing(device: &Device, backing: Backing) -> Self {
        let checks = Checks::from_environment().inspect_err(|error| tracing::error!(%error));
        Self(Arc::new(Handle(Core::new(device, backing, checks.unwrap_or(Checks::BUILT_IN)))))
    }

    #[inline]
    pub(super) fn core(&self) -> &Arc<Core> {
        &self.0.0
    }

    /// The device whose memory this hands out.
    pub fn device(&self) -> &Device {
        &self.core().device
    }

    /// Allocates `bytes` for work on `stream`, aligned to 512 bytes. The contents are arbitrary.
    ///
    /// If `stream` is capturing into a private pool, the block comes from that pool.
    #[inline]
    #[track_caller]
    pub fn allocate(&self, bytes: usize, stream: &Stream) -> Result<Buffer> {
        // The two paths meet in plain values, which stay in registers.
        let (block, address) = match self.core().take_cached::<false>(bytes, stream) {
            Some(taken) => taken,
            None => match self.core().allocate(Request::new(bytes), stream)? {
                Some(taken) => taken,
                None => return Ok(Buffer::new(None, 0)),
            },
        };
        Ok(Buffer::new(Some((block, address)), bytes))
    }

    /// Allocates a block in a capture, which is to be written before each replay begins.
    #[track_caller]
    pub(crate) fn allocate_input(
        &self,
        bytes: usize,
        stream: &Stream,
        planned: bool,
    ) -> Result<Buffer> {
        let request = Request { filled: true, planned, ..Request::new(bytes) };
        Ok(Buffer::new(self.core().allocate(request, stream)?, bytes))
    }

    /// Runs `body` with this thread's allocations served from the default pool, even in a capture.
    ///
    /// This is for what is made lazily and meant to last, such as a library's workspace. The leak
    /// check passes over these blocks, and the graph under capture keeps their bytes while it lives.
    pub fn persistent<T>(&self, body: impl FnOnce() -> T) -> T {
        routes::with_persistent(body)
    }

    /// Queues a copy of `source` into a new buffer of the default pool, which no replay overwrites.
    #[track_caller]
    pub fn copy_out(&self, source: &Buffer, stream: &Stream) -> Result<Buffer> {
        source.address_on(stream)?;
        let request = Request::new(source.len());
        let slowly = || self.persistent(|| self.core().allocate(request, stream));
        let cached = self.core().take_cached::<false>(source.len(), stream);
        let copy = Buffer::new(cached.map_or_else(slowly, |taken| Ok(Some(taken)))?, source.len());
        copy.copy_from(stream, source).map(|()| copy)
    }

    /// [`Buffer::address_on`] for several buffers, with no lock for those that were allocated on `stream`.
    #[inline]
    pub(crate) fn addresses_on(&self, stream: &Stream) -> impl Fn(&Buffer) -> Result<u64> {
        let core = self.core();
        let is_plain = !core.routes.any()
            && !core.discards.load(Ordering::Relaxed)
            && *stream.device() == core.device;
        let home = directory::recent_lane_for(core.id, stream.key()).filter(|_| is_plain);
        move |buffer| match buffer.block {
            Some(block) if Some(block.lane) == home => Ok(buffer.address()),
            _ => buffer.address_on(stream),
        }
    }

    /// Gives all idle memory back to the device, and returns how many bytes that was.
    ///
    /// It waits for the streams that used that memory, never for the whole device, and is safe
    /// during captures.
    pub fn trim(&self) -> Result<u64> {
        let device = self.device();
        device.sweep();
        reclaim::trim_orphans(device);
        let mut released = 0;
        // What a graph has kept may itself own memory.
        loop {
            let result = self.core().trim();
            let again = device.sweep();
            Context::sweep();
            released += result?;
            if !again {
                return Ok(released);
            }
        }
    }

    /// Like [`trim`](Self::trim), for the private pools whose handles have all gone. Every cache stays.
    pub fn trim_dropped_pools(&self) -> Result<u64> {
        self.device().sweep();
        Ok(self.core().trim_closed_pools()?)
    }

    /// Sets how much is checked, and returns the level that it was. Blocks and captures that exist
    /// already keep to the level that they began at.
    pub fn set_checks(&self, checks: Checks) -> Checks {
        self.core().checks.replace(checks)
    }

    /// How much is checked.
    pub fn checks(&self) -> Checks {
        self.core().checks.get()
    }

    /// Caps [`Stats::reserved_bytes`], or lifts the cap. Lowering it releases nothing by itself.
    pub fn set_limit(&self, bytes: Option<u64>) {
        self.core().limit.store(bytes.unwrap_or(u64::MAX), Ordering::Relaxed);
    }

    /// The cap on reserved bytes, if there is one.
    pub fn limit(&self) -> Option<u64> {
        self.core().limit()
    }

    /// The most that it could reserve: its limit, or the whole device.
    pub(crate) fn ceiling(&self) -> u64 {
        self.core().ceiling()
    }

    /// The statistics of all pools together.
    ///
    /// This adds up one set of counters for each stream and private pool. It looks at no block, and
    /// takes no lock that the fast path needs.
    pub fn stats(&self) -> Stats {
        self.core().ledger.stats()
    }

    /// The statistics of the default pool alone.
    pub fn default_pool_stats(&self) -> Stats {
        self.core().default_ledger.stats()
    }

    /// Lowers the peaks in [`stats`](Self::stats) and
    /// [`default_pool_stats`](Self::default_pool_stats) to the current values.
    pub fn reset_peaks(&self) {
        self.core().ledger.reset_peaks();
        self.core().default_ledger.reset_peaks();
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.0.orphan();
    }
}

impl fmt::Debug for Allocator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Allocator").field("device", self.device()).finish_non_exhaustive()
    }
}
