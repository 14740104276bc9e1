//! What a lane remembers of the streams that have been its home.
//!
//! A block can be used on the stream that allocated it without our being told. When a lane passes to another
//! stream, its blocks are *inherited*: each still has to wait for the stream that it came from. Serial numbers
//! say which that is, so passing a lane on costs the same however many blocks it has.

use std::collections::BTreeMap;

use crate::device::BoundStream;
use crate::pool::memory::Memory;

#[derive(Default)]
pub(super) struct Tenancies {
    /// The blocks with serial numbers up to this are inherited.
    inherited_through: u64,
    /// How many of those are still there.
    inherited: usize,
    /// The earlier homes that have blocks here and may have work, by the serial number of their first block.
    former: BTreeMap<u64, Tenancy>,
    /// The lane's turnover and its live bytes when its present home got it.
    turnover_before: u64,
    live_before: u64,
}

struct Tenancy {
    stream: BoundStream,
    last_serial: u64,
    /// How many of its blocks are still there.
    blocks: usize,
}

/// What a lane's present home has done with it, in bytes.
pub(super) struct Turn {
    pub freed: u64,
    pub live: u64,
}

impl Tenancies {
    #[inline]
    pub(super) fn is_inherited(&self, serial: u64) -> bool {
        serial <= self.inherited_through
    }

    /// The stream that an inherited block came from, unless that has finished for good.
    pub(super) fn stream_of(&self, serial: u64) -> Option<&BoundStream> {
        let (_, tenancy) = self.former.range(..=serial).next_back()?;
        (serial <= tenancy.last_serial).then_some(&tenancy.stream)
    }

    pub(super) fn streams(&self) -> impl Iterator<Item = &BoundStream> {
        self.former.values().map(|tenancy| &tenancy.stream)
    }

    pub(super) fn turn(&self, memory: &Memory) -> Turn {
        let live = memory.counters().live().len.saturating_sub(self.live_before);
        Turn { freed: (memory.turnover() - self.turnover_before).saturating_sub(live), live }
    }

    /// Makes all the blocks of `memory` inherited. The newest will wait for `home`, if that is given.
    pub(super) fn end(&mut self, home: Option<BoundStream>, memory: &Memory) {
        let blocks = memory.block_count() - self.inherited;
        if let Some(stream) = home.filter(|_| blocks > 0) {
            let tenancy = Tenancy { stream, last_serial: memory.serial(), blocks };
            self.former.insert(self.inherited_through + 1, tenancy);
        }
        self.inherited_through = memory.serial();
        self.inherited = memory.block_count();
        self.turnover_before = memory.turnover();
        self.live_before = memory.counters().live().len;
    }

    /// Notes that an inherited block of `len` bytes has been freed.
    pub(super) fn freed(&mut self, len: u64) {
        self.live_before -= len;
    }

    /// Notes that the block with this serial number is about to become vacant.
    #[inline]
    pub(super) fn vacating(&mut self, serial: u64) {
        if !self.is_inherited(serial) {
            return;
        }
        self.inherited -= 1;
        if let Some((&first, tenancy)) = self.former.range_mut(..=serial).next_back()
            && serial <= tenancy.last_serial
        {
            tenancy.blocks -= 1;
            if tenancy.blocks == 0 {
                self.former.remove(&first);
            }
        }
    }

    pub(super) fn forget_streams(&mut self, is_finished: impl Fn(&BoundStream) -> bool) {
        self.former.retain(|_, tenancy| !is_finished(&tenancy.stream));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pool::memory::fixtures::{device, memory_of, take};

    #[test]
    fn each_block_has_the_stream_that_allocated_it_for_as_long_as_it_lasts() {
        let device = device();
        let mut memory = memory_of(&device, 1);
        let mut tenancies = Tenancies::default();
        let streams = [(); 2].map(|()| device.new_stream().unwrap());
        let homes = [Some(streams[0].bind()), None, Some(streams[1].bind())];
        let serials = homes.clone().map(|home| {
            let slot = take(&mut memory, 512);
            tenancies.end(home, &memory);
            memory[slot].serial
        });
        for (serial, home) in serials.into_iter().zip(&homes) {
            assert!(tenancies.is_inherited(serial));
            assert!(tenancies.stream_of(serial) == home.as_ref());
        }
        assert!(!tenancies.is_inherited(serials[2] + 1));

        tenancies.vacating(serials[1]);
        assert_eq!(tenancies.streams().count(), 2);
        tenancies.vacating(serials[0]);
        assert!(tenancies.streams().eq(&homes[2]));
    }
}
