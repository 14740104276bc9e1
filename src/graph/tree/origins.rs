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
    /// How to make each of those again.
    pub outputs: Vec<Output>,
    /// The blocks that the capture allocated for them.
    pub fresh: Vec<BlockId>,
    /// One is outside the pool and nobody else owns it. So it is not a constant, but something that the
    /// closure makes anew and a replay cannot.
    pub unrepeatable: bool,
}

impl<'a> Origins<'a> {
    pub(super) fn of(buffers: &[Buffer], pool: &'a Pool) -> Self {
        let (inspector, mut arguments) = (pool.inspect(), AHashMap::<_, Vec<_>>::new());
        for (index, buffer) in buffers.iter().enumerate() {
            if let Some(block) = inspector.id(buffer) {
                arguments.entry(block).or_default().push((index, buffer.span()));
            }
        }
        Self { pool, arguments }
    }

    /// Must be called inside the capture.
    pub(super) fn trace(&self, mut buffers: Vec<Buffer>, call: &Call<'_>) -> Result<Results> {
        let (mut outputs, mut fresh, mut indices) = (Vec::new(), Vec::new(), AHashMap::new());
        for buffer in &mut buffers {
            let (address, len) = (buffer.address(), buffer.len());
            let block = self.pool.inspect().id(buffer);
            outputs.push(
                if let Some((index, offset)) = block.and_then(|block| self.argument(block, buffer))
                {
                    if call.roles[index].is_copied() {
                        *buffer = call.inputs[index].buffer().view(offset..offset + len)?;
                    }
                    Output::Input { index, offset, len }
                } else if let Some(block) =
                    block.filter(|&block| self.pool.inspect().run(block) == 0)
                {
                    let index = *indices.entry(block).or_insert_with(|| {
                        fresh.push(block);
                        fresh.len() - 1
                    });
                    Output::Fresh { index, address, len }
                } else {
                    // A use is how the tree will hear of its end.
                    buffer.address_on(call.stream)?;
                    Output::Outside(buffer.downgrade())
                },
            );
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
