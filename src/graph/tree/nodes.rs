//! The shape of a tree.

use std::ops::{Index, IndexMut};

use ahash::AHashMap;
use smallvec::SmallVec;

use super::node::Node;
use super::{KeyId, NodeId};

/// The driver's own memory for an executable graph. It gives no figure, so these are upper bounds on
/// what driver 580 took on an H200: 76 to 113 KiB a graph, and about 3 KiB a kernel.
const BYTES_PER_GRAPH: u64 = 128 << 10;
const BYTES_PER_NODE: u64 = 4 << 10;

#[derive(Default)]
pub(super) struct Nodes {
    all: slab::Slab<Node>,
    branches: AHashMap<(Option<NodeId>, KeyId), Branch>,
    driver_bytes: u64,
    host_bytes: u64,
}

/// The graphs for one key at one point of the tree.
#[derive(Default)]
pub(super) struct Branch {
    /// Oldest first.
    pub nodes: SmallVec<[NodeId; 2]>,
    /// How many graphs have been recorded here, less those whose removal was [`Exit::Forgiven`].
    pub recordings: usize,
    /// The last graph to be removed from here did not fit the budget together with its path.
    pub over_budget: bool,
}

/// How a graph's removal counts towards the limit on recording it again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Exit {
    Forgiven,
    Wasted,
    OverBudget,
}

impl Node {
    pub(super) fn driver_bytes(&self) -> u64 {
        BYTES_PER_GRAPH + BYTES_PER_NODE * self.graph.nodes() as u64
    }
}

impl Nodes {
    pub(super) fn len(&self) -> usize {
        self.all.len()
    }

    pub(super) fn driver_bytes(&self) -> u64 {
        self.driver_bytes
    }

    pub(super) fn host_bytes(&self) -> u64 {
        self.host_bytes
    }

    /// Forgets how often the keys that are not `known` have been recorded. They have no graphs.
    pub(super) fn forget_keys(&mut self, is_known: impl Fn(KeyId) -> bool) {
        self.branches.retain(|&(_, key), _| is_known(key));
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (NodeId, &Node)> {
        self.all.iter()
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Node> {
        self.all.iter_mut().map(|(_, node)| node)
    }

    #[inline]
    pub(super) fn branch(&self, parent: Option<NodeId>, key: KeyId) -> Option<&Branch> {
        self.branches.get(&(parent, key))
    }

    /// `node`, its parent, and so on up to a root.
    pub(super) fn lineage(&self, node: Option<NodeId>) -> impl Iterator<Item = NodeId> {
        std::iter::successors(node, |&id| self[id].parent)
    }

    pub(super) fn insert(&mut self, node: Node) -> NodeId {
        if let Some(parent) = node.parent {
            self[parent].children += 1;
        }
        self.driver_bytes += node.driver_bytes();
        self.host_bytes += node.host_bytes();
        let branch = self.branches.entry((node.parent, node.key)).or_default();
        let id = self.all.insert(node);
        branch.nodes.push(id);
        branch.recordings += 1;
        id
    }

    /// Removes a node that has no children.
    pub(super) fn remove(&mut self, id: NodeId, exit: Exit) {
        let node = self.all.remove(id);
        if let Some(parent) = node.parent {
            self[parent].children -= 1;
        }
        self.driver_bytes -= node.driver_bytes();
        self.host_bytes -= node.host_bytes();
        if let Some(branch) = self.branches.get_mut(&(node.parent, node.key)) {
            branch.nodes.retain(|&mut other| other != id);
            branch.recordings -= usize::from(exit == Exit::Forgiven);
            branch.over_budget = exit == Exit::OverBudget;
        }
        self.branches.retain(|&(parent, _), branch| parent != Some(id) && branch.recordings > 0);
    }
}

impl Index<NodeId> for Nodes {
    type Output = Node;

    #[inline]
    fn index(&self, id: NodeId) -> &Node {
        &self.all[id]
    }
}

impl IndexMut<NodeId> for Nodes {
    #[inline]
    fn index_mut(&mut self, id: NodeId) -> &mut Node {
        &mut self.all[id]
    }
}
