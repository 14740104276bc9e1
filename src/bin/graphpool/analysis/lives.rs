//! Each block's life, from a history that may begin anywhere and may have skipped any action.
//!
//! Two blocks never have the same bytes at once, and none lies outside a segment. So where an allocation or a free
//! has not been recorded, a block gets the longest life that those two rules allow.

use std::num::NonZeroU32;
use std::ops::Range;

use graphpool::snapshot::{Action, BlockState, Event, PoolIndex, Snapshot, StackId};
use rangemap::RangeMap;

use super::Moment;

const FOREVER: Moment = Moment::MAX;

/// A block, from its allocation until its owner let it go.
pub struct Life {
    pub address: u64,
    /// As requested.
    pub bytes: u64,
    pub stream: u64,
    pub pool: Option<PoolIndex>,
    pub stack: StackId,
    /// The user's latest text for it, as in [`Event::note`].
    pub note: Option<NonZeroU32>,
    /// When it is live. This starts at 0 if the block may be older than the history.
    pub span: Range<Moment>,
    /// From the end of `span` until this, it has waited for a stream or a pin.
    pub pending_until: Moment,
    /// Whether an event has its allocation, and whether one has its free. If not, `span` is only a bound.
    pub is_start_recorded: bool,
    pub is_end_recorded: bool,
}

impl Life {
    /// Whether the history has run through its allocation, and not recorded that.
    pub fn lacks_start(&self) -> bool {
        !self.is_start_recorded && self.span.start > 0
    }

    pub fn lacks_end(&self) -> bool {
        !self.is_end_recorded && self.span.end != FOREVER
    }
}

/// What has last happened to some bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Latest {
    /// They have gone to the life with this index.
    Tenant(usize),
    /// They have been reserved or released.
    Vacated(Moment),
}

#[derive(Default)]
struct Lives {
    all: Vec<Life>,
    latest: RangeMap<u64, Latest>,
}

pub fn lives(snapshot: &Snapshot) -> Vec<Life> {
    // If requests are recorded, a completion with none before it is of a block that had already died.
    let has_requests = snapshot.events.iter().any(|event| event.action == Action::FreeRequested);
    let mut lives = Lives::default();
    for (moment, event) in (1..).zip(&snapshot.events) {
        lives.follow(event, moment, has_requests);
    }
    // The segments have the last word on what is live at the end. Only a file that has none at all, and has not
    // recorded their release, is taken to have left them out.
    let is_release =
        |event: &Event| matches!(event.action, Action::SegmentFree | Action::SegmentUnmap);
    if !snapshot.segments.is_empty() || snapshot.events.iter().any(is_release) {
        lives.reconcile(snapshot);
    }
    lives.all
}

impl Lives {
    fn follow(&mut self, event: &Event, moment: Moment, has_requests: bool) {
        let tenant = self.tenant_at(event.address);
        let live = tenant.filter(|&index| self.all[index].span.end == FOREVER);
        match event.action {
            Action::Alloc => {
                self.hand_over(event, moment, Latest::Tenant(self.all.len()));
                self.all.push(Life { is_start_recorded: true, ..new_life(event, moment) });
            }
            Action::FreeCompleted if has_requests && live.is_none() => {
                tenant.into_iter().for_each(|index| self.all[index].pending_until = moment);
            }
            Action::FreeRequested | Action::FreeCompleted => {
                // The event's stack is the free's, which says nothing of who allocated the block.
                let mut unseen = *event;
                (unseen.stack, unseen.note) = (StackId::NONE, None);
                let index = live.unwrap_or_else(|| self.add_unseen(&unseen, moment - 1));
                (self.all[index].span.end, self.all[index].is_end_recorded) = (moment, true);
            }
            Action::Annotate => {
                let mut unseen = *event;
                unseen.stack = StackId::NONE;
                let index = live.unwrap_or_else(|| self.add_unseen(&unseen, moment));
                self.all[index].note = event.note;
            }
            Action::SegmentAlloc
            | Action::SegmentMap
            | Action::SegmentFree
            | Action::SegmentUnmap => {
                self.hand_over(event, moment, Latest::Vacated(moment));
            }
            _ => {}
        }
    }

    /// Makes the lives agree with the blocks of the snapshot.
    fn reconcile(&mut self, snapshot: &Snapshot) {
        let end = snapshot.events.len() as Moment;
        let mut survivors = vec![false; self.all.len()];
        for (segment, block) in snapshot.blocks() {
            let tenant = self.tenant_at(block.address);
            let live = tenant.filter(|&index| self.all[index].span.end == FOREVER);
            match (block.state, live.filter(|&index| self.all[index].bytes <= block.size)) {
                (BlockState::Live, Some(index)) => {
                    let life = &mut self.all[index];
                    (life.pool, life.bytes, survivors[index]) =
                        (Some(segment.pool), block.requested, true);
                    life.stack =
                        if block.stack == StackId::NONE { life.stack } else { block.stack };
                }
                (BlockState::Live, None) => {
                    let mut unseen = Event::default();
                    (unseen.address, unseen.size, unseen.stack) =
                        (block.address, block.requested, block.stack);
                    (unseen.stream, unseen.pool) = (segment.stream, Some(segment.pool));
                    self.add_unseen(&unseen, end);
                    survivors.push(true);
                }
                (BlockState::Pending, _) => {
                    tenant.into_iter().for_each(|index| self.all[index].pending_until = FOREVER);
                }
                _ => {}
            }
        }
        for (life, _) in self.all.iter_mut().zip(survivors).filter(|(_, survives)| !survives) {
            life.span.end = life.span.end.min(end);
        }
    }

    /// The latest life that starts at `address`, unless its first byte has changed hands since.
    fn tenant_at(&self, address: u64) -> Option<usize> {
        match *self.latest.get(&address)? {
            Latest::Tenant(index) if self.all[index].address == address => Some(index),
            _ => None,
        }
    }

    /// Adds a block that was live at `moment`, and whose allocation no event has. Returns its index.
    fn add_unseen(&mut self, block: &Event, moment: Moment) -> usize {
        let start = self.hand_over(block, moment, Latest::Tenant(self.all.len()));
        self.all.push(new_life(block, start));
        self.all.len() - 1
    }

    /// Ends, by `moment`, every life that has some of the bytes of `event`. Returns when they all became vacant.
    fn hand_over(&mut self, event: &Event, moment: Moment, next: Latest) -> Moment {
        let start = event.address.min(u64::MAX - 1);
        let bytes = super::addresses(start, event.size.max(1));
        let vacate = |(_, latest): (_, &Latest)| match *latest {
            Latest::Vacated(moment) => moment,
            Latest::Tenant(index) => {
                let life = &mut self.all[index];
                life.span.end = life.span.end.min(moment);
                life.span.end.max(life.pending_until.min(moment))
            }
        };
        let vacant_from = self.latest.overlapping(&bytes).map(vacate).max();
        self.latest.insert(bytes, next);
        vacant_from.unwrap_or(0).min(moment)
    }
}

fn new_life(event: &Event, start: Moment) -> Life {
    let Event { address, size: bytes, stream, pool, stack, note, .. } = *event;
    let span = start..FOREVER;
    Life {
        address,
        bytes,
        stream,
        pool,
        stack,
        note,
        span,
        pending_until: 0,
        is_start_recorded: false,
        is_end_recorded: false,
    }
}
