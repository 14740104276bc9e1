//! Lending a [`Buffer`](crate::Buffer)'s bytes as a bare address.
//!
//! An address does not say whose it is. Transient outputs overlay each other, so several loans and a raw
//! block can have the same one. A free therefore ends a loan before it ends a raw block, which is never too
//! early for either, and a capture keeps off what is lent.

use std::ops::Range;

use ahash::AHashMap;
use smallvec::SmallVec;

use super::block::Slot;
use super::free::disown;
use super::lane::LaneGuard;

/// By address.
#[derive(Default)]
pub(super) struct Loans(AHashMap<u64, Loan>);

#[derive(Default)]
struct Loan {
    /// How many frees are still to come.
    count: u64,
    /// The blocks that it owns, each with the end of what was lent. The last is the one whose contents are
    /// there now. Any before it reach further, and are kept so that their bytes stay mapped.
    blocks: SmallVec<[(Slot, u64); 1]>,
}

impl Loans {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The block that was last lent at `address`.
    #[inline]
    pub(super) fn at(&self, address: u64) -> Option<Slot> {
        self.0.get(&address)?.blocks.last().map(|&(slot, _)| slot)
    }

    pub(super) fn spans(&self) -> impl Iterator<Item = Range<u64>> {
        self.0
            .iter()
            .flat_map(|(&address, loan)| loan.blocks.iter().map(move |&(_, end)| address..end))
    }
}

/// Lends `span` of the block at `slot`.
pub(super) fn begin(mut lane: LaneGuard, slot: Slot, span: Range<u64>) {
    lane.blocks[slot].owners += 1;
    let loan = lane.loans.0.entry(span.start).or_default();
    let further = loan.blocks.partition_point(|&(_, end)| end > span.end);
    let covered: SmallVec<[_; 1]> = loan.blocks.drain(further..).collect();
    loan.blocks.push((slot, span.end));
    loan.count += 1;
    disown_all(lane, covered);
}

/// Ends one of the loans at `address`.
pub(super) fn end(mut lane: LaneGuard, address: u64) {
    let Some(loan) = lane.loans.0.get_mut(&address) else { return };
    loan.count -= 1;
    if loan.count == 0 {
        let blocks = std::mem::take(&mut loan.blocks);
        lane.loans.0.remove(&address);
        disown_all(lane, blocks);
    }
}

fn disown_all(lane: LaneGuard, blocks: impl IntoIterator<Item = (Slot, u64)>) {
    let (this, mut held) = (lane.this, Some(lane));
    for (slot, _) in blocks {
        held.take().or_else(|| this.lock()).into_iter().for_each(|lane| disown(lane, slot));
    }
}
