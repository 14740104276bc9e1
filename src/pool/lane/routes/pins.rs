//! The outside blocks that a graph under capture has pinned so far.

use ahash::AHashMap;

use crate::device::CaptureId;
use crate::pool::lane::BlockRef;
use crate::pool::memory::Memory;
use crate::sync::{Mutex, rank};

/// Why a graph pins a block, from the weakest reason to the strongest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reason {
    /// The block was freed during the capture. A complete audit that does not find it lets it go.
    Freed,
    /// A word inside some struct points into the block. It may be padding.
    Possible,
    Used,
}

/// Pins belong to a capture and not to its route, because one scope can see several captures.
#[derive(Default)]
pub(super) struct Pins(Mutex<rank::RoutePins, AHashMap<(CaptureId, BlockRef), Reason>>);

impl Pins {
    /// A capture pins each block once, for the strongest reason that it has had.
    pub(super) fn add(
        &self,
        capture: CaptureId,
        block: BlockRef,
        memory: &mut Memory,
        reason: Reason,
    ) {
        let mut pins = self.0.lock();
        let known = pins.entry((capture, block)).or_insert_with(|| {
            memory.add_pin(block.slot);
            reason
        });
        *known = reason.max(*known);
    }

    pub(super) fn contains(&self, capture: CaptureId, block: BlockRef) -> bool {
        self.0.lock().contains_key(&(capture, block))
    }

    /// The caller must unpin each of these blocks in the end.
    pub(super) fn take(&self, capture: CaptureId) -> Vec<(BlockRef, Reason)> {
        let mut pins = self.0.lock();
        let taken = pins.extract_if(|&(owner, _), _| owner == capture);
        taken.map(|((_, block), reason)| (block, reason)).collect()
    }
}
