//! A tree, as text.

use std::fmt;

use ahash::AHashMap;

use super::GraphTree;
use super::path::Position;
use crate::report::Bytes;

/// One line for each graph, indented under the one that it follows.
impl<K> fmt::Display for GraphTree<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tree = &self.tree;
        let frozen = if tree.frozen { ", frozen" } else { "" };
        write!(
            f,
            "tree {:?}: graphs {}, {}{frozen}",
            tree.pool.name(),
            tree.nodes.len(),
            Bytes(tree.bytes())
        )?;
        let mut children: AHashMap<_, Vec<_>> = AHashMap::new();
        for (id, node) in tree.nodes.iter() {
            children.entry(node.parent).or_default().push(id);
        }
        let mut below = |parent, depth| {
            children.remove(&parent).into_iter().flatten().rev().map(move |id| (id, depth))
        };
        let mut stack: Vec<_> = below(None, 1).collect();
        while let Some((id, depth)) = stack.pop() {
            let node = &tree.nodes[id];
            let writes = Bytes(node.graph.written_bytes());
            let here = if tree.path.position == Position::After(id) { " <- last call" } else { "" };
            let indent = "  ".repeat(depth);
            let name = node.graph.name();
            write!(f, "\n{indent}{name}: writes {writes}, replays {}{here}", node.replays)?;
            stack.extend(below(Some(id), depth + 1));
        }
        Ok(())
    }
}

impl<K> fmt::Debug for GraphTree<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
