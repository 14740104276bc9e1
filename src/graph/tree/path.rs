//! The calls that a tree has made since it was last at its root.

use super::NodeId;
use crate::pool::{BlockId, LockedPool};

/// No call of a path overwrites a block of the path that is still in use, so all of those are intact.
#[derive(Default)]
pub(super) struct Path {
    pub position: Position,
    /// Every block that the path's calls have added, in order. An index into this means the same on every
    /// pass through a node. The list is also the checkpoint to restore before the next recording.
    pub blocks: Vec<BlockId>,
    pub calls: usize,
    /// The number of the path's first run.
    first_run: u64,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Position {
    #[default]
    Root,
    After(NodeId),
    /// After a warm-up, or a graph that has since gone. Only warm-ups can follow.
    OffTree,
}

impl Path {
    pub(super) fn end(&mut self) {
        self.blocks.clear();
        self.position = Position::Root;
        self.calls = 0;
    }

    /// Notes that the latest call has no node, so that only warm-ups can follow it.
    pub(super) fn leave_tree(&mut self) {
        self.position = Position::OffTree;
    }

    /// Notes a call, whose new blocks are to be added next.
    #[inline]
    pub(super) fn begin_call(&mut self, run: u64) {
        if self.calls == 0 {
            self.first_run = run;
        }
        self.calls += 1;
    }

    /// Whether every block of the path has been dropped.
    #[inline]
    pub(super) fn is_dead(&self, pool: &LockedPool) -> bool {
        self.blocks.iter().rev().all(|&block| pool.owners(block) == 0)
    }

    /// Whether `block`, an owned block of the pool, is one of the path's.
    #[inline]
    pub(super) fn has(&self, block: BlockId, pool: &LockedPool) -> bool {
        self.calls > 0 && pool.run(block).is_some_and(|run| run >= self.first_run)
    }
}
