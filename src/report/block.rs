//! One block, and where it came from.

use std::fmt;
use std::panic::Location;

use super::Bytes;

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

impl fmt::Display for BlockInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { address, bytes, site, stack } = self;
        write!(
            f,
            "{} at {address:#x}, allocated at {}:{}",
            Bytes(*bytes),
            site.file(),
            site.line()
        )?;
        write_stack(f, stack)
    }
}

pub(super) fn write_stack(f: &mut fmt::Formatter<'_>, stack: &[Frame]) -> fmt::Result {
    stack.iter().try_for_each(|frame| write!(f, "\n      {frame}"))
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.function)?;
        let (Some(file), Some(line)) = (&self.file, self.line) else { return Ok(()) };
        let here = std::env::current_dir().unwrap_or_default();
        let file = std::path::Path::new(file);
        write!(f, " ({}:{line})", file.strip_prefix(here).unwrap_or(file).display())
    }
}
