//! From the tags in the device's log of faults back to blocks.

use std::collections::VecDeque;
use std::sync::Arc;

use ahash::AHashMap;

use crate::device::{self, FaultLog, Poison};
use crate::pool::memory::{BlockCopy, Symbols};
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
    block: BlockCopy,
    graph: Option<Arc<str>>,
    /// Poison in the block proves nothing.
    is_excused: bool,
}

/// A fault whose tags have been looked up.
pub(super) struct Found {
    fault: device::Fault,
    /// The block whose check found the fault.
    checked: Option<Tagged>,
    /// The freed block whose poison was found.
    source: Option<Tagged>,
}

impl Tags {
    /// Tags ascend until they wrap around, and none is 0.
    pub(super) fn add(&mut self, block: BlockCopy, graph: Option<Arc<str>>) -> u32 {
        let mut later = (self.last..=u32::MAX).skip(1).chain(1..);
        self.last = later.find(|tag| !self.known.contains_key(tag)).unwrap_or_default();
        self.known.insert(self.last, Tagged { block, graph, is_excused: false });
        self.last
    }

    pub(super) fn block(&self, tag: u32) -> Option<BlockCopy> {
        self.known.get(&tag).map(|tagged| tagged.block.clone())
    }

    pub(super) fn excuse_poison(&mut self, tags: &[u32]) {
        for tag in tags {
            if let Some(tagged) = self.known.get_mut(tag) {
                tagged.is_excused = true;
            }
        }
    }

    pub(super) fn expire(&mut self, tags: impl IntoIterator<Item = u32>, log: &FaultLog) {
        self.look_up(log);
        self.expired.extend(tags);
        for tag in self.expired.drain(..self.expired.len().saturating_sub(LINGERING)) {
            self.known.remove(&tag);
        }
    }

    pub(super) fn take_found(&mut self, log: &FaultLog) -> Vec<Found> {
        self.look_up(log);
        std::mem::take(&mut self.found)
    }

    /// Empties the device's log, while the tags in it are still known.
    fn look_up(&mut self, log: &FaultLog) {
        for fault in log.take() {
            let checked = self.known.get(&fault.tag).cloned();
            let is_excused = checked.as_ref().is_some_and(|checked| checked.is_excused);
            let graph = checked.as_ref().and_then(|checked| checked.graph.as_ref());
            let source = match fault.kind {
                device::FaultKind::Overrun(_) => None,
                device::FaultKind::Stale(_) if is_excused => continue,
                device::FaultKind::Stale(poison) => self.likeliest_source(poison, graph),
            };
            if self.found.len() < MAX_FOUND {
                self.found.push(Found { fault, checked, source });
            }
        }
    }

    /// Several tags can have one poison. The likeliest is a recent one of the same `graph`.
    fn likeliest_source(&self, poison: Poison, graph: Option<&Arc<str>>) -> Option<Tagged> {
        let candidates = self.known.iter().filter(|&(&tag, _)| Poison::of(tag) == poison);
        let best = candidates.max_by_key(|&(&tag, source)| (source.graph.as_ref() == graph, tag));
        best.map(|(_, source)| source.clone())
    }
}

/// This resolves stacks, so no lane may be locked.
pub(super) fn report(mut found: Vec<Found>) -> Option<Corruption> {
    found.sort_by_key(|found| found.fault.tag);
    let mut symbols = None::<Symbols>;
    let mut faults = Vec::<Fault>::new();
    for Found { fault, checked, source } in found {
        let mut describe = |tagged: &Option<Tagged>| {
            let block = tagged.as_ref()?.block.clone();
            Some(symbols.get_or_insert_default().block(block))
        };
        let (kind, culprit) = match fault.kind {
            device::FaultKind::Overrun(offset) => {
                (FaultKind::Overrun { offset: offset.into() }, checked)
            }
            device::FaultKind::Stale(_) => {
                (FaultKind::StaleRead { into: describe(&checked) }, source)
            }
        };
        let block = describe(&culprit);
        // Poison spreads, and each replay reports it again, so only the first sighting is kept.
        let is_repeat = |known: &Fault| {
            known.block == block
                && std::mem::discriminant(&known.kind) == std::mem::discriminant(&kind)
        };
        if !faults.iter().any(is_repeat) {
            let graph = culprit.and_then(|culprit| culprit.graph).map(|name| name.to_string());
            faults.push(Fault { kind, block, graph });
        }
    }
    (!faults.is_empty()).then_some(Corruption { faults, work: None })
}
