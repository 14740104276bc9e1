//! The leak check: a counter decides, and only a mismatch looks at blocks.

use std::collections::BTreeMap;

use ahash::{AHashMap, AHashSet};

use super::block::{Block, Slot};
use super::lane::{Lane, LaneGuard, LaneRef};
use super::seen::{Seen, Symbols};
use super::{Claim, Pool, Recorder, directory};
use crate::report::{LeakReport, Stray};
use crate::{Error, Result};

impl Recorder {
    /// Accounts for blocks as outputs. A block can be claimed any number of times.
    pub(crate) fn claim(&self, claims: &[Claim]) {
        let lane = &mut *self.pool.lane();
        for &Claim { address, block } in claims {
            let slot = match block {
                Some(block) => Some(block.slot)
                    .filter(|&slot| block.lane == lane.this && lane.blocks[slot].owners > 0),
                None => lane.addresses.get(address).or_else(|| lane.index().get(&address).copied()),
            };
            let Some(graphs) = &mut lane.graphs else { return };
            let Some(recording) = &mut graphs.recording else { return };
            let Some(slot) = slot else {
                recording.strays.push(address);
                continue;
            };
            if let Some(birth) = lane.blocks[slot].birth.as_mut().filter(|birth| !birth.claimed) {
                birth.claimed = true;
                graphs.unclaimed -= 1;
                recording.claimed.push(lane.blocks.id(slot));
            }
        }
    }

    /// Passes if every live block of the pool is claimed, and every claim was for a block of the pool.
    pub(crate) fn check(&self) -> Result<()> {
        let mut lane = self.pool.lane();
        let unclaimed = lane.graphs_mut().unclaimed;
        let Some(recording) =
            lane.recording().filter(|open| unclaimed > 0 || !open.strays.is_empty())
        else {
            return Ok(());
        };
        let (claimed, strays) = (recording.claimed.clone(), recording.strays.clone());
        let outputs =
            claimed.into_iter().filter_map(|id| Some(lane.blocks.owned(id)?.address)).collect();
        let report = report(lane, is_unclaimed, strays);
        Err(Error::Leak(Box::new(LeakReport {
            graph: Some(self.name().to_string()),
            outputs,
            ..report
        })))
    }
}

impl Lane {
    fn index(&mut self) -> &AHashMap<u64, Slot> {
        let index = self.graphs_mut().index.take().unwrap_or_else(|| {
            let mut index = AHashMap::new();
            self.for_each_live(|slot, block| _ = index.insert(block.address, slot));
            index
        });
        self.graphs_mut().index.insert(index)
    }
}

/// Passes `lane` on if an output has claimed each of its live blocks.
pub(super) fn check_claimed(mut lane: LaneGuard) -> Result<LaneGuard> {
    match lane.graphs_mut().unclaimed {
        0 => Ok(lane),
        _ => Err(Error::Leak(Box::new(report(lane, is_unclaimed, Vec::new())))),
    }
}

fn is_unclaimed(block: &Block) -> bool {
    block.birth.as_ref().is_some_and(|birth| !birth.claimed)
}

impl Pool {
    /// Checks that the pool's live blocks are exactly those that start at `addresses`.
    ///
    /// Repeats and zeros are ignored. A check that passes costs a lookup for each address, however
    /// many blocks other pools have. A mismatch is an [`Error::Leak`].
    pub fn check_live(&self, addresses: impl IntoIterator<Item = u64>) -> Result<()> {
        let declared: AHashSet<u64> =
            addresses.into_iter().filter(|&address| address != 0).collect();
        let mut lane = self.lane();
        lane.account.update(|stats| stats.live_checks += 1);
        let live = lane.index();
        let strays: Vec<_> =
            declared.iter().copied().filter(|address| !live.contains_key(address)).collect();
        if strays.is_empty() && declared.len() == live.len() {
            return Ok(());
        }
        Err(Error::Leak(Box::new(report(lane, |block| !declared.contains(&block.address), strays))))
    }
}

/// Takes the snapshot, and resolves its stacks once the pool is unlocked.
#[cold]
fn report(
    lane: LaneGuard,
    is_unaccounted: impl Fn(&Block) -> bool,
    mut strays: Vec<u64>,
) -> LeakReport {
    lane.account.update(|stats| stats.snapshots += 1);
    let unaccounted =
        lane.blocks.live().filter(|block| is_unaccounted(block)).map(Seen::from).collect();
    let waiting = lane.waiting.iter().map(|(&slot, _)| &lane.blocks[slot]);
    let pinned = lane
        .blocks
        .all()
        .map(|(_, block)| block)
        .filter(|block| block.owners == 0 && !block.transient);
    let pending = waiting.chain(pinned).map(Seen::from).collect();
    let pool = lane.name.to_string();
    drop(lane);

    strays.sort_unstable();
    strays.dedup();
    let mut found = locate(&strays);
    let mut symbols = Symbols::default();
    let (unaccounted, pending) = (symbols.blocks(unaccounted), symbols.blocks(pending));
    let stray = |address| {
        let found = found.remove(&address).map(|(block, pool)| (symbols.block(block), pool));
        Stray { address, found }
    };
    let strays = strays.into_iter().map(stray).collect();
    LeakReport { pool, graph: None, unaccounted, pending, strays, outputs: Vec::new() }
}

/// The live blocks that contain the sorted `addresses`, each with its pool's name.
fn locate(addresses: &[u64]) -> BTreeMap<u64, (Seen, String)> {
    let lanes: AHashSet<_> =
        addresses.iter().filter_map(|&address| directory::lane_at(address)).collect();
    let mut found = BTreeMap::new();
    for lane in lanes.into_iter().filter_map(LaneRef::lock) {
        for block in lane.blocks.live() {
            let first = addresses.partition_point(|&address| address < block.address);
            let inside =
                addresses[first..].iter().take_while(|address| block.span().contains(address));
            found.extend(
                inside.map(|&address| (address, (Seen::from(block), lane.name.to_string()))),
            );
        }
    }
    found
}
