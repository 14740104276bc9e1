//! Writing snapshots. `layout` says what a file holds, and a [`Sink`] how each value is spelt.

mod json;
mod layout;
mod pickle;
mod shrink;

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::{FrameId, Snapshot, StackId};

/// How a snapshot is encoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// What PyTorch writes, and its tools open.
    Pickle,
    /// The same keys, with stacks referred to by number.
    Json,
}

impl Snapshot {
    /// Writes the snapshot to `out`, which need not be buffered.
    pub fn write(&self, format: Format, mut out: impl Write) -> io::Result<()> {
        match format {
            Format::Pickle => layout::write(self, pickle::Pickle::new(), &mut out),
            Format::Json => layout::write(self, json::Json::default(), &mut out),
        }
    }

    /// Writes a file that appears whole or not at all: JSON if `path` ends in `.json`, and otherwise
    /// a pickle. The folder must exist.
    ///
    /// A file that it replaces passes on its permissions. It refuses to replace a link, a pipe or a
    /// device; give those to [`write`](Self::write).
    pub fn save(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let path = path.as_ref();
        let is_json = path.extension().is_some_and(|end| end.eq_ignore_ascii_case("json"));
        let old = fs::symlink_metadata(path).ok();
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            let message = "something that is not a regular file has that name";
            return Err(io::Error::new(io::ErrorKind::AlreadyExists, message));
        }
        // The umask decides who may read it, as it does for any other new file.
        let file = tempfile::Builder::new()
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(path.parent().unwrap_or(path))?;
        old.map_or(Ok(()), |old| file.as_file().set_permissions(old.permissions()))?;
        self.write(if is_json { Format::Json } else { Format::Pickle }, file.as_file())?;
        file.as_file().sync_data()?;
        file.persist(path)?;
        Ok(())
    }
}

/// Encodes values into a buffer. In a dict, keys and values alternate.
trait Sink<'a> {
    /// The key under which a block or an event refers to its stack.
    const STACK_KEY: &'static str;

    fn open(&mut self, nest: Nest);
    fn close(&mut self);
    /// A key, or another of the format's few fixed strings.
    fn word(&mut self, word: &'static str);
    fn text(&mut self, text: &'a str);
    fn int(&mut self, int: u64);
    fn bool(&mut self, bool: bool);
    fn pair(&mut self, pair: (u64, u64));
    /// Makes the value that was just written known as `entry`.
    fn define(&mut self, entry: Entry);
    /// `entry` must have been defined.
    fn refer(&mut self, entry: Entry);
    /// What has been encoded and not yet taken away.
    fn buffer(&mut self) -> &mut Vec<u8>;
}

#[derive(Clone, Copy, PartialEq)]
enum Nest {
    List,
    Dict,
}

/// A value that is written once, in a table, and referred to from then on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Entry {
    Frame(FrameId),
    Stack(StackId),
}
