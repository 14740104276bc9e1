//! One block, and where it came from.

use std::cmp::Reverse;
use std::fmt;
use std::panic::Location;

use ahash::AHashMap;

use super::{Bytes, Frame, list, own_source};

/// A list of blocks shows about this many frames in all, so that it fits a screen.
const SHOWN_FRAMES: usize = 12;

/// A block, as a report describes it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BlockInfo {
    /// Its first byte.
    pub address: u64,
    /// The size that was asked for.
    pub bytes: u64,
    /// The call that allocated it.
    pub site: &'static Location<'static>,
    /// The calls that led there, innermost first. A block has one if it was allocated in a capture, or
    /// at [`Checks::Full`](crate::Checks::Full).
    pub stack: Vec<Frame>,
}

impl BlockInfo {
    /// The file and the line of the code that asked for it. That is its [`site`](Self::site), unless it came
    /// through the hook or the C ABI: then it is the first place in its stack that is in the user's own
    /// source, or failing that, outside cudarc and candle.
    pub fn place(&self) -> (&str, u32) {
        let user = own_source(self.site).and_then(|_| Frame::of_user(&self.stack));
        user.and_then(|frame| Some((frame.path()?, frame.line?)))
            .unwrap_or((self.site.file(), self.site.line()))
    }

    fn is_hooked(&self) -> bool {
        own_source(self.site).is_some_and(|file| file.starts_with("interop/hook/"))
    }

    /// The frames that a report shows.
    fn frames(&self) -> Vec<&Frame> {
        if self.is_hooked() { Frame::landmarks(&self.stack) } else { self.stack.iter().collect() }
    }

    /// Writes where it was allocated, with at most `most` frames.
    fn write_origin(&self, f: &mut fmt::Formatter<'_>, most: usize) -> fmt::Result {
        match self.place() {
            (file, _) if self.is_hooked() && file == self.site.file() => {
                f.write_str("allocated through cudarc")?
            }
            (file, line) => write!(f, "allocated at {file}:{line}")?,
        }
        self.frames().iter().take(most).try_for_each(|frame| write!(f, "\n      {frame}"))
    }
}

impl fmt::Display for BlockInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {:#x}, ", Bytes(self.bytes), self.address)?;
        self.write_origin(f, usize::MAX)
    }
}

pub(super) fn write_stack(f: &mut fmt::Formatter<'_>, stack: &[Frame]) -> fmt::Result {
    stack.iter().try_for_each(|frame| write!(f, "\n      {frame}"))
}

/// Blocks that were allocated by the same code.
struct Alike<'a> {
    first: &'a BlockInfo,
    count: usize,
    bytes: u64,
    shown_frames: usize,
}

impl fmt::Display for Alike<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { first, count, bytes, shown_frames } = *self;
        match count {
            1 => write!(f, "{} at {:#x}, ", Bytes(bytes), first.address)?,
            _ => write!(f, "{} in {count} blocks, ", Bytes(bytes))?,
        }
        first.write_origin(f, shown_frames)
    }
}

/// Lists `blocks` with one entry for each piece of code that has allocated some, largest first.
pub(super) fn list_blocks(f: &mut fmt::Formatter<'_>, blocks: &[BlockInfo]) -> fmt::Result {
    let mut by_origin = AHashMap::new();
    for block in blocks {
        let origin = (block.place(), block.frames().into_iter().take(3).collect::<Vec<_>>());
        let new = Alike { first: block, count: 0, bytes: 0, shown_frames: 0 };
        let alike = by_origin.entry(origin).or_insert(new);
        alike.count += 1;
        alike.bytes += block.bytes;
    }
    let mut entries: Vec<_> = by_origin.into_values().collect();
    entries.sort_by_key(|alike| (Reverse(alike.bytes), alike.first.address));
    let shown_frames = (SHOWN_FRAMES / entries.len().max(1)).max(1);
    entries.iter_mut().for_each(|alike| alike.shown_frames = shown_frames);
    list(f, &entries)
}
