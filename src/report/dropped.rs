//! What a graph reports when an input has lost its owners.

use std::fmt;

use super::{BlockInfo, Quoted, agree, list_blocks};

/// The blocks that a graph would read although their owners have let them go.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Dropped {
    /// The graph's name.
    pub graph: String,
    /// The blocks, largest first.
    pub blocks: Vec<BlockInfo>,
    /// The first node to use one of them, if the audit has found any.
    pub first_use: Option<Use>,
}

/// One node's use of a block.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Use {
    /// The node's place in the order of capture, from 0.
    pub node: usize,
    /// What the node does, such as `kernel gemm` or `a copy`.
    pub operation: String,
    /// Which of a kernel's parameters holds the address, from 0.
    pub parameter: Option<usize>,
}

impl fmt::Display for Dropped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (graph, count) = (Quoted(&self.graph), self.blocks.len());
        let blocks = agree(count, "block that has", "blocks that have");
        write!(
            f,
            "graph {graph} uses {count} {blocks} been dropped or replaced since its capture"
        )?;
        list_blocks(f, &self.blocks)?;
        if let Some(Use { node, operation, .. }) = &self.first_use {
            write!(f, "\n  the first use is in node {node} ({operation})")?;
        }
        f.write_str("\nnote: the graph has not run")?;
        f.write_str("\nhelp: keep its inputs and write to them in place, or capture it again")
    }
}
