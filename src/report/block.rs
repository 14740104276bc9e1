//! One block, and where it came from.

use std::fmt;
use std::panic::Location;
use std::path::Path;

use super::{Bytes, own_source};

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

/// One call in a stack.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Frame {
    /// The function's name, or its address if the program has been stripped.
    pub function: String,
    /// The source file, if the program has debug information.
    pub file: Option<String>,
    /// The line in that file.
    pub line: Option<u32>,
}

impl BlockInfo {
    /// The file and the line of the code that asked for it. That is its [`site`](Self::site), unless it came
    /// through the hook or the C ABI: then it is the first place in its stack that is not in cudarc or candle.
    pub fn place(&self) -> (&str, u32) {
        let user = own_source(self.site).and_then(|_| Frame::of_user(&self.stack));
        user.and_then(|frame| Some((frame.path()?, frame.line?)))
            .unwrap_or((self.site.file(), self.site.line()))
    }
}

impl Frame {
    /// The innermost frame that is not a framework's.
    pub(super) fn of_user(stack: &[Self]) -> Option<&Self> {
        stack.iter().find(|frame| {
            let function = frame.function.trim_start_matches(['<', '&']);
            // An inlined function may have a bare name, so its file has to speak for it.
            let in_file = |folder| frame.file.as_ref().is_some_and(|file| file.contains(folder));
            !["cudarc::", "candle_core::", "candle_nn::", "graphpool_", "cuMem"]
                .iter()
                .any(|name| function.starts_with(name))
                && !function.contains(" as candle_core::")
                && !["/cudarc-", "/candle-core", "/candle-nn"].into_iter().any(in_file)
        })
    }

    /// Its file, relative to the current folder if it is in there.
    fn path(&self) -> Option<&str> {
        let (file, here) = (self.file.as_deref()?, std::env::current_dir().unwrap_or_default());
        Some(Path::new(file).strip_prefix(here).ok().and_then(Path::to_str).unwrap_or(file))
    }
}

impl fmt::Display for BlockInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (file, line) = self.place();
        write!(f, "{} at {:#x}, allocated at {file}:{line}", Bytes(self.bytes), self.address)?;
        write_stack(f, &self.stack)
    }
}

pub(super) fn write_stack(f: &mut fmt::Formatter<'_>, stack: &[Frame]) -> fmt::Result {
    stack.iter().try_for_each(|frame| write!(f, "\n      {frame}"))
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.function)?;
        self.path().zip(self.line).map_or(Ok(()), |(file, line)| write!(f, " ({file}:{line})"))
    }
}
