//! The live blocks of the address layer.

use hashbrown::HashTable;

use super::block::Slot;

#[derive(Default)]
pub(super) struct Addresses(HashTable<(u64, Slot)>);

/// The addresses are our own, so one multiplication spreads them well enough.
#[inline]
fn hash(address: u64) -> u64 {
    let product = u128::from(address) * 0x9e37_79b9_7f4a_7c15;
    (product >> 64) as u64 ^ product as u64
}

impl Addresses {
    /// `address` must not be there already.
    #[inline]
    pub(super) fn insert(&mut self, address: u64, slot: Slot) {
        debug_assert!(self.get(address).is_none());
        self.0.insert_unique(hash(address), (address, slot), |&(address, _)| hash(address));
    }

    #[inline]
    pub(super) fn get(&self, address: u64) -> Option<Slot> {
        self.0.find(hash(address), |entry| entry.0 == address).map(|entry| entry.1)
    }

    #[inline]
    pub(super) fn remove(&mut self, address: u64) -> Option<Slot> {
        let entry = self.0.find_entry(hash(address), |entry| entry.0 == address).ok()?;
        Some(entry.remove().0.1)
    }

    pub(super) fn iter(&self) -> impl ExactSizeIterator<Item = (u64, Slot)> {
        self.0.iter().copied()
    }
}
