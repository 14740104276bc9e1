//! What warm-ups have shown, kept so that recordings can be planned from it.

use std::collections::VecDeque;

use super::{Call, KeyId};
use crate::Pool;
use crate::pool::{BlockId, Lifetimes};

/// A tree remembers the lifetimes of only this many keys.
const MAX_KEPT: usize = 256;

/// One input of a call, as far as a plan is concerned.
pub(super) struct InputShape {
    len: usize,
    /// The input's block, if that is in the tree's pool.
    block: Option<BlockId>,
}

/// What one key's latest warm-up has shown.
struct Rehearsal {
    key: KeyId,
    inputs: Vec<InputShape>,
    lifetimes: Lifetimes,
}

/// Oldest first.
#[derive(Default)]
pub(super) struct Rehearsals(VecDeque<Rehearsal>);

impl Rehearsal {
    fn host_bytes(&self) -> u64 {
        (size_of::<Self>() + size_of_val(&self.inputs[..])) as u64 + self.lifetimes.host_bytes()
    }
}

impl Call<'_> {
    pub(super) fn shapes(&self, pool: &Pool) -> Vec<InputShape> {
        let pool = pool.lock();
        let buffers = self.inputs.iter().map(|input| input.buffer());
        buffers.map(|buffer| InputShape { len: buffer.len(), block: pool.id(buffer) }).collect()
    }
}

impl Rehearsals {
    /// Replaces what is known about `key`. A warm-up that has forked has no `lifetimes`.
    pub(super) fn remember(
        &mut self,
        key: KeyId,
        inputs: Vec<InputShape>,
        lifetimes: Option<Lifetimes>,
    ) {
        self.0.retain(|rehearsal| rehearsal.key != key);
        self.0.extend(lifetimes.map(|lifetimes| Rehearsal { key, inputs, lifetimes }));
        self.0.drain(..self.0.len().saturating_sub(MAX_KEPT));
    }

    pub(super) fn host_bytes(&self) -> u64 {
        self.0.iter().map(Rehearsal::host_bytes).sum()
    }

    /// Forgets the oldest until the rest take at most `bytes`, or only the newest is left.
    pub(super) fn shrink_to(&mut self, bytes: u64) {
        let mut total = self.host_bytes();
        while total > bytes && self.0.len() > 1 {
            total -= self.0.pop_front().map_or(0, |oldest| oldest.host_bytes());
        }
    }

    pub(super) fn forget_keys(&mut self, is_known: impl Fn(KeyId) -> bool) {
        self.0.retain(|rehearsal| is_known(rehearsal.key));
    }

    /// The lifetimes for a call with `inputs`, if its key has warmed up with inputs of the same sizes.
    pub(super) fn find(&self, key: KeyId, inputs: &[InputShape]) -> Option<Lifetimes> {
        let rehearsal = self.0.iter().find(|rehearsal| rehearsal.key == key)?;
        let len = |input: &InputShape| input.len;
        let counterpart = |block| {
            let index = rehearsal.inputs.iter().position(|input| input.block == Some(block))?;
            inputs[index].block
        };
        let is_alike = rehearsal.inputs.iter().map(len).eq(inputs.iter().map(len));
        is_alike.then(|| rehearsal.lifetimes.for_other_inputs(counterpart))
    }
}
