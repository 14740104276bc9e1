//! What a tree knows about each key with each set of input shapes.

use std::collections::{BTreeSet, HashMap};
use std::fmt::{self, Debug};
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use crate::bridge::Form;

/// Stands for a key and its inputs' shapes in the tree of buffers, and in reports. Only its clones are equal to it.
#[derive(Clone)]
pub(super) struct Name(Arc<str>);

pub(super) struct Key {
    pub name: Name,
    pub stage: Stage,
    /// What its closure last returned.
    pub results: Vec<Form>,
    /// The indices of the inputs that it has been seen to write to.
    pub written_inputs: BTreeSet<usize>,
}

/// How far a closure has shown that it can be captured.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// It has not run.
    New,
    /// Its first run has done what no graph can. That may have been only to fill caches.
    Doubted,
    Capturable,
    /// It runs uncaptured for good.
    Excluded,
}

pub(super) struct Keys<K>(HashMap<(K, Vec<Form>), Key>);

impl<K> Default for Keys<K> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<K: Hash + Eq + Debug> Keys<K> {
    /// The entry for a call, which is new if the tree of buffers has forgotten the key.
    pub(super) fn entry(&mut self, key: K, inputs: Vec<Form>) -> &mut Key {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, key| key.name.is_shared());
            // With as much room again, each key pays for a constant part of the next clean-up.
            self.0.reserve(self.0.len() + 1);
        }
        let key = self.0.entry((key, inputs)).or_insert_with_key(|(key, inputs)| Key {
            name: Name::new(key, inputs),
            stage: Stage::New,
            results: Vec::new(),
            written_inputs: BTreeSet::new(),
        });
        if !key.name.is_shared() {
            key.stage = Stage::New;
        }
        key
    }
}

impl Name {
    /// A report names the shapes of only this many inputs.
    const SHOWN: usize = 4;

    fn new(key: &impl Debug, inputs: &[Form]) -> Self {
        let shown = inputs.iter().take(Self::SHOWN).map(|input| format!(" {input:?}"));
        let rest = if inputs.len() > Self::SHOWN { " ..." } else { "" };
        // Reports put the whole name in quotes.
        Self(format!("{key:?}{}{rest}", shown.collect::<String>()).replace('"', "").into())
    }

    fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

impl PartialEq for Name {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Name {}

impl Hash for Name {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.as_ptr().hash(state);
    }
}

impl Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use candle_core::DType;

    use super::*;

    fn tokens(len: usize) -> Vec<Form> {
        vec![Form { dims: vec![1, len], dtype: DType::U32, has_gradient: false }]
    }

    #[test]
    fn only_the_keys_that_the_tree_still_has_are_remembered() {
        let mut keys = Keys::default();
        let kept = keys.entry(("decode", 0), tokens(1));
        kept.stage = Stage::Excluded;
        let name = kept.name.clone();
        assert_eq!(format!("{name:?}"), "(decode, 0) u32[1, 1]");

        for len in 2..10_000 {
            assert_ne!(keys.entry(("decode", 0), tokens(len)).name, name);
        }
        assert!(keys.0.len() < 16 && keys.entry(("decode", 0), tokens(1)).stage == Stage::Excluded);
        drop(name);
        assert!(keys.entry(("decode", 0), tokens(1)).stage == Stage::New);
    }
}
