//! The rules found so far, in a fixed table that takes no lock, and each thread's copy of those on its last stacks.

use std::cell::Cell;

use super::rule::Rule;
use super::{CACHE_BYTES, objects};
use crate::sync::atomic::AtomicU64;
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::sync::per_thread;

const WAYS: usize = 8;
const SETS: usize = CACHE_BYTES / size_of::<Set>();

/// Each entry is a tag above a rule, or 0. The tag and the set together give the whole address.
#[repr(align(64))]
struct Set([AtomicU64; WAYS]);

static TABLE: [Set; SETS] = [const { Set([const { AtomicU64::new(0) }; WAYS]) }; SETS];

/// The table has no rule for any of the first so many libraries that were unloaded.
static PURGED: AtomicU64 = AtomicU64::new(0);

const PLACES: usize = 128;
const VACANT: (usize, Rule) = (0, Rule::UNKNOWN);

/// The return address that was last seen at each place on a thread's stack, and its rule.
///
/// A search of the table cannot begin until the frame's return address has been loaded. Here that address is only
/// compared, so the processor can go on to the next frame meanwhile.
struct Recent {
    places: [Cell<(usize, Rule)>; PLACES],
    /// Like [`PURGED`], for `places`.
    purged: Cell<u64>,
}

per_thread! {
    static RECENT: Recent =
        const { Recent { places: [const { Cell::new(VACANT) }; PLACES], purged: Cell::new(0) } };
}

/// Looks up the rules for one stack.
///
/// A library may be loaded where another used to be. Asking the loader about that takes its lock,
/// so it is done once, and only for a stack that passes through a library that could be unloaded.
/// Once is enough, as everything on the stack was loaded before the walk began.
#[derive(Default)]
pub(super) struct Reader {
    has_asked: bool,
}

impl Reader {
    /// The rule for the frame that `address` returns into, whose stack pointer is `sp`.
    #[inline]
    pub(super) fn get(&mut self, address: usize, sp: usize) -> Rule {
        let rule = get_recent(address, sp);
        if !rule.may_be_unloaded() || self.has_asked {
            return rule;
        }
        self.has_asked = true;
        forget_unloaded_code();
        get_recent(address, sp)
    }
}

#[inline(always)]
fn get_recent(address: usize, sp: usize) -> Rule {
    RECENT.with(|recent| {
        let place = &recent.places[sp / 16 % PLACES];
        if place.get().0 != address {
            place.set((address, get_shared(address)));
        }
        place.get().1
    })
}

#[inline(never)]
fn get_shared(address: usize) -> Rule {
    let tag = address / SETS;
    let set = &TABLE[(address ^ tag) % SETS];
    for entry in &set.0 {
        let entry = entry.load(Relaxed);
        if entry >> Rule::BITS == tag as u64 {
            return rule_in(entry);
        }
    }
    set.add(tag as u64, Rule::find(address))
}

#[inline]
fn rule_in(entry: u64) -> Rule {
    Rule(entry as u32 % (1 << Rule::BITS))
}

#[inline(never)]
fn forget_unloaded_code() {
    let unloads = objects::unloads();
    if PURGED.load(Acquire) < unloads {
        for entry in TABLE.iter().flat_map(|set| &set.0) {
            if rule_in(entry.load(Relaxed)).may_be_unloaded() {
                entry.store(0, Relaxed);
            }
        }
        PURGED.fetch_max(unloads, Release);
    }
    RECENT.with(|recent| {
        if recent.purged.replace(unloads) < unloads {
            recent.places.iter().for_each(|place| place.set(VACANT));
        }
    });
}

impl Set {
    #[cold]
    fn add(&self, tag: u64, rule: Rule) -> Rule {
        // Taking turns keeps two addresses from evicting each other for ever.
        static TURN: AtomicU64 = AtomicU64::new(0);
        if tag.leading_zeros() >= Rule::BITS {
            let vacant = self.0.iter().find(|entry| entry.load(Relaxed) == 0);
            let entry =
                vacant.unwrap_or_else(|| &self.0[TURN.fetch_add(1, Relaxed) as usize % WAYS]);
            entry.store(tag << Rule::BITS | u64::from(rule.0), Relaxed);
        }
        rule
    }
}
