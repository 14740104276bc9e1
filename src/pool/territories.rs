//! Keeping streams apart in a pool that takes [scopes](super::filters).
//!
//! A framework reports none of its events or replays, and its programs rely on PyTorch's rule: bytes are only ever
//! reused on the stream that first had them. So they become that stream's *territory*. An allocation that runs
//! into another's *parks* that span, and looks again.

use rangemap::RangeMap;

use super::arena::Arena;
use super::block::{Request, Slot};
use crate::device::StreamKey;

#[derive(Default)]
pub(super) struct Territories {
    owners: RangeMap<u64, StreamKey>,
    parked: Vec<(StreamKey, Slot)>,
}

impl Territories {
    /// Takes a span that no other stream has ever had.
    pub(super) fn allocate(
        &mut self,
        arenas: &mut [Arena; 2],
        request: Request,
        stream: StreamKey,
    ) -> Option<Slot> {
        for (_, slot) in self.parked.extract_if(.., |(owner, _)| *owner == stream) {
            arenas[slot.arena()].heap.free(slot.node());
        }
        let (arena, len) = (request.arena(), request.len());
        let heap = &mut arenas[arena].heap;
        loop {
            let node = heap.find(len)?;
            let free = heap.span(node);
            let wanted = free.start..free.start + len;
            let foreign = self.owners.overlapping(&wanted).find(|&(_, &owner)| owner != stream);
            let Some((span, &owner)) = foreign else {
                self.owners.insert(wanted.clone(), stream);
                return Some(Slot::new(arena, heap.allocate_at(node, wanted)));
            };
            let span = span.start.max(free.start)..span.end.min(free.end);
            self.parked.push((owner, Slot::new(arena, heap.allocate_at(node, span))));
        }
    }

    /// The spans to return to their heaps when a scope ends.
    pub(super) fn take_parked(&mut self) -> Vec<Slot> {
        self.parked.drain(..).map(|(_, slot)| slot).collect()
    }

    /// All that has ever been handed out.
    pub(super) fn footprint(&self) -> impl Iterator<Item = std::ops::Range<u64>> {
        self.owners.iter().map(|(span, _)| span.clone())
    }
}
