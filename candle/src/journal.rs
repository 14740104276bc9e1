//! Undoing what a closure has written in place, when it has run only to prepare for a capture.
#![cfg_attr(not(feature = "cuda"), allow(dead_code))]

use std::collections::BTreeMap;

use graphpool::{Allocator, Buffer, Result, Stream, raw};

/// The blocks that one run of a closure has written to, by address.
#[derive(Default)]
pub(crate) struct Journal {
    entries: BTreeMap<u64, Entry>,
    /// How many more bytes may be saved on the device, once that is known.
    device_room: Option<u64>,
}

struct Entry {
    block: Buffer,
    before: Contents,
    /// Where each write has begun, in order.
    writes: Vec<u64>,
}

enum Contents {
    OnDevice(Buffer),
    OnHost(Vec<u8>),
    /// The run was captured, so it has changed nothing.
    Unchanged,
}

impl Journal {
    /// Call this just before a write that begins at `address` is queued on `stream`.
    pub(crate) fn save(
        &mut self,
        address: u64,
        allocator: &Allocator,
        stream: &Stream,
    ) -> Result<()> {
        let Some(block) = raw::block_at(address) else { return Ok(()) };
        if let Some(entry) = self.entries.get_mut(&block.address()) {
            entry.writes.push(address);
            return Ok(());
        }
        let before = self.copy(&block, allocator, stream)?;
        self.entries.insert(block.address(), Entry { block, before, writes: vec![address] });
        Ok(())
    }

    fn copy(&mut self, block: &Buffer, allocator: &Allocator, stream: &Stream) -> Result<Contents> {
        if stream.is_capturing()? {
            return Ok(Contents::Unchanged);
        }
        let room = self.device_room.map_or_else(|| spare_bytes(allocator), Ok)?;
        let rest = room.checked_sub(block.len() as u64);
        self.device_room = rest.or(Some(room));
        match rest {
            Some(_) => {
                allocator.persistent(|| allocator.copy_out(block, stream)).map(Contents::OnDevice)
            }
            None => block.read(stream).map(Contents::OnHost),
        }
    }

    /// Forgets the blocks that a `later` run has not written to in the same way. The closure may have filled
    /// those once and for all.
    pub(crate) fn keep_repeated_in(&mut self, later: &Self) {
        self.entries.retain(|address, entry| {
            later.entries.get(address).is_some_and(|again| again.writes == entry.writes)
        });
    }

    /// Gives each block back the contents that it had before the run.
    pub(crate) fn undo(self, stream: &Stream) -> Result<()> {
        self.entries.into_values().try_for_each(|Entry { block, before, .. }| match before {
            Contents::OnDevice(copy) => block.copy_from(stream, &copy),
            Contents::OnHost(bytes) => block.write(stream, &bytes),
            Contents::Unchanged => Ok(()),
        })
    }
}

/// A share of the device's memory that leaves room for a second journal, and for the closure itself.
fn spare_bytes(allocator: &Allocator) -> Result<u64> {
    let under_limit =
        allocator.limit().map(|limit| limit.saturating_sub(allocator.stats().reserved_bytes));
    Ok(allocator.device().free_bytes()?.min(under_limit.unwrap_or(u64::MAX)) / 4)
}

#[cfg(test)]
mod tests {
    use graphpool::{Device, HostOptions};

    use super::*;

    #[test]
    fn repeated_writes_are_undone_and_a_first_fill_is_not() -> Result<()> {
        for is_full in [false, true] {
            let allocator = Allocator::new(&Device::host(HostOptions::default()));
            let stream = allocator.device().new_stream()?;
            let (counter, table) =
                (allocator.allocate(2, &stream)?, allocator.allocate(1, &stream)?);
            counter.write(&stream, &[7u8, 0])?;
            table.fill(&stream, 0)?;
            allocator.set_limit(is_full.then(|| allocator.stats().reserved_bytes));
            let run = |writes: &[(Buffer, u8)]| {
                let mut journal = Journal::default();
                for (view, byte) in writes {
                    journal.save(view.address(), &allocator, &stream)?;
                    view.fill(&stream, *byte)?;
                }
                Ok::<_, graphpool::Error>(journal)
            };

            let mut first = run(&[(table.clone(), 5), (counter.view(1..2)?, 1)])?;
            let second = run(&[(counter.view(1..2)?, 2)])?;
            let is_on_host = |entry: &Entry| matches!(entry.before, Contents::OnHost(_));
            assert_eq!(second.entries.values().all(is_on_host), is_full);
            first.keep_repeated_in(&second);
            second.undo(&stream).and_then(|()| first.undo(&stream))?;
            assert_eq!(
                (counter.read::<u8>(&stream)?, table.read::<u8>(&stream)?),
                (vec![7, 0], vec![5])
            );
        }
        Ok(())
    }
}
