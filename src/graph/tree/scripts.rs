//! What warm-ups have shown, kept so that recordings can be planned from it.

use std::collections::VecDeque;

use super::{Call, KeyId};
use crate::Pool;
use crate::pool::{BlockId, Script};

/// A tree remembers every key, but the scripts of only this many.
const KEPT: usize = 256;

/// The size of each of a call's inputs, and its block if that is in the pool.
pub(super) type Cast = Vec<(usize, Option<BlockId>)>;

/// Oldest first.
#[derive(Default)]
pub(super) struct Scripts(VecDeque<(KeyId, Cast, Script)>);

impl Call<'_> {
    pub(super) fn cast(&self, pool: &Pool) -> Cast {
        let pool = pool.inspect();
        self.inputs.iter().map(|input| (input.buffer().len(), pool.id(input.buffer()))).collect()
    }
}

impl Scripts {
    pub(super) fn remember(&mut self, key: KeyId, cast: Cast, script: Option<Script>) {
        self.0.retain(|&(other, ..)| other != key);
        self.0.extend(script.map(|script| (key, cast, script)));
        self.0.drain(..self.0.len().saturating_sub(KEPT));
    }

    /// The script for a call with the inputs `now`, if its key has warmed up with inputs of the same sizes.
    pub(super) fn find(&self, key: KeyId, now: &Cast) -> Option<Script> {
        let (_, then, script) = self.0.iter().find(|&&(other, ..)| other == key)?;
        let is_alike = then.iter().map(|(len, _)| len).eq(now.iter().map(|(len, _)| len));
        is_alike.then(|| {
            script.recast(|block| now[then.iter().position(|&(_, was)| was == Some(block))?].1)
        })
    }
}
