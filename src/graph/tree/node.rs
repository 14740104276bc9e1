//! One recorded call: when it can stand in for another, and replaying it if so.

use super::copies::Copies;
use super::input::{Handle, Input, Role};
use super::path::Path;
use super::{Call, KeyId, NodeId};
use crate::pool::{LockedPool, OutputPlace, Replayer};
use crate::{Buffer, Pool, Result, WeakBuffer};

/// One graph of a tree. It holds only addresses and weak references, and so keeps no buffer alive.
pub(super) struct Node {
    pub key: KeyId,
    pub parent: Option<NodeId>,
    pub graph: Replayer,
    pub inputs: Vec<Binding>,
    pub copies: Copies,
    /// The inputs that join the path, by index, and where they are. They come before `fresh`.
    pub kept: Vec<(usize, OutputPlace)>,
    /// Where the graph leaves the blocks that it adds to the path.
    pub fresh: Vec<OutputPlace>,
    pub outputs: Vec<Output>,
    /// The indices in `outputs` of those that are not views of `fresh` blocks.
    pub aliases: Vec<usize>,
    /// The earlier outputs of the path that the graph is the first to overwrite, by index.
    pub overwrites: Vec<usize>,
    /// How many graphs have been recorded after this one.
    pub children: usize,
    /// The graph depends on a buffer that has died, so it must not replay again.
    pub lost: bool,
    pub last_used: u64,
    pub replays: u64,
}

/// Where the graph reads one input.
pub(super) enum Binding {
    Fixed(WeakBuffer),
    /// In the pool, with the role `OnPath` or `Kept`.
    InPlace {
        role: Role,
        address: u64,
        len: usize,
    },
    Copied {
        to: u64,
        len: usize,
    },
}

/// What one of the call's results is a view of.
pub(super) enum Output {
    /// One of the node's `fresh` blocks, which are numbered in order of their first appearance.
    Fresh {
        index: usize,
        address: u64,
        len: usize,
    },
    /// An input: the caller's own buffer, even if the graph reads a copy.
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
        pool: &LockedPool,
    ) -> Result<(), Mismatch> {
        let binds = |((binding, input), &role): ((&Binding, &Input<'_>), &Role)| {
            let buffer = input.buffer();
            match *binding {
                Binding::Fixed(ref fixed) => role == Role::Fixed && fixed.is(buffer),
                Binding::InPlace { role: recorded, address, len } => {
                    (recorded, address, len) == (role, buffer.address(), buffer.len())
                }
                Binding::Copied { len, .. } => role.is_copied() && len == buffer.len(),
            }
        };
        let is_in_place = |(index, place): &(usize, OutputPlace)| {
            pool.id(call.inputs[*index].buffer())
                .is_some_and(|block| pool.place(block).span == place.span)
        };
        if self.inputs.len() != call.inputs.len()
            || !self.inputs.iter().zip(&call.inputs).zip(&call.roles).all(binds)
            || !self.kept.iter().all(is_in_place)
        {
            return Err(Mismatch::Input);
        }
        // A block may be overwritten if it is dead, or if the call is being given its only handles.
        for &index in &self.overwrites {
            let block = path.blocks[index];
            let owners = pool.owners(block) as usize;
            let is_given = |input: &&Input<'_>| match &input.handle {
                Handle::Given(buffer) => pool.id(buffer) == Some(block),
                Handle::Lent(_) => false,
            };
            if owners > 0 && owners > call.inputs.iter().filter(is_given).count() {
                return Err(Mismatch::Output);
            }
        }
        Ok(())
    }

    /// The results that are not new blocks, in order. `None` if the graph can never replay again.
    #[inline]
    pub(super) fn aliased(&self, call: &Call<'_>) -> Option<Vec<Buffer>> {
        if self.lost || !self.graph.inputs_are_intact() {
            return None;
        }
        let resolve = |&alias: &usize| match self.outputs[alias] {
            Output::Input { index, offset, len } => {
                call.inputs[index].buffer().view(offset..offset + len).ok()
            }
            Output::Outside(ref buffer) => buffer.upgrade(),
            Output::Fresh { .. } => None,
        };
        if self.aliases.is_empty() {
            Some(Vec::new())
        } else {
            self.aliases.iter().map(resolve).collect()
        }
    }

    /// Replays the graph for a call that it admits, and adds its blocks to `path`.
    #[inline]
    pub(super) fn replay(
        &mut self,
        call: &Call<'_>,
        aliased: Vec<Buffer>,
        pool: &Pool,
        path: &mut Path,
    ) -> Result<Vec<Buffer>> {
        for &(index, _) in &self.kept {
            call.inputs[index].buffer().address_on(call.stream)?;
        }
        let mut aliased = aliased.into_iter();
        let _staged = self.copies.aim(call, pool)?;
        self.graph.replay(call.stream, self.copies.transfers(), |pool, run| {
            path.begin_call(run);
            path.blocks.extend(
                self.kept.iter().filter_map(|&(index, _)| pool.id(call.inputs[index].buffer())),
            );
            let first = path.blocks.len();
            let result = |output: &Output| match *output {
                Output::Fresh { index, address, len } if first + index == path.blocks.len() => {
                    let block = pool.add_output(&self.fresh[index], run);
                    path.blocks.push(block);
                    pool.handle(block, address, len)
                }
                Output::Fresh { index, address, len } => {
                    pool.share(path.blocks[first + index], address, len)
                }
                _ => aliased.next().expect("one buffer for each alias"),
            };
            self.outputs.iter().map(result).collect()
        })
    }

    /// The places of the blocks that the graph adds to the path, in order.
    pub(super) fn places(&self) -> impl Iterator<Item = &OutputPlace> {
        self.kept.iter().map(|(_, place)| place).chain(&self.fresh)
    }
}
