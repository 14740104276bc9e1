//! From the tags in the device's log back to blocks.

use std::collections::VecDeque;
use std::sync::Arc;

use ahash::AHashMap;

use crate::device::{self, FaultLog, Poison};
use crate::pool::seen::{Seen, Symbols};
use crate::report::{Corruption, Fault, FaultKind};

/// How many tags are remembered after their last check has been queued. A GPU runs only about a
/// thousand launches behind each stream.
const LINGERING: usize = 1 << 14;

/// How many faults are kept for one report.
const MAX_FOUND: usize = 256;

#[derive(Default)]
pub(super) struct Tags {
    last: u32,
    known: AHashMap<u32, Tagged>,
    /// Oldest first.
    expired: VecDeque<u32>,
    found: Vec<Found>,
}

#[derive(Clone)]
struct Tagged {
    block: Seen,
    graph: Option<Arc<str>>,
    /// Poison in it proves nothing.
    excused: bool,
}

/// A fault whose tags have been looked up.
pub(super) struct Found {
    fault: device::Fault,
    checked: Option<Tagged>,
    /// Whose poison was in it.
    source: Option<Tagged>,
}

impl Tags {
    /// Tags ascend until they wrap around, and none is 0.
    pub(super) fn add(&mut self, block: Seen, graph: Option<Arc<str>>) -> u32 {
        let mut later = (self.last..=u32::MAX).skip(1).chain(1..);
        self.last = later.find(|tag| !self.known.contains_key(tag)).unwrap_or_default();
        self.known.insert(self.last, Tagged { block, graph, excused: false });
        self.last
    }

    pub(super) fn get(&self, tag: u32) -> Option<Seen> {
        self.known.get(&tag).map(|tagged| tagged.block.clone())
    }

    /// For a graph that has a block with no guard, which starts with whatever poison was there before.
    pub(super) fn excuse(&mut self, tags: &[u32]) {
        for tag in tags {
            self.known.entry(*tag).and_modify(|tagged| tagged.excused = true);
        }
    }

    pub(super) fn expire(&mut self, tags: impl IntoIterator<Item = u32>, log: &FaultLog) {
        self.look_up(log);
        self.expired.extend(tags);
        for tag in self.expired.drain(..self.expired.len().saturating_sub(LINGERING)) {
            self.known.remove(&tag);
        }
    }

    pub(super) fn take(&mut self, log: &FaultLog) -> Vec<Found> {
        self.look_up(log);
        std::mem::take(&mut self.found)
    }

    fn look_up(&mut self, log: &FaultLog) {
        for fault in log.take() {
            let checked = self.known.get(&fault.tag).cloned();
            let graph = checked.as_ref().and_then(|checked| checked.graph.as_ref());
            let source = match fault.kind {
                device::FaultKind::Overrun(_) => None,
                device::FaultKind::Stale(_)
                    if checked.as_ref().is_some_and(|checked| checked.excused) =>
                {
                    continue;
                }
                // Several tags can have one poison. The likeliest is of the same graph, and recent.
                device::FaultKind::Stale(poison) => (self.known.iter())
                    .filter(|&(&tag, _)| Poison::of(tag) == poison)
                    .max_by_key(|&(&tag, source)| (source.graph.as_ref() == graph, tag))
                    .map(|(_, source)| source.clone()),
            };
            if self.found.len() < MAX_FOUND {
                self.found.push(Found { fault, checked, source });
            }
        }
    }
}

/// This resolves stacks, so hold no lock.
pub(super) fn report(mut found: Vec<Found>) -> Option<Corruption> {
    found.sort_by_key(|found| found.fault.tag);
    let (mut symbols, mut faults) = (None::<Symbols>, Vec::<Fault>::new());
    for Found { fault, checked, source } in found {
        let mut describe = |tagged: Option<Tagged>| {
            tagged
                .map(|tagged| (symbols.get_or_insert_default().block(tagged.block), tagged.graph))
                .unzip()
        };
        let (kind, (block, graph)) = match fault.kind {
            device::FaultKind::Overrun(offset) => {
                (FaultKind::Overrun { offset: offset.into() }, describe(checked))
            }
            device::FaultKind::Stale(_) => {
                (FaultKind::StaleRead { into: describe(checked).0 }, describe(source))
            }
        };
        // Poison spreads, and each replay reports again. The first sighting says it all.
        let is_repeat = |known: &Fault| {
            known.block == block
                && std::mem::discriminant(&known.kind) == std::mem::discriminant(&kind)
        };
        if !faults.iter().any(is_repeat) {
            faults.push(Fault { kind, block, graph: graph.flatten().map(|name| name.to_string()) });
        }
    }
    (!faults.is_empty()).then_some(Corruption { faults })
}
