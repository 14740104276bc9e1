//! Owning and weak handles to a block.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;

use super::allocate::Taken;
use super::block::{BlockId, BlockRef, Slot};
use super::core::Core;
use super::free::disown;
use super::guards::{OriginId, note_origin};
use super::lane::{Lane, LaneRef};
use crate::device::Transfer;
use crate::{Error, Result, Stream};

/// A shared owner of one block of device memory, or of a [`view`](Self::view) of one. The block is
/// freed when the last clone or view is dropped, which is safe on any thread and at any time.
///
/// The methods that take a stream tell the allocator about that use, and refuse a graph's output that
/// is unwritten or overwritten. They do not order work between streams: use [`Stream::wait_for`].
pub struct Buffer {
    /// `None` if zero bytes were allocated.
    pub(super) block: Option<BlockRef>,
    address: u64,
    len: usize,
    /// For a clone of a guarded block, the entry that says where it was made.
    origin: Option<OriginId>,
}

/// An output's block. It is known by its address alone unless it came from a [`Buffer`].
#[derive(Clone, Copy)]
pub(crate) struct Claim {
    pub(super) address: u64,
    pub(super) block: Option<BlockRef>,
}

impl Claim {
    pub(crate) fn address(address: u64) -> Option<Self> {
        (address != 0).then_some(Self { address, block: None })
    }

    pub(crate) fn by_address(&self) -> Self {
        Self { block: None, ..*self }
    }
}

/// A reference to a [`Buffer`] that does not keep it alive. It never comes back to life, not even
/// when the address is allocated again.
#[derive(Clone)]
pub struct WeakBuffer {
    block: Option<(LaneRef, BlockId)>,
    address: u64,
    len: usize,
}

impl Buffer {
    #[inline]
    pub(super) fn new(taken: Option<Taken>, len: usize) -> Self {
        Self {
            block: taken.map(|(block, _)| block),
            address: taken.map_or(0, |(_, address)| address),
            len,
            origin: None,
        }
    }

    /// The device address, or 0 if no bytes were allocated. This checks and records nothing, so it is
    /// for work on the stream that the buffer was allocated on. For other streams, and for a graph's
    /// outputs, use [`address_on`](Self::address_on).
    #[inline]
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The size that was asked for, in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The device address, for work that is about to be queued on `stream`.
    ///
    /// The bytes are then not reused until `stream` has passed the point at which the buffer is
    /// dropped. If `stream` is capturing into another pool, they stay until that graph has gone.
    ///
    /// For a graph's output this is [`Error::Unwritten`] before the first replay, and
    /// [`Error::Overwritten`] after a replay that reused its bytes. A capturing stream runs nothing, so
    /// there the check is left to each replay of the new graph.
    #[inline]
    pub fn address_on(&self, stream: &Stream) -> Result<u64> {
        self.use_on(stream, None)
    }

    #[inline]
    fn use_on(&self, stream: &Stream, written: Option<u64>) -> Result<u64> {
        if let Some(block) = self.block
            && let Some(mut lane) = block.lane.lock()
        {
            lane.use_on(block.slot, stream, written)?;
        }
        Ok(self.address)
    }

    /// A reference that does not keep the block alive.
    pub fn downgrade(&self) -> WeakBuffer {
        let block = self
            .block
            .and_then(|block| Some((block.lane, block.lane.lock()?.blocks.id(block.slot))));
        WeakBuffer { block, address: self.address, len: self.len }
    }

    /// Another owner of the same block, which covers only the bytes at the offsets in `range`.
    #[track_caller]
    pub fn view(&self, range: Range<usize>) -> Result<Buffer> {
        if range.start > range.end || range.end > self.len {
            return Err(Error::OutOfBounds { range, buffer: self.len });
        }
        let mut view = self.clone();
        (view.address, view.len) = (self.address + range.start as u64, range.len());
        Ok(view)
    }

    /// Whether the two are clones or views of one block.
    #[inline]
    pub fn shares_block(&self, other: &Buffer) -> bool {
        self.block.is_some() && self.block == other.block
    }

    /// How many clones and views there are, this one included.
    pub(crate) fn owners(&self) -> Option<u64> {
        self.block.and_then(|block| Some(block.lane.lock()?.blocks[block.slot].owners))
    }

    pub(crate) fn as_claim(&self) -> Option<Claim> {
        self.block.map(|block| Claim { address: self.address, block: Some(block) })
    }

    /// Queues setting every byte to `byte`. This can be captured.
    pub fn fill(&self, stream: &Stream, byte: u8) -> Result<()> {
        self.awake(|| self.span_on(stream)?.map_or(Ok(()), |span| Ok(stream.fill(span, byte)?)))
    }

    /// Queues a copy from `source`, which must be as long. This can be captured.
    pub fn copy_from(&self, stream: &Stream, source: &Buffer) -> Result<()> {
        self.check_len(source.len)?;
        self.awake(|| {
            let from = source.address_on(stream)?;
            self.span_on(stream)?
                .map_or(Ok(()), |span| Ok(stream.copy(&[Transfer { to: span, from }])?))
        })
    }

    /// Waits for `stream`, and copies in `values`, which must be as long. This cannot be captured.
    pub fn write<T: Pod>(&self, stream: &Stream, values: &[T]) -> Result<()> {
        self.check_len(size_of_val(values))?;
        stream.refuse_capture("write from host memory")?;
        let upload =
            |span: Range<u64>| Ok(stream.upload(span.start, bytemuck::cast_slice(values))?);
        self.awake(|| self.span_on(stream)?.map_or(Ok(()), upload))
    }

    /// Waits for `stream`, and copies out the contents. This cannot be captured.
    ///
    /// It reports the [`Error::Corruption`] of any work that has run by then.
    pub fn read<T: Pod>(&self, stream: &Stream) -> Result<Vec<T>> {
        let count = self.len.checked_div(size_of::<T>()).unwrap_or(0);
        self.check_len(count * size_of::<T>())?;
        stream.refuse_capture("read into host memory")?;
        let mut values = bytemuck::zeroed_vec(count);
        self.awake(|| match self.address_on(stream)? {
            _ if self.is_empty() => Ok(()),
            address => Ok(stream.download(bytemuck::cast_slice_mut(&mut values), address)?),
        })?;
        self.core().map_or(Ok(()), |core| core.guards.poll()).map(|()| values)
    }

    fn core(&self) -> Option<Arc<Core>> {
        Some(self.block?.lane.lock()?.core.clone())
    }

    /// Keeps any sleep from beginning between the check and the work in `body`.
    fn awake(&self, body: impl FnOnce() -> Result<()>) -> Result<()> {
        let core = self.core();
        let _no_new_sleep = core.as_ref().map(|core| core.routes.awake.read());
        body()
    }

    /// What a write on `stream` is to cover, unless that is nothing.
    fn span_on(&self, stream: &Stream) -> Result<Option<Range<u64>>> {
        self.use_on(stream, Some(self.len as u64))?;
        Ok((!self.is_empty()).then(|| self.span()))
    }

    pub(crate) fn span(&self) -> Range<u64> {
        self.address..self.address + self.len as u64
    }

    pub(crate) fn check_len(&self, other: usize) -> Result<()> {
        if other == self.len {
            Ok(())
        } else {
            Err(Error::SizeMismatch { buffer: self.len, other })
        }
    }
}

impl Clone for Buffer {
    #[track_caller]
    fn clone(&self) -> Self {
        let mut origin = None;
        if let Some(block) = self.block
            && let Some(mut lane) = block.lane.lock()
        {
            lane.blocks[block.slot].owners += 1;
            origin = note_origin(lane, block.slot);
        }
        Self { origin, ..*self }
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        if let Some(block) = self.block
            && let Some(mut lane) = block.lane.lock()
        {
            if let Some(origin) = self.origin {
                lane.forget_origin(block.slot, origin);
            }
            disown(lane, block.slot);
        }
    }
}

impl WeakBuffer {
    /// A new owner, if the block still has one. A buffer that has no block never dies.
    #[track_caller]
    pub fn upgrade(&self) -> Option<Buffer> {
        let Some((lane, id)) = self.block else { return Some(Buffer::new(None, 0)) };
        let (block, mut lane) = (Some(BlockRef { lane, slot: id.slot }), lane.lock()?);
        lane.blocks.owned(id)?.owners += 1;
        Some(Buffer {
            block,
            address: self.address,
            len: self.len,
            origin: note_origin(lane, id.slot),
        })
    }

    /// Whether `buffer` is the very view that this was made from, given that its block still exists.
    #[inline]
    pub(crate) fn is(&self, buffer: &Buffer) -> bool {
        let block = self.block.map(|(lane, id)| BlockRef { lane, slot: id.slot });
        (block, self.address, self.len) == (buffer.block, buffer.address, buffer.len)
    }

    pub(crate) fn is_alive(&self) -> bool {
        self.block.is_none_or(|(lane, id)| {
            lane.lock().is_some_and(|mut lane| lane.blocks.owned(id).is_some())
        })
    }

    /// `None` unless the block at `slot` has an owner.
    pub(super) fn of(lane: &Lane, slot: Slot) -> Option<Self> {
        let (block, found) = (Some((lane.this, lane.blocks.id(slot))), &lane.blocks[slot]);
        (found.owners > 0).then_some(Self {
            block,
            address: found.address,
            len: found.requested as usize,
        })
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes at {:#x})", self.len, self.address)
    }
}

impl fmt::Debug for WeakBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("WeakBuffer")
    }
}
