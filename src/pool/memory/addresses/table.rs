//! The table that finds a raw block from its address, on every allocation and free of one.
//!
//! The usual hash tables write one control byte and then read sixteen at once, which stalls the processor when
//! a block is freed soon after it was made. That was a fifth of a call. This one only probes linearly.

use crate::pool::memory::Slot;

/// No block has the address 0, so that marks an empty entry.
const EMPTY: (u64, Slot) = (0, Slot::FIRST);

/// How many addresses a table of some length may hold. A probe that goes past its first entry is a mispredicted
/// branch, so a table is kept very sparse for as long as that costs little memory.
#[inline]
fn capacity(entries: usize) -> usize {
    if entries < 1 << 17 { entries / 16 } else { entries / 3 }
}

#[derive(Default)]
pub(super) struct AddressTable {
    /// There are none, or a power of two. No empty entry lies between an address and its [`home`](Self::home).
    entries: Vec<(u64, Slot)>,
    len: usize,
}

impl AddressTable {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (u64, Slot)> {
        self.entries.iter().copied().filter(|&(address, _)| address != 0)
    }

    #[inline]
    pub(super) fn get(&self, address: u64) -> Option<Slot> {
        self.index_of(address).map(|index| self.entries[index].1)
    }

    /// `address` must not be in the table.
    #[inline]
    pub(super) fn insert(&mut self, address: u64, slot: Slot) {
        if self.len >= capacity(self.entries.len()) {
            self.grow();
        }
        let mut index = self.home(address);
        while self.entries[index].0 != 0 {
            index = self.wrap(index + 1);
        }
        self.entries[index] = (address, slot);
        self.len += 1;
    }

    #[inline]
    pub(super) fn remove(&mut self, address: u64) -> Option<Slot> {
        let mut hole = self.index_of(address)?;
        let (_, slot) = self.entries[hole];
        let mut index = self.wrap(hole + 1);
        while self.entries[index].0 != 0 {
            let distance_from = |start: usize| self.wrap(index.wrapping_sub(start));
            // An entry moves back into the hole, unless that would put it before its home.
            if distance_from(self.home(self.entries[index].0)) >= distance_from(hole) {
                self.entries[hole] = self.entries[index];
                hole = index;
            }
            index = self.wrap(index + 1);
        }
        self.entries[hole] = EMPTY;
        self.len -= 1;
        Some(slot)
    }

    #[inline]
    fn index_of(&self, address: u64) -> Option<usize> {
        let mut index = self.home(address);
        loop {
            match self.entries.get(index)?.0 {
                0 => return None,
                found if found == address => return Some(index),
                _ => index = self.wrap(index + 1),
            }
        }
    }

    /// Where the search for `address` begins. The addresses are our own, so one multiplication spreads them well.
    #[inline]
    fn home(&self, address: u64) -> usize {
        let product = u128::from(address) * 0x9e37_79b9_7f4a_7c15;
        self.wrap(((product >> 64) as u64 ^ (product as u64 >> 32)) as usize)
    }

    #[inline]
    fn wrap(&self, index: usize) -> usize {
        index & self.entries.len().wrapping_sub(1)
    }

    #[cold]
    fn grow(&mut self) {
        let entries = vec![EMPTY; (2 * self.entries.len()).max(256)];
        let old = std::mem::replace(self, Self { entries, len: 0 });
        old.iter().for_each(|(address, slot)| self.insert(address, slot));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::heap::NodeId;

    #[test]
    fn it_agrees_with_a_map_through_random_changes() {
        let mut random = fastrand::Rng::with_seed(1);
        for range in [100, 3000] {
            let (mut table, mut model) = (AddressTable::default(), BTreeMap::new());
            for step in 0..30_000 {
                let address = (1 << 40) + 512 * random.u64(..range);
                assert_eq!(table.get(address), model.get(&address).copied());
                let removed = model.remove(&address);
                assert_eq!(table.remove(address), removed);
                if removed.is_none() {
                    let slot = Slot::new(0, NodeId::from_index(step));
                    table.insert(address, slot);
                    model.insert(address, slot);
                }
            }
            assert_eq!((table.len(), table.get(0)), (model.len(), None));
            assert_eq!(table.iter().collect::<BTreeMap<_, _>>(), model);
        }
    }
}
