//! `--snapshot`: recording a replay, with the input's lines where stacks would be.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, mpsc};

use graphpool::Allocator;
use graphpool::history::{HistoryOptions, Level};
use graphpool::profile::Observer;
use graphpool::snapshot::{Action, BlockState, Format, Snapshot, StackId, Stacks};

use crate::{Failure, files};

/// How many of the newest events are kept.
const EVENTS: usize = 1_000_000;

/// A replay that is being recorded.
pub struct Recording<'a> {
    path: &'a Path,
    alloc: &'a Allocator,
    /// What the places in the input count.
    unit: &'a str,
    at_failure: mpsc::Receiver<Snapshot>,
    _observer: Observer,
}

impl<'a> Recording<'a> {
    pub fn start(path: &'a Path, alloc: &'a Allocator, unit: &'a str) -> Self {
        alloc
            .set_history(HistoryOptions::new(Level::CallSite).events(EVENTS).max_bytes(usize::MAX));
        let (sender, at_failure) = mpsc::channel();
        let observer = alloc.on_out_of_memory(move |failed| _ = sender.send(failed.snapshot()));
        Self { path, alloc, unit, at_failure, _observer: observer }
    }

    /// If the replay ran out of memory, writes the snapshot of that moment.
    pub fn write_failure(&self, places: &[usize]) -> Result<(), Failure> {
        self.at_failure.try_recv().map_or(Ok(()), |snapshot| self.write(snapshot, places))
    }

    /// `places` are those of the requests for blocks, in order.
    pub fn write(&self, mut snapshot: Snapshot, places: &[usize]) -> Result<(), Failure> {
        let (made, rest) = places.split_at(self.alloc.stats().allocations as usize);
        attribute(&mut snapshot, self.unit, made, rest.first().copied());
        let is_json = self.path.extension().is_some_and(|end| end.eq_ignore_ascii_case("json"));
        let format = if is_json { Format::Json } else { Format::Pickle };
        files::write(self.path, |out| snapshot.write(format, out))
    }
}

/// Gives each allocation that was `made`, and the one that `failed`, its place as its only frame. Every
/// call site would otherwise be this program's.
fn attribute(snapshot: &mut Snapshot, unit: &str, made: &[usize], failed: Option<usize>) {
    let mut stacks = Stacks::default();
    let mut stack = |place: usize| {
        let frame = stacks.add_frame(&format!("{unit} {place}"), None, None);
        stacks.add_stack(&[frame])
    };
    let failure = failed.map(&mut stack).unwrap_or_default();

    // From the end, as the history may have lost its start.
    let (mut places, mut newest) = (made.iter().rev().copied(), HashMap::new());
    for event in snapshot.events.iter_mut().rev() {
        event.stack = match event.action {
            Action::Alloc => places.next().map(&mut stack).unwrap_or_default(),
            Action::OutOfMemory => failure,
            _ => StackId::NONE,
        };
        if event.action == Action::Alloc {
            newest.entry(event.address).or_insert(event.stack);
        }
    }
    for block in snapshot.segments.iter_mut().flat_map(|segment| &mut segment.blocks) {
        let is_used = matches!(block.state, BlockState::Live | BlockState::Pending);
        block.stack = newest.get(&block.address).copied().filter(|_| is_used).unwrap_or_default();
    }
    snapshot.out_of_memory.iter_mut().for_each(|shortage| shortage.stack = failure);
    snapshot.stacks = Arc::new(stacks);
}
