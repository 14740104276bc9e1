//! Letting graphs go: for the budget, and when their static inputs have died.

use super::node::Node;
use super::nodes::Exit;
use super::path::Position;
use super::{KeyId, NodeId, Tree};
use crate::Result;
use crate::device::PAGE;

/// After this many replays a graph has repaid its recording, and stops counting towards the limit.
const WORTHWHILE: u64 = 32;

/// A tree remembers this many keys at least, or four for each graph that it may have.
const MIN_KEYS: usize = 4096;

/// Keys and rehearsals may each take one part in this many of the budget.
const NOTES_SHARE: u64 = 16;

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

    /// Brings the tree back within its bytes after a warm-up, or after recording `newest` with
    /// inputs of the given size.
    pub(super) fn keep_to_budget(&mut self, newest: Option<(NodeId, usize)>) -> Result<()> {
        let max_bytes = self.options.max_bytes;
        if max_bytes == u64::MAX
            || self.pool.stats().reserved_bytes + self.bytes_outside_pool() <= max_bytes
        {
            return Ok(());
        }
        self.rehearsals.shrink_to(max_bytes / NOTES_SHARE);
        if let Some((id, input_bytes)) = newest {
            let node = &self.nodes[id];
            let own = node.graph.written_bytes().next_multiple_of(PAGE)
                + node.driver_bytes()
                + node.host_bytes();
            if own > max_bytes {
                // Evicting others would not help, now or later.
                self.keys[node.key].too_large_from = Some(input_bytes);
                self.stats.evicted_for_bytes += self.drop_with_descendants(id, Exit::Forgiven);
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
                Position::After(last) => self.drop_with_descendants(last, Exit::OverBudget),
                Position::Root | Position::OffTree => return Ok(()),
            };
        }
    }

    pub(super) fn bytes(&self) -> u64 {
        self.pool.graph_bytes() + self.bytes_outside_pool()
    }

    fn bytes_outside_pool(&self) -> u64 {
        self.nodes.driver_bytes() + self.host_bytes()
    }

    pub(super) fn host_bytes(&self) -> u64 {
        self.nodes.host_bytes() + self.rehearsals.host_bytes() + self.keys.host_bytes()
    }

    /// Makes room for a new key, and says whether that has forgotten any. Those had no graphs.
    pub(super) fn forget_old_keys(&mut self) -> bool {
        let is_crowded = self.keys.len() >= MIN_KEYS.max(self.options.max_graphs.saturating_mul(4))
            || self.keys.host_bytes() > self.options.max_bytes / NOTES_SHARE;
        // Waiting until the idle keys are the greater part keeps the cost for each new key constant.
        if !is_crowded || self.keys.len() <= 2 * self.nodes.len() + 16 {
            return false;
        }
        self.keys.forget_older_half(&self.nodes.iter().map(|(_, node)| node.key).collect());
        self.nodes.forget_keys(|key| self.keys.contains(key));
        self.rehearsals.forget_keys(|key| self.keys.contains(key));
        true
    }

    /// Drops every graph of `key`, and those that were recorded after them.
    pub(super) fn drop_key(&mut self, key: KeyId) {
        while let Some(id) = self.first_where(|node| node.key == key) {
            self.drop_with_descendants(id, Exit::Forgiven);
        }
    }

    /// Drops the graphs that have lost a static input. Unless a pinned block has died, this is one load.
    #[inline]
    pub(super) fn drop_orphans(&mut self) {
        let orphaned_pins = self.pool.orphaned_pins();
        if std::mem::replace(&mut self.orphaned_pins, orphaned_pins) != orphaned_pins {
            std::hint::cold_path();
            for node in self.nodes.iter_mut() {
                node.lost |= node.graph.has_lost_an_input();
            }
            self.drop_lost();
        }
    }

    pub(super) fn drop_lost(&mut self) {
        while !self.frozen
            && let Some(id) = self.first_where(|node| node.lost)
        {
            self.drop_for_input(id);
        }
    }

    fn first_where(&self, is_wanted: impl Fn(&Node) -> bool) -> Option<NodeId> {
        self.nodes.iter().find(|(_, node)| is_wanted(node)).map(|(id, _)| id)
    }

    pub(super) fn drop_for_input(&mut self, id: NodeId) {
        let exit = if self.nodes[id].replays >= WORTHWHILE { Exit::Forgiven } else { Exit::Wasted };
        // The block may have been a cache that the closure will now fill again.
        self.keys[self.nodes[id].key].primed &= !self.options.first_run_outside;
        self.stats.dropped_for_input += self.drop_with_descendants(id, exit);
    }

    /// Drops `root` and every graph that was recorded after it. Returns how many graphs that was.
    pub(super) fn drop_with_descendants(&mut self, root: NodeId, exit: Exit) -> u64 {
        let depth_below = |id| self.nodes.lineage(Some(id)).position(|ancestor| ancestor == root);
        let mut doomed: Vec<_> =
            self.nodes.iter().filter_map(|(id, _)| Some((depth_below(id)?, id))).collect();
        doomed.sort_unstable();
        for &(_, id) in doomed.iter().rev() {
            self.nodes.remove(id, exit);
            if self.path.position == Position::After(id) {
                self.path.leave_tree();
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
        coldest.map(|id| self.nodes.remove(id, Exit::Forgiven)).is_some()
    }
}
