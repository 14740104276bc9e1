//! What every block has. Whatever only some blocks need is in a side table.

use std::ops::{Index, IndexMut, Range};
use std::panic::Location;

use super::pending::Streams;
use super::slot::{LARGE, SMALL, Slot};
use crate::heap::{ALIGN, NodeId};
use crate::history::Interned;

/// Blocks up to this size have an arena to themselves. Many of them outlive their large neighbours,
/// and each would split a hole that a large block could have used.
const MAX_SMALL: u64 = 1 << 20;

/// The least that a guarded block's span has to spare. All of the spare bytes are guard bytes.
pub(crate) const GUARD: u64 = 256;

/// One allocation. Anyone can read a block, but only [`Memory`](super::Memory) can change one.
pub(crate) struct Block {
    /// Unique in its lane, so that a weak reference cannot mistake a later block for this one.
    pub serial: u64,
    pub address: u64,
    pub requested: u64,
    pub site: &'static Location<'static>,
    /// How many handles, raw addresses and loans keep the block live.
    pub owners: u64,
    /// How many graphs of other pools point into the block.
    pub pins: u32,
    /// The streams, other than the lane's home, that must finish before the bytes are reused.
    pub users: Streams,
    pub state: BlockState,
    pub extras: Extras,
    /// The block's span has room for guard bytes.
    pub guarded: bool,
    /// How many recordings had begun on the device when the block was allocated. Only later ones can
    /// have used it.
    pub epoch: u64,
    /// The history's copy of the block's stack. It is not in a side table, because such a table could not
    /// be kept within the history's cap.
    pub recorded_stack: Option<Interned>,
}

/// See the diagram in [the module above](crate::pool).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BlockState {
    /// The slot holds no block. Its address, size and site still describe the last one that it held.
    Vacant,
    Live,
    Pending(Wait),
    Transient,
}

/// What a pending block is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wait {
    /// The graphs that have pinned it must go.
    Pins,
    /// Its users must finish their work.
    Streams,
    /// Its guard bytes must be checked.
    GuardCheck,
    /// Some thread is checking its guard bytes now, with the lane unlocked.
    RunningCheck,
    /// A capture has poisoned it, and keeps it unused for a while so that a stale read finds poison.
    Quarantine,
}

/// One bit for each thing that a free has to attend to. The fast path frees a block that has none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Extras(u8);

impl Extras {
    /// The block has, or has had, a pin or a user.
    pub(crate) const SHARED: Self = Self(1);
    /// The block has an entry in the table of stacks.
    pub(crate) const STACK: Self = Self(2);
    /// The block has an entry in the table of guards.
    pub(crate) const GUARD: Self = Self(4);
    /// The block has an entry in the table of raw addresses. Freeing that address clears the bit.
    pub(super) const RAW: Self = Self(8);
    /// The block may lie in [coarse](super::Chunk::is_coarse) chunks.
    pub(crate) const HUGE: Self = Self(16);

    #[inline]
    pub(crate) fn has(self, bit: Self) -> bool {
        self.0 & bit.0 != 0
    }

    #[inline]
    pub(crate) fn is_empty(self) -> bool {
        self.0 == 0
    }

    #[inline]
    pub(super) fn add(&mut self, bit: Self) {
        self.0 |= bit.0;
    }

    #[inline]
    pub(super) fn remove(&mut self, bit: Self) {
        self.0 &= !bit.0;
    }
}

/// What a caller asks of a lane.
#[derive(Clone, Copy)]
pub(crate) struct Request {
    pub bytes: u64,
    pub site: &'static Location<'static>,
    /// The caller will own the block by its address, with no handle.
    pub raw: bool,
    pub guarded: bool,
    /// The contents are written before the block's graph begins, so the graph must not poison them.
    pub filled: bool,
    /// The block goes among the large ones whatever its size, because plans and dedicated lanes put all
    /// blocks there.
    pub planned: bool,
}

impl Request {
    #[inline]
    #[track_caller]
    pub(crate) fn new(bytes: usize) -> Self {
        Self {
            bytes: bytes as u64,
            site: Location::caller(),
            raw: false,
            guarded: false,
            filled: false,
            planned: false,
        }
    }

    /// The length of the span that the block will take.
    #[inline]
    pub(crate) fn len(self) -> u64 {
        span_len(self.bytes, self.guarded)
    }

    #[inline]
    pub(crate) fn arena(self) -> usize {
        if self.bytes > MAX_SMALL || self.planned { LARGE } else { SMALL }
    }
}

#[inline]
fn span_len(bytes: u64, guarded: bool) -> u64 {
    (bytes + u64::from(guarded) * GUARD + ALIGN - 1) & !(ALIGN - 1)
}

impl Block {
    /// The length of the block's span, which includes its guard bytes and rounding.
    #[inline]
    pub(crate) fn len(&self) -> u64 {
        span_len(self.requested, self.guarded)
    }

    #[inline]
    pub(crate) fn span(&self) -> Range<u64> {
        self.address..self.address + self.len()
    }

    /// The address after the last byte that was asked for.
    #[inline]
    pub(crate) fn end(&self) -> u64 {
        self.address + self.requested
    }

    /// The request that would make a block like this one.
    pub(crate) fn request(&self) -> Request {
        let Self { requested: bytes, site, guarded, .. } = *self;
        Request { bytes, site, raw: self.is_raw(), guarded, filled: false, planned: false }
    }

    /// Whether one of the block's owners is the address that it was allocated as.
    #[inline]
    pub(crate) fn is_raw(&self) -> bool {
        self.extras.has(Extras::RAW)
    }

    #[inline]
    pub(crate) fn is_transient(&self) -> bool {
        self.state == BlockState::Transient
    }

    /// Whether the block has its bytes to itself.
    #[inline]
    pub(crate) fn is_occupying(&self) -> bool {
        matches!(self.state, BlockState::Live | BlockState::Pending(_))
    }

    /// Whether the block has an owner or a pin, so that new work may still use it.
    #[inline]
    pub(crate) fn is_reachable(&self) -> bool {
        self.owners > 0 || self.pins > 0
    }

    fn vacant() -> Self {
        Self {
            serial: 0,
            address: 0,
            requested: 0,
            site: Location::caller(),
            owners: 0,
            pins: 0,
            users: Streams::new(),
            state: BlockState::Vacant,
            extras: Extras::default(),
            guarded: false,
            epoch: 0,
            recorded_stack: None,
        }
    }
}

/// A [`Block`] for every slot that has ever held one.
#[derive(Default)]
pub(super) struct Blocks([Vec<Block>; 2]);

impl Blocks {
    /// Every slot, vacant ones included.
    pub(super) fn iter(&self) -> impl Iterator<Item = (Slot, &Block)> {
        self.0.iter().enumerate().flat_map(|(arena, blocks)| {
            let slot = move |index| Slot::new(arena, NodeId::from_index(index));
            blocks.iter().enumerate().map(move |(index, block)| (slot(index), block))
        })
    }

    /// How many slots the fuller arena has.
    pub(super) fn max_len(&self) -> usize {
        self.0[SMALL].len().max(self.0[LARGE].len())
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Block> {
        self.0.iter_mut().flatten()
    }

    #[inline]
    pub(super) fn get(&self, slot: Slot) -> Option<&Block> {
        self.0[slot.arena()].get(slot.node().index())
    }

    /// Like indexing, for a slot that may never have held a block.
    #[inline]
    pub(super) fn entry(&mut self, slot: Slot) -> &mut Block {
        if slot.node().index() >= self.0[slot.arena()].len() {
            self.extend_to(slot);
        }
        &mut self[slot]
    }

    #[cold]
    fn extend_to(&mut self, slot: Slot) {
        self.0[slot.arena()].resize_with(slot.node().index() + 1, Block::vacant);
    }
}

impl Index<Slot> for Blocks {
    type Output = Block;

    #[inline]
    fn index(&self, slot: Slot) -> &Block {
        &self.0[slot.arena()][slot.node().index()]
    }
}

impl IndexMut<Slot> for Blocks {
    #[inline]
    fn index_mut(&mut self, slot: Slot) -> &mut Block {
        &mut self.0[slot.arena()][slot.node().index()]
    }
}
