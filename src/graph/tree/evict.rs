//! Letting graphs go: for the budget, and when their static inputs have died.

use super::path::Position;
use super::{NodeId, Tree};
use crate::Result;

impl Tree {
    /// Evicts until there is room for one more graph, and says whether there is.
    pub(super) fn make_room(&mut self) -> bool {
        while self.nodes.len() >= self.options.max_graphs {
            if !self.evict_coldest() {
                return false;
            }
            self.stats.evicted_for_graphs += 1;
        }
        true
    }

    /// Brings the tree back within its bytes after a warm-up, or after recording `newest`.
    pub(super) fn keep_to_budget(&mut self, newest: Option<NodeId>) -> Result<()> {
        let max_bytes = self.options.max_bytes;
        if self.pool.stats().reserved_bytes + self.nodes.driver_bytes() <= max_bytes {
            return Ok(());
        }
        if let Some(id) = newest {
            let node = &self.nodes[id];
            let own = node.graph.writes().iter().map(|span| span.end - span.start).sum::<u64>()
                + node.driver_bytes();
            if own > max_bytes {
                // Evicting others would not help, now or later.
                self.keys[node.key].too_large = true;
                self.stats.evicted_for_bytes += self.drop_with_descendants(id);
            }
        }
        loop {
            self.pool.trim()?;
            if self.bytes() <= max_bytes {
                return Ok(());
            }
            let position = self.path.position;
            self.stats.evicted_for_bytes += match position {
                _ if self.evict_coldest() => 1,
                // Only the current path is left. This still counts as a recording, so that a path that
                // can never fit is not recorded for ever.
                Position::After(last) => self.drop_with_descendants(last),
                Position::Root | Position::OffTree => return Ok(()),
            };
        }
    }

    pub(super) fn bytes(&self) -> u64 {
        self.pool.graph_bytes() + self.nodes.driver_bytes()
    }

    /// Drops the graphs that have lost a static input. Unless a pinned block has died, this is one load.
    #[inline]
    pub(super) fn drop_orphans(&mut self) {
        let orphaned_pins = self.pool.orphaned_pins();
        if self.frozen || std::mem::replace(&mut self.orphaned_pins, orphaned_pins) == orphaned_pins
        {
            return;
        }
        std::hint::cold_path();
        let orphans: Vec<_> = self
            .nodes
            .iter()
            .filter(|(_, node)| node.graph.has_lost_an_input())
            .map(|(id, _)| id)
            .collect();
        for id in orphans {
            self.stats.dropped_for_input += self.drop_with_descendants(id);
        }
    }

    /// Says how many graphs that was: none if `root` has gone already.
    pub(super) fn drop_with_descendants(&mut self, root: NodeId) -> u64 {
        let depth_below = |id| self.nodes.lineage(Some(id)).position(|ancestor| ancestor == root);
        let mut doomed: Vec<_> =
            self.nodes.iter().filter_map(|(id, _)| Some((depth_below(id)?, id))).collect();
        doomed.sort_unstable();
        for &(_, id) in doomed.iter().rev() {
            self.nodes.remove(id, false);
            if self.path.position == Position::After(id) {
                self.path.position = Position::OffTree;
            }
        }
        doomed.len() as u64
    }

    /// Evicts the least recently used graph that has no children and is not on the path.
    fn evict_coldest(&mut self) -> bool {
        let leaves = self
            .nodes
            .iter()
            .filter(|&(id, node)| node.children == 0 && self.path.position != Position::After(id));
        let coldest = leaves.min_by_key(|(_, node)| node.last_used).map(|(id, _)| id);
        coldest.map(|id| self.nodes.remove(id, true)).is_some()
    }
}
