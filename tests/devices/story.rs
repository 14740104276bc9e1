//! Checking that a snapshot's events lead to its segments, more strictly than any viewer does.

use std::collections::BTreeMap;
use std::ops::Range;

use graphpool::report::Frame;
use graphpool::snapshot::{Action, BlockState, Event, Snapshot, StackId};
use rangemap::RangeSet;

/// What is mapped, and the blocks by address: each one's size, and whether its free was requested.
#[derive(Debug, Default, PartialEq)]
struct State {
    mapped: RangeSet<u64>,
    blocks: BTreeMap<u64, (u64, bool)>,
}

impl State {
    fn of(snapshot: &Snapshot) -> Self {
        let mut state = Self::default();
        for segment in &snapshot.segments {
            state.map(segment.address..segment.address + segment.size);
            let mut end = segment.address;
            for block in &segment.blocks {
                assert!(block.address == end && block.size > 0, "{segment:?}");
                end += block.size;
                if matches!(block.state, BlockState::Live | BlockState::Pending) {
                    state.add(block.address, block.requested, block.state == BlockState::Pending);
                }
            }
            assert_eq!(end, segment.address + segment.size);
        }
        state
    }

    fn map(&mut self, span: Range<u64>) {
        assert!(!self.mapped.overlaps(&span), "{span:x?} is mapped twice");
        self.mapped.insert(span);
    }

    fn assert_vacant(&self, span: &Range<u64>) {
        let below = self.blocks.range(..span.end).next_back();
        assert!(
            below.is_none_or(|(start, block)| start + block.0 <= span.start),
            "{span:x?} is taken"
        );
        assert!(self.mapped.gaps(span).next().is_none(), "{span:x?} is not mapped");
    }

    fn add(&mut self, address: u64, size: u64, is_pending: bool) {
        self.assert_vacant(&(address..address + size));
        self.blocks.insert(address, (size, is_pending));
    }

    fn undo(&mut self, event: &Event) {
        let Event { address, size, .. } = *event;
        match event.action {
            Action::Alloc => assert_eq!(self.blocks.remove(&address), Some((size, false))),
            Action::FreeRequested => {
                assert_eq!(self.blocks.insert(address, (size, false)), Some((size, true)))
            }
            Action::FreeCompleted => self.add(address, size, true),
            Action::SegmentAlloc | Action::SegmentMap => {
                self.assert_vacant(&(address..address + size));
                self.mapped.remove(address..address + size);
            }
            Action::SegmentFree | Action::SegmentUnmap => self.map(address..address + size),
            _ => {}
        }
    }
}

/// Undoes every event. If none is missing from the start, that must leave nothing.
#[track_caller]
pub fn consistent(snapshot: Snapshot) -> Snapshot {
    let (mut state, missing) = (State::of(&snapshot), snapshot.missing);
    assert!(snapshot.events.is_sorted_by_key(|event| event.time_us));
    snapshot.events.iter().rev().for_each(|event| state.undo(event));
    if !missing.began_mid_run && missing.overwritten + missing.trimmed == 0 {
        assert_eq!(state, State::default());
    }
    snapshot
}

/// The events with `action`, oldest first.
pub fn events(snapshot: &Snapshot, action: Action) -> Vec<Event> {
    snapshot.events.iter().filter(|event| event.action == action).copied().collect()
}

/// The sizes in those events.
pub fn sizes(snapshot: &Snapshot, action: Action) -> Vec<u64> {
    events(snapshot, action).iter().map(|event| event.size).collect()
}

/// Whether `stack` passes through a function with `name` in its own.
pub fn mentions(snapshot: &Snapshot, stack: StackId, name: &str) -> bool {
    snapshot.stacks.frames(stack).any(|frame| frame.function.contains(name))
}

/// The line of the innermost frame, if that is in `file`.
pub fn line_in(snapshot: &Snapshot, stack: StackId, file: &str) -> Option<u32> {
    let Frame { file: found, line, .. } = snapshot.stacks.frames(stack).next()?;
    line.filter(|_| found.as_ref().is_some_and(|found| found.ends_with(file)))
}
