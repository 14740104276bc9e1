//! What a tree remembers about each key, whether or not that has a graph.

use std::ops::{Index, IndexMut};

use ahash::AHashSet;
use slab::Slab;

use super::KeyId;
use crate::report::Divergence;

#[derive(Default)]
pub(super) struct Keys {
    all: Slab<Key>,
    /// The lengths of all their names.
    name_bytes: usize,
}

pub(super) struct Key {
    pub name: Box<str>,
    /// How many calls have had this key, including the one under way.
    pub calls: u64,
    /// The tree's clock at the latest of those.
    pub last_used: u64,
    /// The call before that one had this key too.
    pub is_repeated: bool,
    /// The key has had its first run outside the pool, or does not need one.
    pub primed: bool,
    /// The key has had its warm-up inside the pool.
    pub warm: bool,
    /// The least total size of inputs with which the key's graph was over the budget by itself.
    pub too_large_from: Option<usize>,
    /// A bit for each [`Fallback`](super::options::Fallback) that has been reported.
    pub warned: u8,
    /// How many calls have run uncaptured for want of [credit](super::credit) since its last recording.
    pub waited: u32,
    /// How many of the key's recordings have not replayed often enough to repay their cost.
    pub unrepaid: u32,
    /// The indices of the inputs that its closure also uses directly, and so cannot be given a copy of.
    pub in_place: Vec<usize>,
    /// Present once verification has found that the key's work changes. It is then never captured again.
    pub divergence: Option<Box<Divergence>>,
    /// Why the caller has asked for the key never to be captured, if it has.
    pub excluded: Option<Box<str>>,
}

impl Keys {
    pub(super) fn len(&self) -> usize {
        self.all.len()
    }

    pub(super) fn contains(&self, id: KeyId) -> bool {
        self.all.contains(id)
    }

    /// About how much host memory the keys take.
    pub(super) fn host_bytes(&self) -> u64 {
        (self.all.len() * size_of::<Key>() + self.name_bytes) as u64
    }

    pub(super) fn add(&mut self, name: Box<str>, primed: bool) -> KeyId {
        self.name_bytes += name.len();
        self.all.insert(Key {
            name,
            calls: 0,
            last_used: 0,
            is_repeated: false,
            primed,
            warm: false,
            too_large_from: None,
            warned: 0,
            waited: 0,
            unrepaid: 0,
            in_place: Vec::new(),
            divergence: None,
            excluded: None,
        })
    }

    /// Forgets the less recently used half of the keys that are not `in_use`.
    pub(super) fn forget_older_half(&mut self, in_use: &AHashSet<KeyId>) {
        let idle = self.all.iter().filter(|(id, _)| !in_use.contains(id));
        let mut idle: Vec<_> = idle.map(|(id, key)| (key.last_used, id)).collect();
        idle.sort_unstable();
        for &(_, id) in &idle[..idle.len().div_ceil(2)] {
            self.name_bytes -= self.all.remove(id).name.len();
        }
    }
}

impl Index<KeyId> for Keys {
    type Output = Key;

    #[inline]
    fn index(&self, id: KeyId) -> &Key {
        &self.all[id]
    }
}

impl IndexMut<KeyId> for Keys {
    #[inline]
    fn index_mut(&mut self, id: KeyId) -> &mut Key {
        &mut self.all[id]
    }
}
