//! Stacks that are kept once, and paid for out of a budget until their last user has gone.

use std::sync::{Arc, Weak};

use super::context::{CONTEXT_BYTES, Context};
use crate::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// What the host's allocator takes for an [`Entry`] and its counts.
const ENTRY_BYTES: usize = size_of::<Entry>() + 16 + HEADER_BYTES;

/// What it adds to each allocation.
pub(super) const HEADER_BYTES: usize = 16;

const WAYS: usize = 8;
const FIRST_SETS: usize = 1 << 4;
const MOST_SETS: usize = 1 << 12;

/// The bytes that one allocator's stacks may take.
#[derive(Default)]
pub(super) struct Budget {
    limit: AtomicUsize,
    used: AtomicUsize,
}

/// Bytes of a [`Budget`], which go back when this is dropped.
pub(super) struct Charge {
    budget: Arc<Budget>,
    bytes: usize,
}

impl Budget {
    pub(super) fn set_limit(&self, bytes: usize) {
        self.limit.store(bytes, Relaxed);
    }

    pub(super) fn is_exceeded(&self) -> bool {
        self.used.load(Relaxed) > self.limit.load(Relaxed)
    }

    /// Takes `bytes`, if that leaves the budget no more than `1 / share` used.
    fn charge(self: &Arc<Self>, bytes: usize, share: usize) -> Option<Charge> {
        let limit = self.limit.load(Relaxed) / share;
        let add = |used| Some(used + bytes).filter(|&used| used <= limit);
        self.used.fetch_update(Relaxed, Relaxed, add).ok()?;
        Some(Charge { budget: self.clone(), bytes })
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(self.bytes, Relaxed);
    }
}

/// A stack that events and live blocks share.
#[derive(Clone)]
pub(crate) struct Interned(Arc<Entry>);

struct Entry {
    addresses: Box<[usize]>,
    context: Option<Context>,
    _charge: Charge,
}

impl Interned {
    /// One that no [`Interner`] knows. `None` if `budget` has no room for it.
    pub(super) fn new(
        addresses: &[usize],
        context: Option<Context>,
        budget: &Arc<Budget>,
    ) -> Option<Self> {
        let foreign = context.as_ref().map_or(0, |_| CONTEXT_BYTES);
        let charge =
            budget.charge(ENTRY_BYTES + size_of_val(addresses) + HEADER_BYTES + foreign, 1)?;
        Some(Self(Arc::new(Entry { addresses: addresses.into(), context, _charge: charge })))
    }

    pub(crate) fn context(&self) -> Option<&Context> {
        self.0.context.as_ref()
    }

    pub(crate) fn addresses(&self) -> &[usize] {
        &self.0.addresses
    }
}

/// One tape's index of its stacks, so that threads share neither a table nor a reference count.
///
/// It is only a cache, with a few slots for each hash: a stack that is forgotten is just kept twice.
/// So it never needs sweeping, and it keeps no stack alive.
#[derive(Default)]
pub(super) struct Interner {
    sets: Box<[Set]>,
    /// For the sets, and for the husk of a dead entry in each slot.
    charge: Option<Charge>,
    /// How many live stacks have been forgotten since it last tried to grow.
    collisions: usize,
    hasher: ahash::RandomState,
}

/// Entries, each with its hash.
type Set = [(usize, Weak<Entry>); WAYS];

impl Interner {
    /// `None` if the stack is new, and `budget` has no room for it.
    pub(super) fn intern(&mut self, addresses: &[usize], budget: &Arc<Budget>) -> Option<Interned> {
        if self.collisions >= self.sets.len() {
            self.grow(budget);
        }
        let hash = self.hasher.hash_one(addresses) as usize;
        let mut set = self.sets.get_mut(hash & self.sets.len().wrapping_sub(1));
        let slots = set.iter().flat_map(|set| &**set).filter(|slot| slot.0 == hash);
        let mut entries = slots.filter_map(|slot| slot.1.upgrade());
        if let Some(entry) = entries.find(|entry| *entry.addresses == *addresses) {
            return Some(Interned(entry));
        }
        let Interned(entry) = Interned::new(addresses, None, budget)?;
        if let Some(set) = &mut set {
            let vacant = set.iter().position(|slot| slot.1.strong_count() == 0);
            self.collisions += usize::from(vacant.is_none());
            set[vacant.unwrap_or(self.collisions % WAYS)] = (hash, Arc::downgrade(&entry));
        }
        Some(Interned(entry))
    }

    #[cold]
    fn grow(&mut self, budget: &Arc<Budget>) {
        self.collisions = 0;
        let sets = (4 * self.sets.len()).clamp(FIRST_SETS, MOST_SETS);
        // Indexes stop at half of the budget, so that many tapes still leave room for stacks.
        if sets > self.sets.len()
            && let Some(charge) = budget.charge(sets * (size_of::<Set>() + WAYS * ENTRY_BYTES), 2)
        {
            self.sets = vec![Set::default(); sets].into();
            self.charge = Some(charge);
        }
    }
}
