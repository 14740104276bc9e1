//! One lock's worth of memory: two arenas, and the blocks in them.

use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::addresses::Addresses;
use super::arena::{Arena, Backing};
use super::block::{Block, BlockRef, Blocks, Request, Slot};
use super::core::Core;
use super::discard::Marks;
use super::ledger::{Account, Ledger};
use super::loans::Loans;
use super::reclaim::Tenure;
use super::records::Graphs;
use super::sleep::Nap;
use super::waitlist::Waitlist;
use crate::device::BoundStream;
use crate::history::Tape;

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
    pub addresses: Addresses,
    pub loans: Loans,
    /// Freed blocks that other streams may still be using.
    pub waiting: Waitlist<Slot>,
    /// Freed blocks that only the home stream may still be using, and whose guards are yet to be checked.
    pub unchecked: Vec<Slot>,
    /// Present while it is asleep.
    pub nap: Option<Box<Nap>>,
    pub marks: Marks,
    pub account: Account,
    pub tenure: Tenure,
    /// The allocator has been dropped, so the last free must release the memory.
    pub orphaned: bool,
    pub tape: Tape,
    /// How many trees have its tape paused, whatever the others do.
    pub left_out: isize,
    serial: u64,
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
            blocks: Blocks::default(),
            addresses: Addresses::default(),
            loans: Loans::default(),
            waiting: Waitlist::new(),
            unchecked: Vec::new(),
            nap: None,
            marks: Marks::default(),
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

    /// Makes a block from the first free span that fits, and gives its address too.
    #[inline(always)]
    pub(super) fn take(&mut self, request: Request) -> Option<(Slot, u64)> {
        let arena = request.arena();
        let slot = Slot::new(arena, self.arenas[arena].heap.allocate(request.len())?);
        Some((slot, self.commit(slot, request)))
    }

    /// Makes a block with one owner from the span at `slot`, and returns its address.
    #[inline(always)]
    pub(super) fn commit(&mut self, slot: Slot, request: Request) -> u64 {
        let address = self.arenas[slot.arena()].heap.span(slot.node()).start;
        self.new_block(slot, address, request);
        if request.raw {
            self.addresses.insert(address, slot);
        }
        self.account.allocated(request.bytes, request.len());
        address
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
    #[inline(always)]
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
        closed.iter_mut().for_each(Lane::end_nap);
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
