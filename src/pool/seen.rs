//! Describing blocks for a report: quickly under a lane's lock, and with symbols afterwards.

use std::panic::Location;

use ahash::AHashMap;

use super::block::Block;
use crate::history::Stack;
use crate::report::{BlockInfo, Frame};

/// A block as it was at one moment.
#[derive(Clone)]
pub(super) struct Seen {
    pub address: u64,
    pub bytes: u64,
    pub site: &'static Location<'static>,
    pub stack: Stack,
}

impl From<&Block> for Seen {
    fn from(block: &Block) -> Self {
        let born = block.birth.as_ref().map(|birth| &birth.stack);
        let stack = born.or(block.watch.as_ref().map(|watch| &watch.stack));
        let recorded = block.stack.as_ref().map(|stack| Stack::of(stack.addresses()));
        Self {
            address: block.address,
            bytes: block.requested,
            site: block.site,
            stack: recorded.or_else(|| stack.cloned()).unwrap_or_default(),
        }
    }
}

/// Resolves each stack of a report once. That reads debug information, so hold no lock.
#[derive(Default)]
pub(super) struct Symbols(AHashMap<Stack, Vec<Frame>>);

impl Symbols {
    pub(super) fn stack(&mut self, stack: Stack) -> Vec<Frame> {
        self.0.entry(stack).or_insert_with_key(Stack::resolve).clone()
    }

    pub(super) fn block(&mut self, Seen { address, bytes, site, stack }: Seen) -> BlockInfo {
        BlockInfo { address, bytes, site, stack: self.stack(stack) }
    }

    /// Largest first.
    pub(super) fn blocks(&mut self, mut blocks: Vec<Seen>) -> Vec<BlockInfo> {
        blocks.sort_by_key(|block| (std::cmp::Reverse(block.bytes), block.address));
        blocks.into_iter().map(|block| self.block(block)).collect()
    }
}
