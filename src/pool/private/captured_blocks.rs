//! The blocks that recordings have allocated, and the count that makes the leak check O(1).

use ahash::AHashMap;

use super::BranchSet;
use crate::device::BoundStream;
use crate::pool::memory::{BlockState, Memory, SideTable, Slot, Validity, ensure};

/// What is known about a block that a recording has allocated.
#[derive(Clone)]
pub(crate) struct CapturedBlock {
    /// The number of that recording.
    graph: u64,
    /// The stream that the block was allocated on.
    stream: BoundStream,
    /// Whether an output accounts for the block, or it has been freed and needs no accounting for.
    claimed: bool,
    /// The branches of that recording that have used the block.
    branches: BranchSet,
}

impl CapturedBlock {
    pub(super) fn new(graph: u64, stream: BoundStream, claimed: bool) -> Self {
        Self { graph, stream, claimed, branches: BranchSet::new() }
    }

    pub(crate) fn graph(&self) -> u64 {
        self.graph
    }

    pub(crate) fn branches(&self) -> &BranchSet {
        &self.branches
    }
}

#[derive(Default)]
pub(crate) struct CapturedBlocks {
    table: SideTable<CapturedBlock>,
    /// How many live blocks no output has claimed. Some may be left from a capture that failed.
    unclaimed: usize,
    /// Every live block of the pool, by address. It is made when first needed, and a restore drops it.
    by_address: Option<AHashMap<u64, Slot>>,
}

impl CapturedBlocks {
    pub(crate) fn get(&self, slot: Slot) -> Option<&CapturedBlock> {
        self.table.get(slot)
    }

    /// The stream that a block was allocated on.
    pub(crate) fn stream(&self, slot: Slot) -> Option<&BoundStream> {
        self.get(slot).map(|block| &block.stream)
    }

    pub(super) fn is_from(&self, slot: Slot, graph: u64) -> bool {
        self.get(slot).is_some_and(|block| block.graph == graph)
    }

    pub(crate) fn has_unclaimed(&self) -> bool {
        self.unclaimed > 0
    }

    pub(crate) fn is_unclaimed(&self, slot: Slot) -> bool {
        self.get(slot).is_some_and(|block| !block.claimed)
    }

    pub(super) fn add(&mut self, memory: &Memory, slot: Slot, block: CapturedBlock) {
        self.unclaimed += usize::from(!block.claimed);
        self.table.insert(slot, block);
        if let Some(index) = &mut self.by_address {
            index.insert(memory[slot].address, slot);
        }
    }

    /// Adds a block that a restore has made anew, as a copy of one that has gone.
    pub(crate) fn add_restored(&mut self, memory: &Memory, slot: Slot, block: &CapturedBlock) {
        self.add(memory, slot, CapturedBlock { claimed: true, ..block.clone() });
    }

    /// Notes that `branch` has used the block, if it is the block of recording number `graph`.
    pub(super) fn add_branch(&mut self, slot: Slot, graph: u64, branch: usize) {
        if let Some(block) = self.table.get_mut(slot).filter(|block| block.graph == graph)
            && let Err(position) = block.branches.binary_search(&branch)
        {
            block.branches.insert(position, branch);
        }
    }

    /// Accounts for a block, and says whether it was unaccounted for until now.
    pub(crate) fn claim(&mut self, slot: Slot) -> bool {
        let Some(block) = self.table.get_mut(slot).filter(|block| !block.claimed) else {
            return false;
        };
        block.claimed = true;
        self.unclaimed -= 1;
        true
    }

    pub(super) fn unclaim(&mut self, slot: Slot) {
        if let Some(block) = self.table.get_mut(slot).filter(|block| block.claimed) {
            block.claimed = false;
            self.unclaimed += 1;
        }
    }

    /// Notes that a block is no longer live, and returns the branches that have used it.
    pub(super) fn freed(&mut self, memory: &Memory, slot: Slot) -> BranchSet {
        if let Some(index) = &mut self.by_address {
            index.remove(&memory[slot].address);
        }
        self.claim(slot);
        let block = self.table.get_mut(slot);
        block.map(|block| std::mem::take(&mut block.branches)).unwrap_or_default()
    }

    /// Drops a block's entry, and returns the stream that it was allocated on.
    #[inline]
    pub(crate) fn forget(&mut self, slot: Slot) -> Option<BoundStream> {
        let block = self.table.remove(slot)?;
        self.unclaimed -= usize::from(!block.claimed);
        Some(block.stream)
    }

    /// Every live block of the pool, by address.
    pub(crate) fn by_address(&mut self, memory: &Memory) -> &AHashMap<u64, Slot> {
        self.by_address.get_or_insert_with(|| index_of(memory))
    }

    /// Call this when blocks have become live or transient without being allocated or freed.
    pub(crate) fn drop_index(&mut self) {
        self.by_address = None;
    }

    pub(super) fn validate(&self, memory: &Memory) -> Validity {
        let mut unclaimed = 0;
        for (slot, block) in self.table.iter() {
            ensure!(
                memory[slot].is_reachable(),
                "{slot:?} has gone, but is still a captured block"
            );
            let is_live = memory[slot].state == BlockState::Live;
            ensure!(block.claimed || is_live, "{slot:?} is unclaimed, but not live");
            unclaimed += usize::from(!block.claimed);
        }
        ensure!(
            unclaimed == self.unclaimed,
            "{unclaimed} blocks are unclaimed, but {} are counted",
            self.unclaimed
        );
        let is_current = self.by_address.as_ref().is_none_or(|index| *index == index_of(memory));
        ensure!(is_current, "the index of live blocks is out of date");
        Ok(())
    }
}

fn index_of(memory: &Memory) -> AHashMap<u64, Slot> {
    memory.live().map(|(slot, block)| (block.address, slot)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pool::memory::fixtures::{device, memory_of, take};

    #[test]
    fn a_block_is_accounted_for_once_whether_it_is_claimed_or_freed() {
        let device = device();
        let stream = device.new_stream().unwrap();
        let mut memory = memory_of(&device, 1);
        let mut captured = CapturedBlocks::default();
        let [output, scratch] = [(); 2].map(|()| take(&mut memory, 512));
        for slot in [output, scratch] {
            captured.add(&memory, slot, CapturedBlock::new(1, stream.bind(), false));
        }

        assert!(captured.claim(output));
        assert!(!captured.claim(output));
        assert!(captured.has_unclaimed());
        captured.freed(&memory, scratch);
        captured.forget(scratch);
        assert!(!captured.has_unclaimed());
        captured.unclaim(output);
        assert!(captured.is_unclaimed(output));
        assert_eq!(captured.validate(&memory), Ok(()));
    }
}
