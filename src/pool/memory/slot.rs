//! Names for the blocks of one lane, and tables that are indexed by them.

use super::Memory;
use crate::heap::NodeId;

/// The index of a lane's arena for small blocks.
pub(crate) const SMALL: usize = 0;
/// The index of a lane's arena for large blocks.
pub(crate) const LARGE: usize = 1;

/// One heap node of one of a lane's two arenas. A later block can have the same slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Slot(usize);

/// A weak id for a block: its slot and serial number. The caller must know the lane.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct BlockId {
    pub(in crate::pool) slot: Slot,
    pub(in crate::pool) serial: u64,
}

impl Slot {
    pub(super) const FIRST: Self = Self(0);

    #[inline]
    pub(super) fn new(arena: usize, node: NodeId) -> Self {
        Self(2 * node.index() + arena)
    }

    #[inline]
    pub(crate) fn arena(self) -> usize {
        self.0 % 2
    }

    #[inline]
    pub(super) fn node(self) -> NodeId {
        NodeId::from_index(self.0 / 2)
    }
}

/// What one feature knows about some of a lane's blocks. A lane that does not use the feature pays
/// for an empty vector.
pub(crate) struct SideTable<T>(Vec<Option<T>>);

impl<T> SideTable<T> {
    /// An empty table that need not grow for any block that `memory` has now.
    pub(crate) fn with_room_for(memory: &Memory) -> Self {
        Self(std::iter::repeat_with(|| None).take(2 * memory.blocks.max_len()).collect())
    }

    #[inline]
    pub(crate) fn get(&self, slot: Slot) -> Option<&T> {
        self.0.get(slot.0)?.as_ref()
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, slot: Slot) -> Option<&mut T> {
        self.0.get_mut(slot.0)?.as_mut()
    }

    /// The place for the entry of `slot`, whether or not it has one.
    #[inline]
    pub(crate) fn entry(&mut self, slot: Slot) -> &mut Option<T> {
        if slot.0 >= self.0.len() {
            std::hint::cold_path();
            self.0.resize_with(slot.0 + 1, || None);
        }
        &mut self.0[slot.0]
    }

    #[inline]
    pub(crate) fn insert(&mut self, slot: Slot, value: T) {
        *self.entry(slot) = Some(value);
    }

    #[inline]
    pub(crate) fn remove(&mut self, slot: Slot) -> Option<T> {
        self.0.get_mut(slot.0)?.take()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Slot, &T)> {
        self.0.iter().enumerate().filter_map(|(index, entry)| Some((Slot(index), entry.as_ref()?)))
    }
}

impl<T> Default for SideTable<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}
