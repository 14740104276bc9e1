//! The audit: matching the addresses in a captured graph to blocks.
//!
//! | A word points into | The graph |
//! |---|---|
//! | what its capture has used already | needs nothing more |
//! | an earlier output of its pool | keeps those bytes mapped, and checks that output at each replay |
//! | a block of another pool | pins it |
//! | a pool's free memory | has a finding |
//!
//! This looks at each block of the lanes that the graph points into, apart from its own scratch.

use std::cmp::Reverse;

use ahash::AHashMap;
use smallvec::{SmallVec, smallvec};

use super::block::Slot;
use super::lane::{Lane, LaneRef};
use super::routes::Reason;
use super::seen::{Seen, Symbols};
use super::{Recorder, directory, guards};
use crate::device::{Contents, Operation, Residence, Word};
use crate::report::{Audit, Coverage, Finding, Problem, Severity};

/// A word that points at no block.
struct Dangling {
    word: Word,
    severity: Severity,
    /// The private pool whose scratch it is, unless that is the graph's own.
    pool: Option<String>,
    block: Option<Seen>,
}

impl Dangling {
    fn freed(word: Word, block: Option<Seen>) -> Self {
        Self { word, severity: Severity::Error, pool: None, block }
    }
}

impl Recorder {
    /// Pins what the capture's `contents` point into, and reports what they should not.
    pub(crate) fn audit(&self, contents: Option<&Contents>) -> Audit {
        let graph = self.name().to_string();
        let Some(contents) = contents else {
            return Audit { graph, coverage: Coverage::None, findings: Vec::new() };
        };
        let finding = |severity, problem, node: usize, address| Finding {
            severity,
            problem,
            node,
            operation: contents.nodes[node].to_string(),
            parameter: None,
            address,
        };
        let (mut findings, mut symbols) = (Vec::new(), Symbols::default());

        for Dangling { word, severity, pool, block } in self.resolve(contents) {
            let block = block.map(|block| symbols.block(block));
            let problem = match pool {
                Some(pool) => Problem::OtherPool { pool, block },
                None => Problem::Freed { block },
            };
            let parameter = word.parameter.map(usize::from);
            findings
                .push(Finding { parameter, ..finding(severity, problem, word.node(), word.value) });
        }
        let owned_host = self.with(|recording| {
            recording.audited = contents.unread == 0;
            recording.owned_host.clone()
        });
        for copy in
            contents.host_copies.iter().filter(|copy| owned_host.gaps(&copy.span).next().is_some())
        {
            let severity = if copy.pinned { Severity::Warning } else { Severity::Error };
            let problem =
                Problem::HostMemory { bytes: copy.span.end - copy.span.start, pinned: copy.pinned };
            findings.push(finding(severity, problem, copy.node, copy.span.start));
        }
        for (node, operation) in contents.nodes.iter().enumerate() {
            if let Operation::Allocation(bytes) = *operation {
                findings.push(finding(Severity::Warning, Problem::MemoryNode { bytes }, node, 0));
            }
        }

        findings
            .sort_by_key(|finding| (Reverse(finding.severity), finding.node, finding.parameter));
        let coverage = match contents.unread {
            0 => Coverage::Complete,
            unread => Coverage::Partial { unread },
        };
        Audit { graph, coverage, findings }
    }

    fn resolve(&self, contents: &Contents) -> Vec<Dangling> {
        // Each address once, by its first certain use if it has one.
        let mut words = AHashMap::new();
        for &word in &contents.words {
            let known = words.entry(word.value).or_insert(word);
            if word.certain && !known.certain {
                *known = word;
            }
        }
        let mut words: Vec<_> = words.into_values().collect();
        words.sort_unstable_by_key(|word| word.value);

        let stale = guards::stale_uses(&self.pool.lane(), contents);
        let mut dangling: Vec<_> =
            stale.into_iter().map(|(word, block)| Dangling::freed(word, block)).collect();
        dangling.sort_by_key(|found| found.word.value);
        dangling.dedup_by_key(|found| found.word.value);

        let device = self.pool.allocator().device();
        let mut by_lane = AHashMap::<LaneRef, Vec<Word>>::new();
        for (lane, words) in directory::divide(&words, |word| word.value) {
            let has_gone = |word: &&Word| {
                word.certain
                    && directory::was_released(word.value)
                    && device.residence(word.value) == Ok(Residence::Unknown)
            };
            match lane {
                Some(lane) => by_lane.entry(lane).or_default().extend(words),
                None => dangling
                    .extend(words.iter().filter(has_gone).map(|&word| Dangling::freed(word, None))),
            }
        }
        for (lane, words) in by_lane {
            if let Some(mut lane) = lane.lock().filter(|lane| lane.core.device == *device) {
                self.resolve_in(&mut lane, words, &mut dangling);
            }
        }
        dangling
    }

    /// `words` ascend, and lie in the regions of `lane`.
    fn resolve_in(&self, lane: &mut Lane, mut words: Vec<Word>, dangling: &mut Vec<Dangling>) {
        let is_own = lane.this == self.pool.0.lane;
        if is_own {
            lane.pass_over_own(&mut words);
        }
        if words.is_empty() {
            return;
        }
        let all = lane.targets(&words);
        for (&word, targets) in words.iter().zip(&all) {
            let (sure, mut is_alive) = (word.certain && targets.len() == 1 && !self.lenient, false);
            for &slot in targets {
                is_alive |= if is_own {
                    lane.note_audited_input(slot, sure)
                } else {
                    self.pin(lane, slot, sure)
                };
            }
            if is_alive {
                continue;
            }
            // A kernel may be given the end of a range that it uses, which is also the next block's start.
            let may_be_end = self.uses_up_to(lane, word.value);
            let block = lane.blocks.last_at(word.value);
            let severity = match block {
                Some(block) if may_be_end && block.address == word.value && word.certain => {
                    Severity::Warning
                }
                _ if may_be_end => continue,
                _ if word.certain => Severity::Error,
                Some(_) => Severity::Possible,
                None => continue,
            };
            let pool = (!is_own && lane.graphs.is_some()).then(|| lane.name.to_string());
            dangling.push(Dangling { word, severity, pool, block: block.map(Seen::from) });
        }
    }

    /// Whether a block of `lane` that the graph is known to use ends at `end`.
    fn uses_up_to(&self, lane: &Lane, end: u64) -> bool {
        if lane.this == self.pool.0.lane {
            return lane.recording().is_some_and(|open| open.footprint.contains(&(end - 1)));
        }
        let mut before = lane.blocks.all().filter(|(_, block)| block.span().end == end);
        before.any(|(slot, _)| self.with_route(|route| route.has_pinned(lane.block_ref(slot))))
    }

    /// Pins an outside block, and says whether it was alive during the capture. If not, its bytes are there
    /// only because another graph happens to pin them.
    fn pin(&self, lane: &mut Lane, slot: Slot, sure: bool) -> bool {
        let (this, block) = (lane.block_ref(slot), &mut lane.blocks[slot]);
        self.with_route(|route| {
            let was_alive = block.owners > 0 || block.transient || route.has_pinned(this);
            route.pin(this, block, if sure { Reason::Used } else { Reason::Possible });
            was_alive
        })
    }
}

/// The block that has the bytes that a word points at, or else the transient outputs that were there.
type Targets = SmallVec<[Slot; 1]>;

impl Lane {
    /// Takes out the words that point at what the open capture is known to use.
    fn pass_over_own(&mut self, words: &mut Vec<Word>) {
        let Some(recording) = self.recording_mut() else { return };
        for (id, output) in &recording.freed_outputs {
            let inside = within(words, &output.span);
            if words[inside]
                .iter()
                .any(|word| word.certain && !recording.writes.contains(&word.value))
            {
                recording.inputs.insert(*id, output.clone());
            }
        }
        words.retain(|word| !recording.footprint.contains(&word.value));
    }

    /// One for each of `words`.
    fn targets(&self, words: &[Word]) -> Vec<Targets> {
        let mut all = vec![Targets::new(); words.len()];
        for (slot, block) in self.blocks.all() {
            for targets in &mut all[within(words, &block.span())] {
                if !block.transient {
                    *targets = smallvec![slot];
                } else if targets.iter().all(|&other| self.blocks[other].transient) {
                    targets.push(slot);
                }
            }
        }
        all
    }

    /// Notes that the open capture points into an earlier output, and if it is `sure` to, reads it.
    /// Says whether that output has an owner.
    fn note_audited_input(&mut self, slot: Slot, sure: bool) -> bool {
        let (id, span, output) =
            (self.blocks.id(slot), self.blocks[slot].span(), self.blocks[slot].provenance());
        if let Some(recording) = self.recording_mut() {
            recording.footprint.insert(span);
            recording.inputs.extend(output.filter(|_| sure).map(|output| (id, output)));
        }
        self.blocks[slot].owners > 0
    }
}

/// The indices of the ascending `words` that point into `span`.
fn within(words: &[Word], span: &std::ops::Range<u64>) -> std::ops::Range<usize> {
    let index = |address| words.partition_point(|word| word.value < address);
    index(span.start)..index(span.end)
}
