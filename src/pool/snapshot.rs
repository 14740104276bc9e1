//! Taking a snapshot.
//!
//! Lanes are copied one at a time, each with its events, so no thread is stopped for long. That is
//! consistent because lanes share no address, and `slow` keeps any from moving between them.

use std::ops::Range;

use super::core::Core;
use super::lane::{Lane, LaneRef};
use super::seen::Seen;
use super::{Allocator, Backing, FailedRequest};
use crate::history::{Contexts, Export, Origin, SnapshotOptions};
use crate::snapshot::{
    Action, Block, BlockState, DeviceInfo, PoolIndex, Segment, Shortage, Snapshot,
};

impl Allocator {
    /// The segments and blocks of every pool, and the [history](crate::history) that led to them.
    ///
    /// It makes no call to the device, so it is safe during captures. The first snapshot that has
    /// stacks reads the program's debug information.
    pub fn snapshot(&self) -> Snapshot {
        self.snapshot_with(SnapshotOptions::default())
    }

    /// Like [`snapshot`](Self::snapshot), with options.
    pub fn snapshot_with(&self, options: SnapshotOptions) -> Snapshot {
        self.snapshot_and_contexts(options).0
    }

    pub(crate) fn snapshot_and_contexts(&self, options: SnapshotOptions) -> (Snapshot, Contexts) {
        self.core().snapshot(options, None)
    }
}

/// An arena as it was, with its stacks still to be resolved.
struct ArenaCopy {
    /// All that its segments have in common.
    pattern: Segment,
    /// By address, and with whether a graph holds each.
    chunks: Vec<(Range<u64>, bool)>,
    blocks: Vec<(Block, Seen)>,
}

impl Core {
    pub(super) fn snapshot(
        &self,
        options: SnapshotOptions,
        failed: Option<&FailedRequest<'_>>,
    ) -> (Snapshot, Contexts) {
        let (mut export, mut copies, mut asked) = (Export::new(options), Vec::new(), None);
        let slow = self.slow.lock();
        let lanes = self.lanes();
        for mut lane in lanes.iter().copied().filter_map(LaneRef::lock) {
            let pool = export.pool(lane.source(), Some(&lane.name));
            asked = asked.or(failed.filter(|failed| failed.lane == lane.this).map(|_| pool));
            copies.extend(lane.copy_arenas(pool));
            lane.blocks
                .occupied()
                .for_each(|(_, block)| export.add_context(block.address, block.context()));
            if options.history {
                lane.catch_up();
                export.copy(&self.history, &lane.tape);
            }
        }
        if options.history {
            export.copy_rest(&self.history);
            let blocks = copies.iter().flat_map(|copy| &copy.blocks);
            let active = blocks.map(|(block, _)| block.size).sum();
            if let Some(mut lane) = lanes.into_iter().find_map(LaneRef::lock) {
                lane.tape.record(Action::Snapshot, 0, active, Origin::default());
            }
        }
        drop(slow);

        let blocks = copies.iter().flat_map(|copy| &copy.blocks);
        let blocks = blocks.map(|(_, seen)| (seen.site, seen.stack.addresses()));
        export.learn(blocks.chain(failed.map(|failed| (failed.site, failed.stack))));
        let mut segments: Vec<_> =
            copies.into_iter().flat_map(|copy| copy.tile(&mut export)).collect();
        segments.sort_by_key(|segment| segment.address);
        let out_of_memory = failed.map(|failed| Shortage {
            request: failed.report.request,
            pool: asked,
            device_free: failed.report.device_free,
            hidden_by_capture: failed.report.hidden_by_capture,
            stack: export.stack(failed.site, failed.stack),
        });
        let device = DeviceInfo {
            name: Some(self.device.name().to_owned()),
            capacity: Some(self.device.capacity()),
            limit: self.limit(),
            index: self.device.ordinal() as _,
        };
        let (snapshot, contexts) = export.finish(&self.history);
        (Snapshot { device, segments, out_of_memory, ..snapshot }, contexts)
    }
}

impl Lane {
    fn copy_arenas(&self, pool: PoolIndex) -> [ArenaCopy; 2] {
        let (in_use, stream) = (self.free_but_in_use(), self.source().stream);
        let mut copies = [0, 1].map(|index| {
            let arena = &self.arenas[index];
            let expandable = arena.backing() == Backing::Virtual;
            let chunks =
                arena.chunks().map(|(span, held)| (span.clone(), held || in_use.overlaps(&span)));
            ArenaCopy {
                pattern: Segment {
                    stream,
                    pool,
                    expandable,
                    small: index == 0,
                    ..Segment::default()
                },
                chunks: chunks.collect(),
                blocks: Vec::new(),
            }
        });
        for (slot, found) in self.blocks.occupied() {
            let block = Block {
                address: found.address,
                size: found.len(),
                requested: found.requested,
                state: if found.owners > 0 { BlockState::Live } else { BlockState::Pending },
                ..Block::default()
            };
            copies[slot.arena()].blocks.push((block, found.into()));
        }
        copies
    }
}

impl ArenaCopy {
    /// Joins neighbouring mappings into segments, and covers those with blocks, free ones included.
    fn tile(mut self, export: &mut Export) -> Vec<Segment> {
        self.blocks.sort_unstable_by_key(|(block, _)| block.address);
        let mut occupants = self.blocks.into_iter().peekable();
        let (mut segments, mut covered) = (Vec::<Segment>::new(), 0);
        for (chunk, held) in self.chunks {
            let continues =
                |last: &mut Segment| last.expandable && last.address + last.size == chunk.start;
            let mut segment = segments
                .pop_if(continues)
                .unwrap_or_else(|| Segment { address: chunk.start, ..self.pattern.clone() });
            segment.size = chunk.end - segment.address;
            // A block may run on from the chunk before.
            covered = chunk.start.max(covered);
            let free = if held { BlockState::GraphHeld } else { BlockState::Free };
            while let Some((block, seen)) =
                occupants.next_if(|(block, _)| block.address < chunk.end)
            {
                add_free(&mut segment.blocks, covered..block.address, free);
                let stack = export.stack(seen.site, seen.stack.addresses());
                segment.blocks.push(Block { stack, ..block });
                covered = block.address + block.size;
            }
            add_free(&mut segment.blocks, covered..chunk.end, free);
            segments.push(segment);
        }
        segments
    }
}

fn add_free(blocks: &mut Vec<Block>, span: Range<u64>, state: BlockState) {
    if !span.is_empty() {
        let address =
            blocks.pop_if(|last| last.state == state).map_or(span.start, |last| last.address);
        blocks.push(Block { address, size: span.end - address, state, ..Block::default() });
    }
}
