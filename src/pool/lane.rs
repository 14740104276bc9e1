//! One lock's worth of memory: two arenas, and the blocks in them.

use std::hash::{Hash, Hasher};
use std::ops::{Index, IndexMut, Range};
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ahash::AHashMap;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::arena::{Arena, Backing};
use super::branches::BranchSet;
use super::core::Core;
use super::guards::{GUARD, Watch};
use super::ledger::{Account, Ledger};
use super::loans::Loans;
use super::overwrites::Writer;
use super::reclaim::Tenure;
use super::records::Graphs;
use super::waitlist::{Streams, Waitlist};
use crate::device::BoundStream;
use crate::heap::{ALIGN, NodeId};
use crate::history::{Interned, Stack, Tape};

/// Blocks up to this size have an arena to themselves. Many of them outlive their large neighbours,
/// and each would split a hole that a large block could have used.
const SMALL: u64 = 1 << 20;

/// Where a lane lives. A shell is never deallocated, only reused, so that a handle can point at one
/// with no reference count: counting would add half again to the cost of an allocation.
#[repr(align(128))]
struct Shell(Mutex<Option<Lane>>);

static VACANT_SHELLS: Mutex<Vec<&'static Shell>> = Mutex::new(Vec::new());

/// Names one lane, even after it has gone.
#[derive(Clone, Copy)]
pub(super) struct LaneRef {
    shell: &'static Shell,
    id: u64,
}

pub(super) type LaneGuard = MappedMutexGuard<'static, Lane>;

pub(super) struct Lane {
    pub this: LaneRef,
    pub core: Arc<Core>,
    /// The name of its pool.
    pub name: Arc<str>,
    /// The stream on which its free spans can be reused at once. With none, they are idle on all.
    pub home: Option<BoundStream>,
    /// Present in a private pool.
    pub graphs: Option<Box<Graphs>>,
    /// For small blocks, then for large ones.
    pub arenas: [Arena; 2],
    pub blocks: Blocks,
    /// The live blocks of the address layer.
    pub addresses: AHashMap<u64, Slot>,
    pub loans: Loans,
    /// Freed blocks that other streams may still be using.
    pub waiting: Waitlist<Slot>,
    /// Freed blocks that only the home stream may still be using, and whose guards are yet to be checked.
    pub unchecked: Vec<Slot>,
    pub account: Account,
    pub tenure: Tenure,
    /// The allocator has been dropped, so the last free must release the memory.
    pub orphaned: bool,
    pub tape: Tape,
    /// How many trees have its tape paused, whatever the others do.
    pub left_out: isize,
    serial: u64,
}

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
pub(super) struct Birth {
    pub graph: u64,
    /// `None` if nothing tells us when it is written: it is persistent, or its capture attached.
    pub writer: Option<Arc<Writer>>,
    /// The stream that it was allocated on.
    pub stream: BoundStream,
    pub stack: Stack,
    /// An output of that graph accounts for it.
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
        }
    }

    #[inline]
    pub(super) fn len(self) -> u64 {
        span_len(self.bytes, self.guarded)
    }

    #[inline]
    pub(super) fn arena(self) -> usize {
        usize::from(self.bytes > SMALL)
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
pub(super) struct Blocks([Vec<Block>; 2]);

impl Blocks {
    pub(super) fn live(&self) -> impl Iterator<Item = &Block> {
        self.0.iter().flatten().filter(|block| block.owners > 0 && !block.transient)
    }

    /// Those that have their bytes: the live ones and the pending ones, each with its arena.
    pub(super) fn occupants(&self) -> impl Iterator<Item = (usize, &Block)> {
        let arenas = self.0.iter().enumerate();
        let all = arenas.flat_map(|(arena, blocks)| blocks.iter().map(move |block| (arena, block)));
        all.filter(|(_, block)| block.pending || (block.owners > 0 && !block.transient))
    }

    /// Those that have an owner or a pin.
    pub(super) fn all(&self) -> impl Iterator<Item = (Slot, &Block)> {
        let arenas = self.0.iter().enumerate().flat_map(|(arena, blocks)| {
            blocks
                .iter()
                .enumerate()
                .map(move |(index, block)| (Slot::new(arena, NodeId::from_index(index)), block))
        });
        arenas.filter(|(_, block)| block.owners > 0 || block.pins > 0)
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
    fn make_room(&mut self, slot: Slot) -> &mut Block {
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

impl Lane {
    /// Moves a new, empty lane into a shell, and lets `set_up` finish it.
    pub(super) fn open(
        core: &Arc<Core>,
        name: Arc<str>,
        backing: Backing,
        ledger: Arc<Ledger>,
        set_up: impl FnOnce(&mut Lane),
    ) -> LaneRef {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let vacant = VACANT_SHELLS.lock().pop();
        let shell = vacant.unwrap_or_else(|| Box::leak(Box::new(Shell(Mutex::new(None)))));
        let this = LaneRef { shell, id: NEXT_ID.fetch_add(1, Ordering::Relaxed) };
        let backing = if core.device.has_virtual_memory() { backing } else { Backing::Segments };
        let mut lane = Lane {
            this,
            core: core.clone(),
            name,
            home: None,
            graphs: None,
            arenas: [Arena::new(backing), Arena::new(backing)],
            blocks: Blocks(Default::default()),
            addresses: AHashMap::new(),
            loans: Loans::default(),
            waiting: Waitlist::new(),
            unchecked: Vec::new(),
            account: Account::open(ledger, core.ledger.clone()),
            tenure: Tenure::Untested,
            orphaned: false,
            tape: Tape::new(core.history.clone()),
            left_out: 0,
            serial: 0,
        };
        set_up(&mut lane);
        *shell.0.lock() = Some(lane);
        this
    }

    /// Makes a block from the first free span that fits.
    #[inline]
    pub(super) fn take(&mut self, request: Request) -> Option<Slot> {
        let arena = request.arena();
        let slot = Slot::new(arena, self.arenas[arena].heap.allocate(request.len())?);
        self.commit(slot, request);
        Some(slot)
    }

    /// Makes a block with one owner from the span at `slot`.
    #[inline]
    pub(super) fn commit(&mut self, slot: Slot, request: Request) {
        let address = self.arenas[slot.arena()].heap.span(slot.node()).start;
        self.new_block(slot, address, request);
        if request.raw {
            self.addresses.insert(address, slot);
        }
        self.account.allocated(request.bytes, request.len());
    }

    #[inline]
    pub(super) fn new_block(&mut self, slot: Slot, address: u64, request: Request) -> &mut Block {
        self.serial += 1;
        let block = self.blocks.make_room(slot);
        (block.serial, block.address, block.requested) = (self.serial, address, request.bytes);
        (block.site, block.raw, block.guarded, block.owners) =
            (request.site, request.raw, request.guarded, 1);
        block
    }

    /// Blocks that are allocated from now on have a higher serial number.
    pub(super) fn serial(&self) -> u64 {
        self.serial
    }

    /// Returns the span at `slot` to its heap.
    #[inline]
    pub(super) fn vacate(&mut self, slot: Slot) {
        self.arenas[slot.arena()].heap.free(slot.node());
    }

    #[inline]
    pub(super) fn block_ref(&self, slot: Slot) -> BlockRef {
        BlockRef { lane: self.this, slot }
    }
}

impl LaneRef {
    /// Unique in the process, and not 0.
    pub(super) fn number(self) -> u64 {
        self.id
    }

    /// Locks the lane, unless it has gone. A lane stays while it has a block or a pool handle.
    #[inline]
    pub(super) fn lock(self) -> Option<LaneGuard> {
        MutexGuard::try_map(self.shell.0.lock(), |lane| {
            lane.as_mut().filter(|lane| lane.this == self)
        })
        .ok()
    }

    /// Ends the lane if `is_finished`, and says whether it did.
    pub(super) fn close_if(self, is_finished: impl FnOnce(&Lane) -> bool) -> bool {
        let mut shell = self.shell.0.lock();
        let mut closed = shell.take_if(|lane| lane.this == self && is_finished(lane));
        // A snapshot that finds the lane gone must find its last events in the ring.
        closed.iter_mut().for_each(|lane| lane.tape.seal());
        drop(shell);
        closed.inspect(|_| VACANT_SHELLS.lock().push(self.shell)).is_some()
    }
}

impl PartialEq for LaneRef {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Eq for LaneRef {}

impl Hash for LaneRef {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}
