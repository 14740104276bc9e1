//! A snapshot's history as a trace.

use ahash::AHashMap;
use graphpool::snapshot::Snapshot;
use graphpool::trace::{Call, Trace};

use crate::analysis::{self, Timeline};

/// Each call has its event's number for a line. Blocks older than the history come first, as 0.
///
/// A history does not say where captures begin and end. So one begins with an allocation in a private
/// pool, and ends before the next allocation in any other.
pub fn trace(snapshot: &Snapshot, timeline: Timeline) -> Trace {
    let end = timeline.end();
    let mut lives = timeline.lives;
    lives.retain(|life| !life.span.is_empty());
    lives.sort_by_key(|life| (life.span.start, life.pool));
    let mut frees: Vec<_> = lives.iter().map(|life| life.span.end).zip(0..).collect();
    frees.retain(|&(moment, _)| moment <= end);
    frees.sort_unstable();
    let free = |(moment, block)| (moment as usize, Call::Free { block });
    let mut frees = frees.into_iter().peekable();

    let mut trace = Trace::default();
    trace.blocks = (0..lives.len() as u64).collect();
    trace.pools = (0..snapshot.pools.len() as u64).collect();
    let (mut streams, mut capturing) = (AHashMap::new(), None);
    for (block, life) in lives.iter().enumerate() {
        let (moment, calls) = (life.span.start, &mut trace.calls);
        calls.extend(std::iter::from_fn(|| frees.next_if(|&(at, _)| at <= moment)).map(free));
        let pool = life.pool.filter(|&pool| analysis::is_private(snapshot, Some(pool)));
        let line = moment as usize;
        if pool != capturing {
            calls.extend(capturing.map(|_| (line, Call::End)));
            calls.extend(pool.map(|pool| (line, Call::Capture { pool: pool.get() })));
            capturing = pool;
        }
        let stream = *streams.entry(life.stream).or_insert_with(|| {
            trace.streams.push(life.stream);
            trace.streams.len() - 1
        });
        calls.push((line, Call::Alloc { block, bytes: life.bytes as usize, stream }));
    }
    trace.calls.extend(frees.map(free));
    trace.calls.extend(capturing.map(|_| (end as usize, Call::End)));
    trace
}
