//! The handle that changes a block's length.

use std::fmt;
use std::ops::Deref;

use super::engine::growable;
use super::memory::{GUARD, Request};
use crate::heap::MAX_LEN;
use crate::{Allocator, Buffer, Error, Result, Stream};

/// A buffer that grows and shrinks at a fixed address, and takes device memory only for its present length.
///
/// It derefs to a [`Buffer`] of that length. A clone or a view of that keeps the length that it was made with,
/// and is an [`Error::Shrunk`] to use while it reaches beyond the end. So is a graph.
///
/// ```
/// # let alloc = graphpool::Allocator::for_device(0)?;
/// # let stream = alloc.device().new_stream()?;
/// let mut cache = alloc.allocate_growable(4, 1 << 30, &stream)?;
/// cache.write(&stream, &[7u32])?;
/// let address = cache.address();
///
/// cache.resize(8, &stream)?;
/// cache.view(4..8)?.write(&stream, &[8u32])?;
/// assert_eq!((cache.address(), cache.read::<u32>(&stream)?), (address, vec![7, 8]));
/// # Ok::<(), graphpool::Error>(())
/// ```
pub struct GrowableBuffer {
    buffer: Buffer,
    max_len: usize,
    allocator: Allocator,
}

impl GrowableBuffer {
    #[track_caller]
    pub(super) fn new(
        allocator: &Allocator,
        len: usize,
        max_len: usize,
        stream: &Stream,
    ) -> Result<Self> {
        if max_len as u64 > MAX_LEN - GUARD {
            return Err(Error::AbsurdSize { bytes: max_len });
        }
        refuse_beyond(max_len, len)?;
        let request = Request::new(len);
        let taken = growable::allocate(allocator.core(), request, max_len as u64, stream)
            .map_err(|failure| allocator.announce(failure, request))?;
        Ok(Self { buffer: Buffer::new(Some(taken), len), max_len, allocator: allocator.clone() })
    }

    /// The most bytes that it can have.
    pub fn max_len(&self) -> usize {
        self.max_len
    }

    /// Makes it `len` bytes long. The address stays, and so do the contents of the bytes that remain.
    ///
    /// Growing does not wait for the device unless memory is short, and can be done in a capture. The new bytes
    /// are for work on `stream`, as those of an allocation are, and their contents are arbitrary.
    ///
    /// Shrinking waits for the streams and graphs that have used the buffer, and gives the pages beyond `len`
    /// back to the device. It is an [`Error::CannotShrink`] while something that graphpool cannot stop uses those.
    ///
    /// After an error, such as [`Error::OutOfMemory`], the buffer is as it was.
    #[track_caller]
    pub fn resize(&mut self, len: usize, stream: &Stream) -> Result<()> {
        refuse_beyond(self.max_len, len)?;
        let request = Request::new(len);
        if let Some(block) = self.buffer.block() {
            growable::resize(self.allocator.core(), block, request, stream)
                .map_err(|failure| self.allocator.announce(failure, request))?;
        }
        self.buffer.set_len(len);
        Ok(())
    }
}

fn refuse_beyond(max_len: usize, len: usize) -> Result<()> {
    if len > max_len { Err(Error::BeyondMaximum { len, max_len }) } else { Ok(()) }
}

impl Deref for GrowableBuffer {
    type Target = Buffer;

    fn deref(&self) -> &Buffer {
        &self.buffer
    }
}

impl fmt::Debug for GrowableBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "GrowableBuffer({} of {} bytes at {:#x})",
            self.len(),
            self.max_len,
            self.address()
        )
    }
}
