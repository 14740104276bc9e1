//! The text format for recorded allocations, which `graphpool replay` and the benchmarks read.
//!
//! ```text
//! capture POOL             a capture into private pool POOL begins
//! alloc ID BYTES STREAM    a block is allocated
//! free ID                  it is freed
//! end                      the capture ends; what it allocated and left live are its outputs
//! ```
//!
//! Each field is a decimal number, and `#` starts a comment. Line endings, a byte-order mark,
//! blank lines, the kind and amount of white space, and letter case make no difference.

use ahash::AHashMap;

use crate::heap::MAX_LEN;
use crate::report::Bytes;

/// A trace in which every block is allocated once, freed at most once, and every capture ends.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Trace {
    /// The calls in order, each with its line number.
    pub calls: Vec<(usize, Call)>,
    /// The `ID` of each block, in order of allocation.
    pub blocks: Vec<u64>,
    /// The `STREAM` of each stream, in order of first use.
    pub streams: Vec<u64>,
    /// The `POOL` of each pool, in order of first use.
    pub pools: Vec<u64>,
}

/// One line of a [`Trace`]. Blocks, streams and pools are indices into the trace's lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Call {
    /// A capture begins.
    Capture {
        /// The pool that it goes into.
        pool: usize,
    },
    /// A block is allocated.
    Alloc {
        /// The new block.
        block: usize,
        /// Its size.
        bytes: usize,
        /// The stream that it is allocated on.
        stream: usize,
    },
    /// A block is freed.
    Free {
        /// The block.
        block: usize,
    },
    /// The capture ends.
    End,
}

/// The first bad line of a trace.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {cause}")]
#[non_exhaustive]
pub struct TraceError {
    /// Its number, counted from 1.
    pub line: usize,
    /// What is wrong with it.
    pub cause: String,
}

impl Trace {
    /// Reads a trace from UTF-8, or from UTF-16 with a byte-order mark.
    pub fn parse(bytes: &[u8]) -> Result<Self, TraceError> {
        let mut reader = Reader::default();
        // A byte-order mark overrides UTF-8. Bytes that are not text become U+FFFD, which is
        // harmless in a comment and an error elsewhere.
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        let lines = text.lines().flat_map(|line| line.trim_end_matches('\r').split('\r'));
        for (line, text) in (1..).zip(lines) {
            reader.read(line, text).map_err(|cause| TraceError { line, cause })?;
        }
        match reader.capture_line {
            Some(line) => Err(TraceError { line, cause: "this capture has no `end`".to_owned() }),
            None => Ok(reader.trace),
        }
    }
}

#[derive(Default)]
struct Reader {
    trace: Trace,
    blocks: AHashMap<u64, Life>,
    streams: AHashMap<u64, usize>,
    pools: AHashMap<u64, usize>,
    /// The line on which the open capture began.
    capture_line: Option<usize>,
}

struct Life {
    block: usize,
    allocated: usize,
    freed: Option<usize>,
}

impl Reader {
    fn read(&mut self, line: usize, text: &str) -> Result<(), String> {
        let code = text.split('#').next().unwrap_or_default();
        // Files that were joined end to end have a byte-order mark at each seam.
        let mut words = code.trim_start_matches('\u{FEFF}').split_whitespace();
        let Some(verb) = words.next() else { return Ok(()) };
        let call = match verb.to_ascii_lowercase().as_str() {
            "alloc" => self.alloc(line, fields("alloc", ["ID", "BYTES", "STREAM"], words)?),
            "free" => self.free(line, fields("free", ["ID"], words)?),
            "capture" => self.capture(line, fields("capture", ["POOL"], words)?),
            "end" => self.end(fields("end", [], words)?),
            _ => {
                Err(format!("expected `alloc`, `free`, `capture` or `end`, found {}", quote(verb)))
            }
        }?;
        self.trace.calls.push((line, call));
        Ok(())
    }

    fn alloc(&mut self, line: usize, [id, bytes, stream]: [u64; 3]) -> Result<Call, String> {
        if bytes > MAX_LEN {
            return Err(format!(
                "{bytes} bytes is more than any device can address ({})",
                Bytes(MAX_LEN)
            ));
        }
        let block = self.trace.blocks.len();
        if let Some(earlier) = self.blocks.insert(id, Life { block, allocated: line, freed: None })
        {
            return Err(format!("block {id} was already allocated on line {}", earlier.allocated));
        }
        self.trace.blocks.push(id);
        let stream = intern(&mut self.streams, &mut self.trace.streams, stream);
        Ok(Call::Alloc { block, bytes: bytes as usize, stream })
    }

    fn free(&mut self, line: usize, [id]: [u64; 1]) -> Result<Call, String> {
        let life =
            self.blocks.get_mut(&id).ok_or_else(|| format!("block {id} was never allocated"))?;
        match life.freed.replace(line) {
            Some(earlier) => Err(format!("block {id} was already freed on line {earlier}")),
            None => Ok(Call::Free { block: life.block }),
        }
    }

    fn capture(&mut self, line: usize, [pool]: [u64; 1]) -> Result<Call, String> {
        match self.capture_line.replace(line) {
            Some(open) => Err(format!("the capture that began on line {open} has not ended")),
            None => {
                Ok(Call::Capture { pool: intern(&mut self.pools, &mut self.trace.pools, pool) })
            }
        }
    }

    fn end(&mut self, []: [u64; 0]) -> Result<Call, String> {
        self.capture_line
            .take()
            .map(|_| Call::End)
            .ok_or_else(|| "`end` with no capture open".to_owned())
    }
}

/// Reads exactly one number for each of `names`.
fn fields<'a, const N: usize>(
    verb: &str,
    names: [&str; N],
    mut words: impl Iterator<Item = &'a str>,
) -> Result<[u64; N], String> {
    let usage = || format!("expected `{}`", [&[verb], &names[..]].concat().join(" "));
    let mut values = [0; N];
    for (value, name) in values.iter_mut().zip(names) {
        let word = words.next().ok_or_else(|| format!("{name} is missing: {}", usage()))?;
        *value = word.parse().map_err(|error: std::num::ParseIntError| match error.kind() {
            std::num::IntErrorKind::PosOverflow => format!("{name} is too large: {}", quote(word)),
            _ => format!(
                "{name} must be a whole number, 0 or more, in plain digits; found {}",
                quote(word)
            ),
        })?;
    }
    words
        .next()
        .map_or(Ok(values), |extra| Err(format!("unexpected {}: {}", quote(extra), usage())))
}

fn intern(indices: &mut AHashMap<u64, usize>, list: &mut Vec<u64>, name: u64) -> usize {
    *indices.entry(name).or_insert_with(|| {
        list.push(name);
        list.len() - 1
    })
}

/// A word from the file, made short and safe to print.
fn quote(word: &str) -> String {
    let start: String = word.chars().take(24).collect();
    format!("{start:?}{}", if start.len() < word.len() { "..." } else { "" })
}
