//! The blocks that the page can show: those of the history, and those that only the snapshot's segments tell of.

use std::num::NonZeroU32;
use std::ops::Range;

use ahash::AHashSet;
use graphpool::snapshot::{BlockState, PoolIndex, Snapshot, StackId};

use super::samples::Samples;
use crate::analysis::{Life, Moment, Timeline};

/// A graph or another process keeps it at the end. `device.js` has the same flags.
const PINNED: u64 = 1;
/// It is free, but a graph uses its bytes.
const GRAPH_HELD: u64 = 2;
/// The history has skipped its allocation.
const LACKS_START: u64 = 4;

pub struct Block {
    pub address: u64,
    pub bytes: u64,
    pub pool: Option<PoolIndex>,
    pub stream: u64,
    pub stack: StackId,
    pub note: Option<NonZeroU32>,
    pub flags: u64,
    /// The samples at which it is live. From their end until `gone`, it is held all the same.
    pub live: Range<u64>,
    pub gone: u64,
    /// The numbers of the events that allocated it and freed it, or 0 where there is none.
    pub events: [Moment; 2],
}

pub fn blocks(snapshot: &Snapshot, timeline: &Timeline, samples: &Samples) -> Vec<Block> {
    let pinned = snapshot.blocks().filter(|(_, block)| block.pinned);
    let pinned: AHashSet<_> = pinned.map(|(_, block)| block.address).collect();
    let end = timeline.end();

    let mut at_the_end = AHashSet::new();
    let mut of_life = |life: &Life| {
        let gone = life.span.end.max(life.pending_until);
        let is_there_at_the_end = gone > end;
        at_the_end.extend(is_there_at_the_end.then_some(life.address));
        let is_pinned = is_there_at_the_end && pinned.contains(&life.address);
        let Life { address, bytes, pool, stream, stack, note, .. } = *life;
        Block {
            address,
            bytes,
            pool,
            stream,
            stack,
            note,
            flags: u64::from(is_pinned) * PINNED + u64::from(life.lacks_start()) * LACKS_START,
            live: samples.within(&life.span),
            gone: samples.at(gone),
            events: [
                if life.is_start_recorded { life.span.start } else { 0 },
                if life.is_end_recorded { life.span.end } else { 0 },
            ],
        }
    };
    let mut blocks: Vec<_> = timeline
        .lives
        .iter()
        .map(&mut of_life)
        .filter(|block| block.live.start < block.gone)
        .collect();

    let last = samples.at(end);
    for (segment, block) in
        snapshot.blocks().filter(|(_, block)| !at_the_end.contains(&block.address))
    {
        let flags = match block.state {
            BlockState::Pending => u64::from(block.pinned) * PINNED,
            BlockState::GraphHeld => GRAPH_HELD,
            _ => continue,
        };
        blocks.push(Block {
            address: block.address,
            bytes: block.size,
            pool: Some(segment.pool),
            stream: segment.stream,
            stack: block.stack,
            note: None,
            flags,
            live: last..last,
            gone: last + 1,
            events: [0, 0],
        });
    }
    blocks
}
