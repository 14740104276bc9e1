//! Owning and weak handles to a block.

use std::fmt;
use std::ops::Range;

use bytemuck::Pod;

use super::allocate::Taken;
use super::free::disown;
use super::lane::BlockRef;
use crate::{Error, Result, Stream};

/// A shared owner of one block of device memory. The block is freed when the last clone is dropped,
/// which is safe on any thread and at any time.
///
/// The methods that take a stream tell the allocator about that use. They do not order work between
/// streams: use [`Stream::wait_for`] for that.
pub struct Buffer {
    /// `None` for zero bytes.
    block: Option<BlockRef>,
    address: u64,
    len: usize,
}

/// A reference to a [`Buffer`] that does not keep it alive. It never comes back to life, not even
/// when the address is allocated again.
#[derive(Clone)]
pub struct WeakBuffer(Option<(BlockRef, u64)>);

impl Buffer {
    #[inline]
    pub(super) fn new(taken: Option<Taken>, len: usize) -> Self {
        Self {
            block: taken.map(|(block, _)| block),
            address: taken.map_or(0, |(_, address)| address),
            len,
        }
    }

    /// The device address, or 0 for an empty buffer. Work that is given it belongs on the stream that
    /// the buffer was allocated on; for any other, use [`address_on`](Self::address_on).
    #[inline]
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The size that was asked for, in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes, and so no block.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The device address, for work that is about to be queued on `stream`.
    ///
    /// The bytes are then not reused until `stream` has passed the point at which the buffer is
    /// dropped. If `stream` is capturing into another pool, they stay until that graph has gone.
    #[inline]
    pub fn address_on(&self, stream: &Stream) -> Result<u64> {
        if let Some(block) = self.block
            && let Some(mut lane) = block.lane.lock()
        {
            lane.core.device.check_stream(stream)?;
            lane.note_use(block.slot, stream);
        }
        Ok(self.address)
    }

    /// A reference that does not keep the block alive.
    pub fn downgrade(&self) -> WeakBuffer {
        WeakBuffer(
            self.block
                .and_then(|block| Some((block, block.lane.lock()?.blocks[block.slot].serial))),
        )
    }

    /// Queues setting every byte to `byte`. This can be captured.
    pub fn fill(&self, stream: &Stream, byte: u8) -> Result<()> {
        self.fill_range(stream, 0..self.len, byte)
    }

    /// Like [`fill`](Self::fill), for the bytes at the offsets in `range`.
    pub fn fill_range(&self, stream: &Stream, range: Range<usize>, byte: u8) -> Result<()> {
        if range.start > range.end || range.end > self.len {
            return Err(Error::OutOfBounds { range, buffer: self.len });
        }
        let start = self.address_on(stream)?;
        if !range.is_empty() {
            stream.fill(start + range.start as u64..start + range.end as u64, byte)?;
        }
        Ok(())
    }

    /// Queues a copy from `source`, which must be as long. This can be captured.
    pub fn copy_from(&self, stream: &Stream, source: &Buffer) -> Result<()> {
        self.check_len(source.len)?;
        let from = source.address_on(stream)?;
        self.span_on(stream)?.map_or(Ok(()), |span| Ok(stream.copy(span, from)?))
    }

    /// Waits for `stream`, and copies in `values`, which must be as long. This cannot be captured.
    pub fn write<T: Pod>(&self, stream: &Stream, values: &[T]) -> Result<()> {
        self.check_len(size_of_val(values))?;
        stream.refuse_capture("write from host memory")?;
        self.span_on(stream)?
            .map_or(Ok(()), |span| Ok(stream.upload(span.start, bytemuck::cast_slice(values))?))
    }

    /// Waits for `stream`, and copies out the contents. This cannot be captured.
    pub fn read<T: Pod>(&self, stream: &Stream) -> Result<Vec<T>> {
        let count = self.len.checked_div(size_of::<T>()).unwrap_or(0);
        self.check_len(count * size_of::<T>())?;
        stream.refuse_capture("read into host memory")?;
        let mut values = bytemuck::zeroed_vec(count);
        if let Some(span) = self.span_on(stream)? {
            stream.download(bytemuck::cast_slice_mut(&mut values), span.start)?;
        }
        Ok(values)
    }

    fn span_on(&self, stream: &Stream) -> Result<Option<Range<u64>>> {
        let start = self.address_on(stream)?;
        Ok((!self.is_empty()).then(|| start..start + self.len as u64))
    }

    fn check_len(&self, other: usize) -> Result<()> {
        if other == self.len {
            Ok(())
        } else {
            Err(Error::SizeMismatch { buffer: self.len, other })
        }
    }
}

impl Clone for Buffer {
    fn clone(&self) -> Self {
        if let Some(block) = self.block
            && let Some(mut lane) = block.lane.lock()
        {
            lane.blocks[block.slot].owners += 1;
        }
        Self { ..*self }
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        if let Some(block) = self.block
            && let Some(lane) = block.lane.lock()
        {
            disown(lane, block.slot);
        }
    }
}

impl WeakBuffer {
    /// A new owner, if the block still has one. An empty buffer has no block, and never dies.
    pub fn upgrade(&self) -> Option<Buffer> {
        let Some((this, serial)) = self.0 else { return Some(Buffer::new(None, 0)) };
        let mut lane = this.lane.lock()?;
        let block = &mut lane.blocks[this.slot];
        (block.serial == serial && block.owners > 0).then(|| {
            block.owners += 1;
            Buffer::new(Some((this, block.address)), block.requested as usize)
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
