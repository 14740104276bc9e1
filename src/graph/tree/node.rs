//! One recorded call: when it can stand in for another, and replaying it if so.

use smallvec::SmallVec;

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
    /// Where the graph leaves the blocks that it adds to the path.
    pub fresh: Vec<Place>,
    pub outputs: Vec<Output>,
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
        let mut returned = self.outputs.iter().filter_map(|output| match *output {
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
    pub(super) fn aliases(&self, call: &Call<'_>, path: &Path) -> Option<Vec<Buffer>> {
        let alias = |output: &Output| match *output {
            Output::OnPath { index, address, len } => {
                let block = *path.blocks.get(index)?;
                let mut pool = self.graph.pool().inspect();
                Some((pool.owners(block) > 0).then(|| pool.share(block, address, len)))
            }
            Output::Input { index, offset, len } => {
                Some(call.inputs[index].buffer().view(offset..offset + len).ok())
            }
            Output::Outside(ref buffer) => Some(buffer.upgrade()),
        };
        self.outputs.iter().filter_map(alias).collect()
    }

    /// Replays the graph for a call that it admits, and adds its new blocks to `path`.
    pub(super) fn replay(
        &self,
        call: &Call<'_>,
        aliases: Vec<Buffer>,
        path: &mut Path,
    ) -> Result<Vec<Buffer>> {
        let (mut aliases, first) = (aliases.into_iter(), path.blocks.len());
        self.launch(call, |pool, run| {
            path.extend(run, self.fresh.iter().map(|place| pool.lend(place, run)));
            let mut results = Vec::with_capacity(self.outputs.len());
            for output in &self.outputs {
                match *output {
                    Output::OnPath { index, address, len } if index >= first => {
                        results.push(pool.share(path.blocks[index], address, len));
                    }
                    _ => results.extend(aliases.next()),
                }
            }
            results
        })
    }

    /// Copies the call's inputs to where the graph reads them, and launches it.
    #[inline]
    pub(super) fn launch<T>(
        &self,
        call: &Call<'_>,
        then: impl FnOnce(&mut Inspector, u64) -> T,
    ) -> Result<T> {
        let (stream, allocator) = (call.stream, self.graph.pool().allocator());
        let (mut copies, mut staged) = (SmallVec::<[_; 16]>::new(), Vec::new());
        for ((binding, input), &role) in self.inputs.iter().zip(&call.inputs).zip(&call.roles) {
            let Binding::Copied { to, len } = *binding else { continue };
            let mut source = input.buffer();
            if role == Role::Leftover {
                // Its bytes may be where one of these copies is going.
                staged.push(allocator.copy_out(source, stream)?);
                source = &staged[staged.len() - 1];
            }
            let from = allocator.address_on(source, stream)?;
            copies.extend((len > 0).then_some((to..to + len as u64, from)));
        }
        let copy =
            || Ok(copies.iter().try_for_each(|(to, from)| stream.copy(to.clone(), *from))?);
        self.graph.replay(stream, copy, then)
    }
}
