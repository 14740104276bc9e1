//! How much of a growable block a graph under capture uses.

use rangemap::RangeSet;

use crate::pool::lane::BlockUse;

#[derive(Clone, Default)]
pub(crate) struct Reach {
    /// The bytes of the uses that the capture was told of.
    announced: RangeSet<u64>,
    /// The graph has an address outside those, and so may use any byte.
    is_unbounded: bool,
    /// The furthest that the block reached before it shrank during the capture, or 0.
    former_end: u64,
}

impl Reach {
    pub(crate) fn note_use(&mut self, usage: BlockUse) {
        match usage.end() {
            Some(end) if end > usage.address => self.announced.insert(usage.address..end),
            _ => self.is_unbounded = true,
        }
    }

    /// Notes an address that the audit has found. One just after a view may be the start of the next part.
    pub(super) fn note_address(&mut self, address: u64) {
        self.is_unbounded |= !self.announced.contains(&address);
    }

    /// Notes that the block is shrinking from `end`.
    pub(crate) fn note_former_end(&mut self, end: u64) {
        self.former_end = self.former_end.max(end);
    }

    /// The address below which the graph's uses lie, for a block that now ends at `block_end`.
    pub(crate) fn end(&self, block_end: u64) -> u64 {
        let last = self.announced.last().filter(|_| !self.is_unbounded);
        last.map_or(block_end.max(self.former_end), |last| last.end)
    }
}
