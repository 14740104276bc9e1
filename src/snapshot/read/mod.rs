//! Reading snapshots, which may come from anywhere.
//!
//! `pickle` and `json` turn bytes into a `tree` of plain values, and `decode` turns that into
//! snapshots. Each step takes time and memory in proportion to the file, within the `limits`.

mod decode;
mod fields;
mod frames;
mod infer;
mod json;
mod kinds;
mod limits;
mod pickle;
mod tree;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use flate2::bufread::MultiGzDecoder;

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
    /// `input` may be compressed with gzip, and need not be buffered.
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
        let mut input = BufReader::new(&mut input as &mut dyn Read);
        let (tree, root) = match input.fill_buf()? {
            [0x1F, 0x8B, ..] => parse_gzip(MultiGzDecoder::new(input)),
            _ => within_limit(&mut input, parse),
        }?;
        tree.check_shape(root)?;
        decode::snapshots(&tree, root)
    }
}

type Input<'a> = BufReader<&'a mut dyn Read>;

/// Gives `work` no more of `input` than a file may have.
fn within_limit<T>(input: &mut dyn Read, work: fn(Input<'_>) -> Result<T>) -> Result<T> {
    let mut input = input.take(Snapshot::MAX_FILE_BYTES + 1);
    let result = work(BufReader::with_capacity(1 << 16, &mut input));
    limits::FILE_BYTES.check(Snapshot::MAX_FILE_BYTES + 1 - input.limit()).and(result)
}

fn parse_gzip(mut unpacked: impl Read) -> Result<(tree::Tree, tree::Value)> {
    // The checksum comes after the last value.
    let drain = |mut rest: Input<'_>| Ok(io::copy(&mut rest, &mut io::sink())?);
    let parsed = within_limit(&mut unpacked, parse);
    match parsed.and_then(|parsed| within_limit(&mut unpacked, drain).map(|_| parsed)) {
        Err(ReadError::Io(error)) if error.kind() == io::ErrorKind::UnexpectedEof => {
            Err(ReadError::Truncated)
        }
        other => other,
    }
}

fn parse(mut input: Input<'_>) -> Result<(tree::Tree, tree::Value)> {
    if input.fill_buf()?.starts_with("\u{FEFF}".as_bytes()) {
        input.consume(3);
    }
    let start = input.fill_buf()?;
    match (start, start.trim_ascii_start()) {
        ([opcode::PROTO, ..], _) => pickle::parse(input),
        (_, [b'{' | b'[', ..]) | ([_, ..], []) => json::parse(input),
        (_, start) => Err(invalid(kinds::by_first_bytes(start))),
    }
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
