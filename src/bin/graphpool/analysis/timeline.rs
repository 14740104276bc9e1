//! Each block's life, and the totals at each moment.
//!
//! A history may begin anywhere. A block that is freed without having been allocated, or that is
//! live at the end without either, was there from the start.

use std::ops::Range;

use ahash::AHashMap;
use graphpool::snapshot::{Action, BlockState, Event, PoolIndex, Snapshot, StackId};

/// The state after this many events. The reader's limits keep it within 32 bits.
pub type Moment = u32;

const FOREVER: Moment = Moment::MAX;

/// A block, from its allocation until its owner let it go.
pub struct Life {
    pub address: u64,
    /// As requested.
    pub bytes: u64,
    pub stream: u64,
    pub pool: Option<PoolIndex>,
    pub stack: StackId,
    /// When it is live. This starts at 0 if the block is older than the history.
    pub span: Range<Moment>,
}

pub struct Timeline {
    pub lives: Vec<Life>,
    /// Requested bytes, by moment.
    pub live: Vec<u64>,
    /// Reserved bytes, by moment.
    pub reserved: Vec<u64>,
}

impl Timeline {
    pub fn of(snapshot: &Snapshot) -> Self {
        let lives = lives(snapshot);
        // First each moment's change, which may wrap below zero, and then their running sum.
        let mut live = vec![0u64; snapshot.events.len() + 1];
        for Life { bytes, span, .. } in &lives {
            live[span.start as usize] = live[span.start as usize].wrapping_add(*bytes);
            if let Some(change) = live.get_mut(span.end as usize) {
                *change = change.wrapping_sub(*bytes);
            }
        }
        (1..live.len()).for_each(|at| live[at] = live[at].wrapping_add(live[at - 1]));

        let mut reserved = vec![super::reserved_bytes(snapshot); live.len()];
        for (before, event) in snapshot.events.iter().enumerate().rev() {
            let after = reserved[before + 1];
            reserved[before] = match event.action {
                Action::SegmentAlloc | Action::SegmentMap => after.saturating_sub(event.size),
                Action::SegmentFree | Action::SegmentUnmap => after + event.size,
                _ => after,
            };
        }
        Self { lives, live, reserved }
    }

    /// When the snapshot was taken.
    pub fn end(&self) -> Moment {
        self.live.len() as Moment - 1
    }

    /// The first of `moments` at which the most is live.
    pub fn peak(&self, moments: Range<Moment>) -> Moment {
        moments.rev().max_by_key(|&moment| self.live[moment as usize]).unwrap_or(0)
    }
}

fn lives(snapshot: &Snapshot) -> Vec<Life> {
    let life = |event: &Event, stack, span| {
        let Event { address, size: bytes, stream, pool, .. } = *event;
        Life { address, bytes, stream, pool, stack, span }
    };
    // If requests are recorded, a completion with none before it is of a block that had already died.
    let has_requests = snapshot.events.iter().any(|event| event.action == Action::FreeRequested);
    let mut lives = Vec::<Life>::new();
    // The latest life at each address.
    let mut tenants = AHashMap::new();
    for (moment, event) in (1..).zip(&snapshot.events) {
        let tenant = match event.action {
            Action::Alloc => {
                lives.push(life(event, event.stack, moment..FOREVER));
                tenants.insert(event.address, lives.len() - 1)
            }
            Action::FreeCompleted if has_requests => tenants.get(&event.address).copied(),
            Action::FreeRequested | Action::FreeCompleted => {
                Some(*tenants.entry(event.address).or_insert_with(|| {
                    // The event's stack is the free's, which says nothing of who allocated it.
                    lives.push(life(event, StackId::NONE, 0..FOREVER));
                    lives.len() - 1
                }))
            }
            _ => None,
        };
        if let Some(span) = tenant.map(|tenant| &mut lives[tenant].span) {
            span.end = span.end.min(moment);
        }
    }

    for (segment, block) in snapshot.blocks().filter(|(_, block)| block.state == BlockState::Live) {
        let (address, bytes, pool) = (block.address, block.requested, Some(segment.pool));
        match tenants.remove(&address).map(|tenant| &mut lives[tenant]) {
            Some(life) if life.span.end == FOREVER => {
                life.pool = pool;
                life.stack = if block.stack == StackId::NONE { life.stack } else { block.stack };
            }
            earlier => {
                let span = earlier.map_or(0, |life| life.span.end)..FOREVER;
                let (stream, stack) = (segment.stream, block.stack);
                lives.push(Life { address, bytes, stream, pool, stack, span });
            }
        }
    }
    // The segments have the last word on what is live at the end, if the file has them.
    if !snapshot.segments.is_empty() {
        let end = snapshot.events.len() as Moment;
        for tenant in tenants.into_values() {
            lives[tenant].span.end = lives[tenant].span.end.min(end);
        }
    }
    lives
}
