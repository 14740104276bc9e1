//! Reading snapshots, which may come from anywhere.
//!
//! `pickle` and `json` turn bytes into a `tree` of plain values, and `decode` turns that into
//! snapshots. Each step takes time and memory in proportion to the file, within the `limits`.

mod decode;
mod fields;
mod frames;
mod infer;
mod json;
mod limits;
mod pickle;
mod tree;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::{Snapshot, opcode};

/// Why a file is not a snapshot that can be read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReadError {
    /// The file could not be read.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// It ends too early.
    #[error("the file is truncated: it ends in the middle of the snapshot")]
    Truncated,
    /// A list or a dict in it contains itself.
    #[error("the file is cyclic: a list or a dict contains itself")]
    Cyclic,
    /// It is a pickle of more than plain data.
    #[error(
        "byte {offset}: the pickle calls Python code, which a snapshot never does; none was run"
    )]
    #[non_exhaustive]
    Code {
        /// Where the first such opcode is.
        offset: u64,
    },
    /// It is beyond one of the reader's limits.
    #[error("the file is over the limit of {limit} {what}")]
    #[non_exhaustive]
    OverLimit {
        /// What there is too much of.
        what: &'static str,
        /// The most that is accepted.
        limit: u64,
    },
    /// It describes this many devices, where one was expected.
    #[error("the file describes {0} devices: read it with `Snapshot::read_devices`")]
    SeveralDevices(usize),
    /// It is not a snapshot, or a damaged one. The text says where and why.
    #[error("{0}")]
    Invalid(String),
}

type Result<T> = std::result::Result<T, ReadError>;

impl Snapshot {
    /// The size of the largest file that can be read.
    pub const MAX_FILE_BYTES: u64 = limits::FILE_BYTES.most;

    /// Reads a pickle or JSON, ours or PyTorch's, that describes one device. Nothing in it is run.
    /// `input` need not be buffered.
    pub fn read(input: impl Read) -> Result<Self> {
        let devices = <[_; 1]>::try_from(Self::read_devices(input)?);
        devices.map(|[only]| only).map_err(|devices| ReadError::SeveralDevices(devices.len()))
    }

    /// Like [`read`](Self::read), from the file at `path`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let file = File::open(path)?;
        Self::screen(&file)?;
        Self::read(file)
    }

    /// Refuses at once a file whose size or last bytes show that a long read would fail.
    /// [`open`](Self::open) does this itself.
    pub fn screen(file: &File) -> Result<()> {
        let length = file.metadata()?.len();
        limits::FILE_BYTES.check(length)?;
        // Reading a short file is quick too, and gives a more exact cause.
        if length < 16 << 20 {
            return Ok(());
        }
        let (mut first, mut tail) = ([0], [0; 256]);
        file.read_exact_at(&mut first, 0)?;
        file.read_exact_at(&mut tail, length - 256)?;
        let end = match first {
            [opcode::PROTO] => opcode::STOP,
            [b'{'] => b'}',
            _ => return Ok(()),
        };
        let is_whole = tail.trim_ascii_end().last().is_none_or(|&last| last == end);
        if is_whole { Ok(()) } else { Err(ReadError::Truncated) }
    }

    /// Like [`read`](Self::read), for a file of PyTorch's that may describe several devices. Returns
    /// those that have memory or history, in order, and always at least one.
    pub fn read_devices(mut input: impl Read) -> Result<Vec<Self>> {
        let mut input = (&mut input as &mut dyn Read).take(Self::MAX_FILE_BYTES + 1);
        let tree = parse(BufReader::with_capacity(1 << 16, &mut input));
        limits::FILE_BYTES.check(Self::MAX_FILE_BYTES + 1 - input.limit())?;
        let (tree, root) = tree?;
        tree.check_shape(root)?;
        decode::snapshots(&tree, root)
    }
}

fn parse(mut input: BufReader<impl Read>) -> Result<(tree::Tree, tree::Value)> {
    if input.fill_buf()?.starts_with("\u{FEFF}".as_bytes()) {
        input.consume(3);
    }
    let what = match input.fill_buf()? {
        [opcode::PROTO, ..] => return pickle::parse(input),
        [b'{' | b'[' | b' ' | b'\t' | b'\r' | b'\n', ..] => return json::parse(input),
        [] => "the file is empty",
        [0x1F, 0x8B, ..] | [b'P', b'K', ..] | [0x28, 0xB5, 0x2F, 0xFD, ..] => {
            "the file is compressed: unpack it first"
        }
        [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..] => "the file is UTF-16 text: JSON must be UTF-8",
        _ => "not a snapshot: expected a pickle of protocol 2 or later, or JSON",
    };
    Err(invalid(what))
}

fn invalid(cause: impl Into<String>) -> ReadError {
    ReadError::Invalid(cause.into())
}

impl ReadError {
    /// Says where in the file an invalid value is.
    fn at(self, place: std::fmt::Arguments<'_>) -> Self {
        match self {
            Self::Invalid(cause) => Self::Invalid(format!("{place}: {cause}")),
            other => other,
        }
    }
}
