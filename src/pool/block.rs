//! A lane's blocks, and the names for them.

use std::ops::{Index, IndexMut, Range};
use std::panic::Location;
use std::sync::Arc;

use super::branches::BranchSet;
use super::guards::{GUARD, Watch};
use super::lane::LaneRef;
use super::overwrites::Writer;
use super::waitlist::Streams;
use crate::device::BoundStream;
use crate::heap::{ALIGN, NodeId};
use crate::history::{Context, Interned, Stack};

/// Blocks up to this size have an arena to themselves. Many of them outlive their large neighbours,
/// and each would split a hole that a large block could have used.
const SMALL: u64 = 1 << 20;

/// The index of the arena for the others.
pub(super) const LARGE: usize = 1;

/// A used span of one of a lane's arenas.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Slot(usize);

/// A block, for as long as it has an owner or a pin.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct BlockRef {
    pub lane: LaneRef,
    pub slot: Slot,
}

/// A block of a lane that is known from the context. It may have gone.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct BlockId {
    pub(super) slot: Slot,
    pub(super) serial: u64,
}

/// ```text
/// live:     not transient, owners > 0
/// pending:  not transient, owners = 0, and either pins > 0, or it is on one of the lane's lists
/// ```
pub(super) struct Block {
    /// Unique in its lane, so that a weak reference cannot mistake a later block for it.
    pub serial: u64,
    pub address: u64,
    pub requested: u64,
    pub site: &'static Location<'static>,
    pub owners: u64,
    /// How many graphs point into it from outside its pool.
    pub pins: u32,
    /// One of its owners is the address that it was allocated as.
    pub raw: bool,
    /// It is an output that has handles, but no longer its bytes: its node is a placeholder.
    pub transient: bool,
    /// It has lost its owners, but not yet its bytes.
    pub pending: bool,
    /// We can tell when it has been overwritten: it has a `run`, or its birth has a `writer`.
    pub checked: bool,
    /// Its span has room for guard bytes.
    pub guarded: bool,
    /// Below the number of each open capture that [may use](super::routes::Route::may_use) it.
    pub epoch: u64,
    /// The one run whose result it is, or 0 if that is its graph's latest or there is no graph.
    pub run: u64,
    /// The streams, other than the lane's home, that have used it outside a capture.
    pub users: Streams,
    pub birth: Option<Box<Birth>>,
    /// Only a block that the tape knows can have one.
    pub stack: Option<Interned>,
    pub watch: Option<Box<Watch>>,
}

/// What is known about a block that was allocated in a capture.
#[derive(Clone)]
pub(super) struct Birth {
    pub graph: u64,
    /// `None` if nothing tells us when it is written: it is persistent, or its capture attached.
    pub writer: Option<Arc<Writer>>,
    /// The stream that it was allocated on.
    pub stream: BoundStream,
    pub stack: Stack,
    pub context: Option<Context>,
    /// An output of that graph accounts for it, or its scope has no outputs.
    pub claimed: bool,
    /// The branches of that capture that have used it.
    pub branches: BranchSet,
}

/// What a caller asks of a lane.
#[derive(Clone, Copy)]
pub(super) struct Request {
    pub bytes: u64,
    pub site: &'static Location<'static>,
    pub raw: bool,
    pub guarded: bool,
    /// Its contents are written before its graph begins, so the graph must not poison it.
    pub filled: bool,
    /// It goes among the large blocks whatever its size, because that is where plans put them all.
    pub planned: bool,
}

impl Request {
    #[inline]
    #[track_caller]
    pub(super) fn new(bytes: usize) -> Self {
        Self {
            bytes: bytes as u64,
            site: Location::caller(),
            raw: false,
            guarded: false,
            filled: false,
            planned: false,
        }
    }

    #[inline]
    pub(super) fn len(self) -> u64 {
        span_len(self.bytes, self.guarded)
    }

    #[inline]
    pub(super) fn arena(self) -> usize {
        usize::from(self.bytes > SMALL || self.planned)
    }
}

#[inline]
fn span_len(bytes: u64, guarded: bool) -> u64 {
    (bytes + u64::from(guarded) * GUARD + ALIGN - 1) & !(ALIGN - 1)
}

impl Block {
    /// The graph that writes it at every replay.
    pub(super) fn writer(&self) -> Option<&Arc<Writer>> {
        self.birth.as_ref()?.writer.as_ref()
    }

    pub(super) fn context(&self) -> Option<&Context> {
        let born = self.birth.as_ref().and_then(|birth| birth.context.as_ref());
        born.or_else(|| self.stack.as_ref()?.context())
    }

    #[inline]
    pub(super) fn len(&self) -> u64 {
        span_len(self.requested, self.guarded)
    }

    pub(super) fn span(&self) -> Range<u64> {
        self.address..self.address + self.len()
    }
}

/// A [`Block`] for every [`Slot`]. Where a slot is no block, it has no owners, pins, users, run, birth,
/// watch or stack, and is not pending. The rest still describes the last block that it was.
#[derive(Default)]
pub(super) struct Blocks([Vec<Block>; 2]);

impl Blocks {
    pub(super) fn live(&self) -> impl Iterator<Item = &Block> {
        self.0.iter().flatten().filter(|block| block.owners > 0 && !block.transient)
    }

    /// Those that have their bytes: the live ones and the pending ones.
    pub(super) fn occupied(&self) -> impl Iterator<Item = (Slot, &Block)> {
        self.slotted().filter(|(_, block)| block.pending || (block.owners > 0 && !block.transient))
    }

    /// Those that have an owner or a pin.
    pub(super) fn all(&self) -> impl Iterator<Item = (Slot, &Block)> {
        self.slotted().filter(|(_, block)| block.owners > 0 || block.pins > 0)
    }

    fn slotted(&self) -> impl Iterator<Item = (Slot, &Block)> {
        self.0.iter().enumerate().flat_map(|(arena, blocks)| {
            blocks
                .iter()
                .enumerate()
                .map(move |(index, block)| (Slot::new(arena, NodeId::from_index(index)), block))
        })
    }

    /// The latest block at `address` of those that are still described, whether it has gone or not.
    pub(super) fn last_at(&self, address: u64) -> Option<&Block> {
        self.0
            .iter()
            .flatten()
            .filter(|block| block.span().contains(&address))
            .max_by_key(|block| block.serial)
    }

    pub(super) fn all_mut(&mut self) -> impl Iterator<Item = &mut Block> {
        self.0.iter_mut().flatten()
    }

    /// The block at a used span, unless that is a gap, or a freed block that nothing pins.
    #[inline]
    pub(super) fn at(&self, slot: Slot) -> Option<&Block> {
        self.0[slot.arena()]
            .get(slot.node().index())
            .filter(|block| block.owners > 0 || block.pins > 0)
    }

    /// More than any [`Slot::index`].
    pub(super) fn slots(&self) -> usize {
        2 * self.0[0].len().max(self.0[1].len())
    }

    pub(super) fn transient(&self) -> impl Iterator<Item = &Block> {
        self.0.iter().flatten().filter(|block| block.transient)
    }

    /// The block `id`, if it still has an owner.
    #[inline]
    pub(super) fn owned(&mut self, id: BlockId) -> Option<&mut Block> {
        Some(&mut self[id.slot]).filter(|block| block.serial == id.serial && block.owners > 0)
    }

    #[inline]
    pub(super) fn id(&self, slot: Slot) -> BlockId {
        BlockId { slot, serial: self[slot].serial }
    }

    #[inline]
    pub(super) fn make_room(&mut self, slot: Slot) -> &mut Block {
        if slot.node().index() >= self.0[slot.arena()].len() {
            self.extend_to(slot);
        }
        &mut self[slot]
    }

    #[cold]
    fn extend_to(&mut self, slot: Slot) {
        self.0[slot.arena()].resize_with(slot.node().index() + 1, || Block {
            serial: 0,
            address: 0,
            requested: 0,
            site: Location::caller(),
            owners: 0,
            pins: 0,
            raw: false,
            transient: false,
            pending: false,
            checked: false,
            guarded: false,
            epoch: 0,
            run: 0,
            users: Streams::new(),
            birth: None,
            stack: None,
            watch: None,
        });
    }
}

impl Slot {
    #[inline]
    pub(super) fn new(arena: usize, node: NodeId) -> Self {
        Self(2 * node.index() + arena)
    }

    #[inline]
    pub(super) fn arena(self) -> usize {
        self.0 % 2
    }

    #[inline]
    pub(super) fn node(self) -> NodeId {
        NodeId::from_index(self.0 / 2)
    }

    /// A small number that is unique in the lane.
    #[inline]
    pub(super) fn index(self) -> usize {
        self.0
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
