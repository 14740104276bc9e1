//! The leak check: a counter decides, and only a mismatch looks at blocks.

use std::collections::BTreeMap;

use ahash::AHashSet;

use crate::pool::buffer::Buffer;
use crate::pool::engine::PoolHandle;
use crate::pool::lane::{BlockRef, LaneRef, PoolLane, PoolParts, directory};
use crate::pool::memory::{BlockCopy, BlockState, Slot, Symbols, Wait};
use crate::report::{LeakReport, Stray};
use crate::{Error, Result};

/// One output of a recording. Its block is known by its address alone, unless it came from a [`Buffer`].
#[derive(Clone, Copy)]
pub(crate) struct Claim {
    address: u64,
    block: Option<BlockRef>,
}

impl Claim {
    /// `None` if the buffer has no block.
    pub(crate) fn of_buffer(buffer: &Buffer) -> Option<Self> {
        buffer.block().map(|block| Self { address: buffer.address(), block: Some(block) })
    }

    /// `None` for the address 0.
    pub(crate) fn of_address(address: u64) -> Option<Self> {
        (address != 0).then_some(Self { address, block: None })
    }

    /// The same claim, for use once its buffer may have gone.
    pub(crate) fn by_address(&self) -> Self {
        Self { block: None, ..*self }
    }
}

/// Accounts for blocks as outputs of the open recording.
pub(super) fn claim(lane: &mut PoolLane, claims: &[Claim]) {
    let this = lane.this();
    let PoolParts { memory, pool, .. } = lane.parts();
    for &Claim { address, block } in claims {
        let slot = match block {
            Some(block) if block.lane == this && memory[block.slot].owners > 0 => Some(block.slot),
            Some(_) => None,
            None => memory
                .raw_at(address)
                .or_else(|| pool.captured_mut().by_address(memory).get(&address).copied()),
        };
        let is_new = slot.is_some_and(|slot| pool.captured_mut().claim(slot));
        let Some(recording) = pool.recording_mut() else { return };
        match slot {
            Some(slot) if is_new => recording.add_output(memory.id(slot)),
            Some(_) => {}
            None => recording.add_stray_claim(address),
        }
    }
}

/// Passes if every live block of the pool is claimed, and each of the open recording's claims was for a
/// block of the pool.
pub(super) fn check_recording(lane: PoolLane) -> Result<()> {
    let Some(recording) = lane.pool().recording() else { return Ok(()) };
    if !lane.pool().captured().has_unclaimed() && recording.stray_claims().is_empty() {
        return Ok(());
    }
    let graph = Some(recording.writer().name().to_string());
    let strays = recording.stray_claims().to_vec();
    let live_outputs = recording.outputs().iter().filter_map(|&id| lane.memory().owned(id));
    let outputs = live_outputs.map(|block| block.address).collect();
    let report = report(lane, is_unclaimed, strays);
    Err(Error::Leak(Box::new(LeakReport { graph, outputs, ..report })))
}

/// Gives `lane` back, still locked, if an output has claimed each of its live blocks.
pub(super) fn check_all_claimed(lane: PoolLane) -> Result<PoolLane> {
    if lane.pool().captured().has_unclaimed() {
        return Err(Error::Leak(Box::new(report(lane, is_unclaimed, Vec::new()))));
    }
    Ok(lane)
}

/// Passes if the pool's live blocks are exactly those that start at the `declared` addresses.
pub(crate) fn check_live(pool: &PoolHandle, declared: AHashSet<u64>) -> Result<()> {
    let mut lane = pool.lock();
    let PoolParts { memory, pool, .. } = lane.parts();
    memory.counters().update(|stats| stats.live_checks += 1);
    let live = pool.captured_mut().by_address(memory);
    let strays: Vec<_> =
        declared.iter().copied().filter(|address| !live.contains_key(address)).collect();
    if strays.is_empty() && declared.len() == live.len() {
        return Ok(());
    }
    let is_undeclared = |lane: &PoolLane, slot| !declared.contains(&lane.memory()[slot].address);
    Err(Error::Leak(Box::new(report(lane, is_undeclared, strays))))
}

fn is_unclaimed(lane: &PoolLane, slot: Slot) -> bool {
    lane.pool().captured().is_unclaimed(slot)
}

/// Takes the snapshot, and resolves its stacks once the pool is unlocked.
#[cold]
fn report(
    lane: PoolLane,
    is_unaccounted: impl Fn(&PoolLane, Slot) -> bool,
    mut strays: Vec<u64>,
) -> LeakReport {
    let memory = lane.memory();
    memory.counters().update(|stats| stats.snapshots += 1);
    let mut unaccounted = Vec::new();
    let mut pending = Vec::new();
    for (slot, block) in memory.occupying() {
        match block.state {
            BlockState::Live if is_unaccounted(&lane, slot) => {
                unaccounted.push(memory.copy_of(slot))
            }
            BlockState::Pending(Wait::Pins | Wait::Streams) => pending.push(memory.copy_of(slot)),
            _ => {}
        }
    }
    let pool = lane.name().to_owned();
    drop(lane);

    strays.sort_unstable();
    strays.dedup();
    let mut found = locate(&strays);
    let mut symbols = Symbols::default();
    let unaccounted = symbols.blocks(unaccounted);
    let pending = symbols.blocks(pending);
    let describe = |address| {
        let found = found.remove(&address).map(|(block, pool)| (symbols.block(block), pool));
        Stray { address, found }
    };
    let strays = strays.into_iter().map(describe).collect();
    LeakReport { pool, graph: None, unaccounted, pending, strays, outputs: Vec::new(), work: None }
}

/// For each of the sorted `addresses` that lies in a live block, that block and the name of its pool.
fn locate(addresses: &[u64]) -> BTreeMap<u64, (BlockCopy, String)> {
    let lanes: AHashSet<_> =
        addresses.iter().filter_map(|&address| directory::lane_at(address)).collect();
    let mut found = BTreeMap::new();
    for lane in lanes.into_iter().filter_map(LaneRef::lock) {
        for (slot, block) in lane.memory().live() {
            let first = addresses.partition_point(|&address| address < block.address);
            for &address in addresses[first..].iter().take_while(|&at| block.span().contains(at)) {
                found.insert(address, (lane.memory().copy_of(slot), lane.name().to_owned()));
            }
        }
    }
    found
}
