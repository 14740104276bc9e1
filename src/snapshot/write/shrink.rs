//! Fitting a snapshot under a cap on its file's size.

use std::cmp::Reverse;
use std::io::{self, Write};
use std::num::NonZeroU32;

use ahash::AHashMap;

use super::Format;
use crate::report::Bytes;
use crate::snapshot::{Snapshot, StackId, Stacks};

/// No event takes less in either format. So the search's cost follows the cap, not the history.
const MIN_EVENT_BYTES: u64 = 32;

impl Snapshot {
    /// Drops the oldest events, and then the stacks of the smallest blocks, until the file takes at
    /// most `max_bytes`, and notes the loss in `missing`. Returns the file's size.
    ///
    /// If the segments alone take more, this fails with [`io::ErrorKind::FileTooLarge`] and changes
    /// nothing.
    pub fn shrink_to(&mut self, format: Format, max_bytes: u64) -> io::Result<u64> {
        let cap = Cap { format, max_bytes };
        let events = self.events.len().min((max_bytes / MIN_EVENT_BYTES) as usize);
        if events == self.events.len()
            && let size = cap.measure(self)?
            && size <= max_bytes
        {
            return Ok(size);
        }
        let stacks = self.blocks().filter(|(_, block)| block.stack != StackId::NONE).count();
        let fitted = match cap.most(events, |events| self.keeping(events, stacks))? {
            None => cap.most(stacks, |stacks| self.keeping(0, stacks))?,
            fitted => fitted,
        };
        let Some((snapshot, size)) = fitted else {
            let (least, cap) = (Bytes(cap.measure(&self.keeping(0, 0))?), Bytes(max_bytes));
            let message = format!("the segments alone take {least}, and the cap is {cap}");
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, message));
        };
        *self = snapshot;
        Ok(size)
    }

    /// A copy with only the newest `events` events, and the stacks of the largest `stacks` blocks.
    fn keeping(&self, events: usize, stacks: usize) -> Self {
        let (dropped, kept) = self.events.split_at(self.events.len() - events);
        let mut copy = Self {
            device: self.device.clone(),
            pools: self.pools.clone(),
            segments: self.segments.clone(),
            events: kept.to_vec(),
            out_of_memory: self.out_of_memory.clone(),
            stacks: self.stacks.clone(),
            notes: Vec::new(),
            ..*self
        };
        copy.missing.trimmed = copy.missing.trimmed.saturating_add(dropped.len() as u64);

        let blocks = copy.segments.iter_mut().flat_map(|segment| &mut segment.blocks);
        let mut blocks: Vec<_> = blocks.filter(|block| block.stack != StackId::NONE).collect();
        blocks.sort_by_key(|block| Reverse(block.size));
        for block in &mut blocks[stacks..] {
            block.stack = StackId::NONE;
            copy.missing.stacks_dropped = copy.missing.stacks_dropped.saturating_add(1);
        }

        let mut notes = AHashMap::new();
        for event in &mut copy.events {
            let text = self.note(event);
            event.note = *notes.entry(event.note).or_insert_with(|| {
                copy.notes.push(text?.to_owned());
                NonZeroU32::new(copy.notes.len() as u32)
            });
        }
        copy.forget_unused_stacks();
        copy
    }

    fn forget_unused_stacks(&mut self) {
        let blocks = self.segments.iter_mut().flat_map(|segment| &mut segment.blocks);
        let uses = (blocks.map(|block| &mut block.stack))
            .chain(self.events.iter_mut().map(|event| &mut event.stack))
            .chain(self.out_of_memory.iter_mut().map(|shortage| &mut shortage.stack));
        let (old, mut new) = (&self.stacks, Stacks::default());
        let (mut stacks, mut frames) = (AHashMap::new(), AHashMap::new());
        for stack in uses {
            *stack = *stacks.entry(*stack).or_insert_with(|| {
                let ids =
                    old.frame_ids(*stack).iter().zip(old.frames(*stack)).map(|(id, frame)| {
                        let add =
                            || new.add_frame(&frame.function, frame.file.as_deref(), frame.line);
                        *frames.entry(id).or_insert_with(add)
                    });
                let ids: Vec<_> = ids.collect();
                new.add_stack(&ids)
            });
        }
        self.stacks = new.into();
    }
}

struct Cap {
    format: Format,
    max_bytes: u64,
}

impl Cap {
    /// The largest of `keep(0)` to `keep(all)` that fits, to within 1 in 256, with its size.
    fn most(
        &self,
        all: usize,
        keep: impl Fn(usize) -> Snapshot,
    ) -> io::Result<Option<(Snapshot, u64)>> {
        // Counts below `low` fit, and those from `high` on do not.
        let (mut low, mut high, mut best) = (0, all + 1, None);
        while high - low > low / 256 {
            let count = low.midpoint(high);
            let snapshot = keep(count);
            match self.measure(&snapshot)? {
                size if size > self.max_bytes => high = count,
                size => (low, best) = (count + 1, Some((snapshot, size))),
            }
        }
        Ok(best)
    }

    fn measure(&self, snapshot: &Snapshot) -> io::Result<u64> {
        let mut counter = Counter(0);
        snapshot.write(self.format, &mut counter).map(|()| counter.0)
    }
}

struct Counter(u64);

impl Write for Counter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
