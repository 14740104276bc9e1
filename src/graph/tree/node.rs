//! One recorded call: when it can stand in for another, and replaying it if so.

use super::copies::Copies;
use super::input::{Handle, Input, Role};
use super::path::Path;
use super::{Call, KeyId, NodeId};
use crate::pool::{Inspector, Place, Replayer};
use crate::{Buffer, Result, WeakBuffer};

/// It holds addresses and weak references, and so keeps no buffer alive.
pub(super) struct Node {
    pub key: KeyId,
    pub parent: Option<NodeId>,
    pub graph: Replayer,
    pub inputs: Vec<Binding>,
    pub copies: Copies,
    /// Where the graph leaves the blocks that it adds to the path.
    pub fresh: Vec<Place>,
    pub outputs: Vec<Output>,
    /// The indices in `outputs` of those that are not views of `fresh` blocks.
    pub aliases: Vec<usize>,
    /// The earlier outputs of the path that the graph is the first to overwrite, by index.
    pub overwrites: Vec<usize>,
    /// How many graphs have been recorded after this one.
    pub children: usize,
    pub last_used: u64,
    pub replays: u64,
}

/// Where the graph reads one input.
pub(super) enum Binding {
    Fixed(WeakBuffer),
    OnPath { address: u64, len: usize },
    Copied { to: u64, len: usize },
}

/// What one of the call's results is a view of.
pub(super) enum Output {
    /// A block of the path, which may be one that this call adds.
    OnPath {
        index: usize,
        address: u64,
        len: usize,
    },
    /// An input that is copied. The result is a view of the original.
    Input {
        index: usize,
        offset: usize,
        len: usize,
    },
    Outside(WeakBuffer),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Mismatch {
    /// An input has moved or changed size.
    Input,
    /// An output that the graph would overwrite is still in use.
    Output,
}

impl Node {
    /// Whether replaying this node would do just what the call's closure would.
    #[inline]
    pub(super) fn admits(
        &self,
        call: &Call<'_>,
        path: &Path,
        pool: &mut Inspector,
    ) -> Result<(), Mismatch> {
        let binds = |((binding, input), &role): ((&Binding, &Input<'_>), &Role)| {
            let buffer = input.buffer();
            match *binding {
                Binding::Fixed(ref fixed) => role == Role::Fixed && fixed.is(buffer),
                Binding::OnPath { address, len } => {
                    role == Role::OnPath && (address, len) == (buffer.address(), buffer.len())
                }
                Binding::Copied { len, .. } => role.is_copied() && len == buffer.len(),
            }
        };
        let mut returned = self.aliases.iter().filter_map(|&alias| match self.outputs[alias] {
            Output::OnPath { index, .. } => path.blocks.get(index),
            _ => None,
        });
        if self.inputs.len() != call.inputs.len()
            || !self.inputs.iter().zip(&call.inputs).zip(&call.roles).all(binds)
            || returned.any(|&block| pool.owners(block) == 0)
        {
            return Err(Mismatch::Input);
        }
        // A block may be overwritten if it is dead, or if the call is being given its only handles.
        for &index in &self.overwrites {
            let block = path.blocks[index];
            let owners = pool.owners(block) as usize;
            let is_given = |input: &&Input<'_>| matches!(&input.handle, Handle::Given(buffer) if pool.id(buffer) == Some(block));
            if owners > 0 && owners > call.inputs.iter().filter(is_given).count() {
                return Err(Mismatch::Output);
            }
        }
        Ok(())
    }

    /// The results that are not new blocks, in order. `None` if one of them has just died.
    #[inline]
    pub(super) fn aliased(&self, call: &Call<'_>, path: &Path) -> Option<Vec<Buffer>> {
        let resolve = |&alias: &usize| match self.outputs[alias] {
            Output::OnPath { index, address, len } => {
                let (block, mut pool) = (path.blocks[index], self.graph.pool().inspect());
                (pool.owners(block) > 0).then(|| pool.share(block, address, len))
            }
            Output::Input { index, offset, len } => {
                call.inputs[index].buffer().view(offset..offset + len).ok()
            }
            Output::Outside(ref buffer) => buffer.upgrade(),
        };
        if self.aliases.is_empty() {
            Some(Vec::new())
        } else {
            self.aliases.iter().map(resolve).collect()
        }
    }

    /// Replays the graph for a call that it admits, and adds its new blocks to `path`.
    #[inline]
    pub(super) fn replay(
        &mut self,
        call: &Call<'_>,
        aliased: Vec<Buffer>,
        path: &mut Path,
    ) -> Result<Vec<Buffer>> {
        let (first, mut aliased) = (path.blocks.len(), aliased.into_iter());
        let _staged = self.copies.aim(call, self.graph.pool().allocator())?;
        self.graph.replay(call.stream, self.copies.transfers(), |pool, run| {
            path.begin_call(run);
            let result = |output: &Output| match *output {
                // New blocks are numbered in order of their first appearance.
                Output::OnPath { index, address, len } if index == path.blocks.len() => {
                    let block = pool.lend(&self.fresh[index - first], run);
                    path.blocks.push(block);
                    pool.handle(block, address, len)
                }
                Output::OnPath { index, address, len } if index >= first => {
                    pool.share(path.blocks[index], address, len)
                }
                _ => aliased.next().expect("one buffer for each alias"),
            };
            self.outputs.iter().map(result).collect()
        })
    }
}
