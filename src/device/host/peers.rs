//! Which host devices may reach which of the others' pages.

use std::collections::BTreeMap;
use std::ops::Range;

use rangemap::RangeSet;

use crate::sync::{Mutex, MutexGuard, rank};

/// Every address in here is mapped by its owner, which takes it out before unmapping it. Whoever touches one,
/// the owner included, holds this lock meanwhile.
static GRANTS: Mutex<rank::Leaf, Grants> = Mutex::new(Grants(BTreeMap::new()));

/// For the number of each device, the addresses that have been opened to it.
#[derive(Default)]
pub(super) struct Grants(BTreeMap<u64, RangeSet<u64>>);

impl Grants {
    pub(super) fn lock() -> MutexGuard<'static, rank::Leaf, Self> {
        GRANTS.lock()
    }

    pub(super) fn add(&mut self, peer: u64, span: Range<u64>) {
        self.0.entry(peer).or_default().insert(span);
    }

    pub(super) fn revoke(&mut self, span: &Range<u64>) {
        self.0.retain(|_, open| {
            open.remove(span.clone());
            !open.is_empty()
        });
    }

    pub(super) fn allow(&self, peer: u64, span: &Range<u64>) -> bool {
        let run = self.0.get(&peer).and_then(|open| open.get(&span.start));
        run.is_some_and(|run| span.end <= run.end)
    }
}
