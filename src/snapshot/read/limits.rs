//! What the reader refuses. `docs/snapshots.md` lists the same figures.
//!
//! A gigabyte of PyTorch's holds about 14 million events, in 25 million objects and 250 million values.

use super::{ReadError, Result};

pub(super) const FILE_BYTES: Limit = Limit { most: 8 << 30, what: "bytes (8 GiB)" };
pub(super) const DEPTH: Limit = Limit { most: 64, what: "levels of nesting" };
pub(super) const STRING_BYTES: Limit = Limit { most: 16 << 20, what: "bytes in one string" };
pub(super) const OBJECTS: Limit = Limit { most: 1 << 27, what: "lists, dicts and strings" };
pub(super) const VALUES: Limit = Limit { most: 1 << 30, what: "values" };
/// Python puts values into their containers a thousand at a time.
pub(super) const LOOSE_VALUES: Limit = Limit { most: 1 << 24, what: "values outside containers" };
pub(super) const DEVICES: Limit = Limit { most: 256, what: "devices" };

// A pickle can name one value many times at two bytes each, so what it decodes to is limited too.
pub(super) const RECORDS: Limit = Limit { most: 1 << 27, what: "segments, blocks and events" };
pub(super) const NAME_BYTES: Limit = Limit { most: 256 << 20, what: "bytes of distinct names" };
pub(super) const EXPANSION: Limit =
    Limit { most: 32, what: "times its own size, once its shared references are followed" };

pub(super) struct Limit {
    pub(super) most: u64,
    what: &'static str,
}

impl Limit {
    pub(super) fn check(&self, count: u64) -> Result<()> {
        if count <= self.most { Ok(()) } else { Err(self.exceeded()) }
    }

    /// Adds `more` to `count`, and checks the sum.
    pub(super) fn charge(&self, count: &mut u64, more: usize) -> Result<()> {
        *count += more as u64;
        self.check(*count)
    }

    pub(super) fn exceeded(&self) -> ReadError {
        ReadError::OverLimit { what: self.what, limit: self.most }
    }
}
