//! Size classes, and which of them hold a free span.

use super::{ALIGN, MAX_LEN, NodeId};

/// Each power of two is cut into 64 bins, so two lengths in one bin differ by under 1.6%.
const ROW_BITS: u32 = 6;
const ROW_LEN: usize = 1 << ROW_BITS;
const ROWS: usize = LAST / ROW_LEN + 1;

/// A bin above those of all lengths, so that a search comes to it last.
pub(super) const LAST: usize = bin_of(MAX_LEN) + 1;

/// The bin that files a free span of `len` bytes. Never decreases as `len` grows.
#[inline]
pub(super) const fn bin_of(len: u64) -> usize {
    let units = len / ALIGN;
    let shift = (units | 1).ilog2().saturating_sub(ROW_BITS);
    ((shift as usize) << ROW_BITS) + (units >> shift) as usize
}

/// The first node of each bin's list, under a two-level bitmap.
///
/// ```text
/// bit b of columns[r] = heads[64 r + b] is not NONE
/// bit r of rows       = columns[r] is not 0
/// ```
pub(super) struct Bins {
    rows: u64,
    columns: [u64; ROWS],
    heads: Box<[NodeId; ROWS * ROW_LEN]>,
}

impl Bins {
    pub(super) fn new() -> Self {
        Self { rows: 0, columns: [0; ROWS], heads: Box::new([NodeId::NONE; ROWS * ROW_LEN]) }
    }

    #[inline]
    pub(super) fn head(&self, bin: usize) -> NodeId {
        self.heads[bin]
    }

    /// Makes `node` the head of `bin`, and returns the head before it.
    #[inline]
    pub(super) fn push(&mut self, bin: usize, node: NodeId) -> NodeId {
        self.columns[bin / ROW_LEN] |= 1 << (bin % ROW_LEN);
        self.rows |= 1 << (bin / ROW_LEN);
        std::mem::replace(&mut self.heads[bin], node)
    }

    /// Replaces the head of `bin` by its successor, `next`.
    #[inline(always)]
    pub(super) fn pop(&mut self, bin: usize, next: NodeId) {
        self.heads[bin] = next;
        let row = bin / ROW_LEN;
        self.columns[row] &= !(u64::from(next == NodeId::NONE) << (bin % ROW_LEN));
        self.rows &= !(u64::from(self.columns[row] == 0) << row);
    }

    /// The lowest bin above `bin` that is not empty.
    #[inline]
    pub(super) fn above(&self, bin: usize) -> Option<usize> {
        let mut row = bin / ROW_LEN;
        let mut columns = self.columns[row] & (!1 << (bin % ROW_LEN));
        if columns == 0 {
            // With no row left this indexes past the end, which ends the search.
            row = (self.rows & (!1 << row)).trailing_zeros() as usize;
            columns = *self.columns.get(row)?;
        }
        Some(row * ROW_LEN + columns.trailing_zeros() as usize)
    }
}
