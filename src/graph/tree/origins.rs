//! Working out what each result of a recording is a view of.

use std::ops::Range;

use ahash::AHashMap;

use super::Call;
use super::node::Output;
use crate::pool::BlockId;
use crate::{Buffer, Pool, Result};

/// Where a closure's arguments are in the pool, remembered without keeping them alive.
pub(super) struct Origins<'a> {
    pool: &'a Pool,
    /// The index and the addresses of each argument that is a view of a block.
    arguments: AHashMap<BlockId, Vec<(usize, Range<u64>)>>,
}

#[derive(Default)]
pub(super) struct Results {
    /// What the caller gets.
    pub buffers: Vec<Buffer>,
    /// How a replay makes each of `buffers` again.
    pub outputs: Vec<Output>,
    /// The blocks that the capture has allocated for the results.
    pub fresh: Vec<BlockId>,
    /// Some result is outside the pool, and nobody else owns it. So it is not a constant, but something
    /// that the closure makes anew and a replay cannot.
    pub unrepeatable: bool,
}

impl<'a> Origins<'a> {
    pub(super) fn of(buffers: &[Buffer], pool: &'a Pool) -> Self {
        let locked = pool.lock();
        let mut arguments = AHashMap::<_, Vec<_>>::new();
        for (index, buffer) in buffers.iter().enumerate() {
            if let Some(block) = locked.id(buffer) {
                arguments.entry(block).or_default().push((index, buffer.span()));
            }
        }
        Self { pool, arguments }
    }

    /// Works out where each of the closure's results has come from. Call this inside the capture.
    pub(super) fn trace(&self, mut buffers: Vec<Buffer>, call: &Call<'_>) -> Result<Results> {
        let mut outputs = Vec::new();
        let mut fresh = Vec::new();
        let mut fresh_indices = AHashMap::new();
        for buffer in &mut buffers {
            let len = buffer.len();
            let block = self.pool.lock().id(buffer);
            // A block that no run has written yet must be this capture's.
            let is_fresh = |&block: &BlockId| self.pool.lock().run(block).is_none();
            if let Some((index, offset)) = block.and_then(|block| self.argument(block, buffer)) {
                if call.roles[index].is_copied() {
                    *buffer = call.inputs[index].buffer().view(offset..offset + len)?;
                }
                outputs.push(Output::Input { index, offset, len });
            } else if let Some(block) = block.filter(is_fresh) {
                let index = *fresh_indices.entry(block).or_insert_with(|| {
                    fresh.push(block);
                    fresh.len() - 1
                });
                outputs.push(Output::Fresh { index, address: buffer.address(), len });
            } else {
                // This makes the graph pin the buffer, so the tree will hear when it is dropped.
                buffer.address_on(call.stream)?;
                outputs.push(Output::Outside(buffer.downgrade()));
            }
        }
        let is_only_ours = |(buffer, output): (&Buffer, &Output)| {
            let ours = || buffers.iter().filter(|other| other.shares_block(buffer)).count() as u64;
            matches!(output, Output::Outside(_)) && buffer.owners() == Some(ours())
        };
        let unrepeatable = buffers.iter().zip(&outputs).any(is_only_ours);
        Ok(Results { buffers, outputs, fresh, unrepeatable })
    }

    /// The argument that `buffer` lies within, and how far in.
    fn argument(&self, block: BlockId, buffer: &Buffer) -> Option<(usize, usize)> {
        let inner = buffer.span();
        let contains = |(_, outer): &&(usize, Range<u64>)| {
            outer.start <= inner.start && inner.end <= outer.end
        };
        let (index, outer) = self.arguments.get(&block)?.iter().find(contains)?;
        Some((*index, (inner.start - outer.start) as usize))
    }
}
