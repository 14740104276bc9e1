//! The user's texts, each of which covers the events from its time until the next one's.

use std::collections::VecDeque;

use super::intern::HEADER_BYTES;

type Note = (u64, Box<str>);

#[derive(Clone, Default)]
pub(super) struct Notes {
    /// Oldest first.
    all: VecDeque<Note>,
    bytes: usize,
}

/// A growing queue briefly holds three slots for each item.
fn cost(text: &str) -> usize {
    3 * size_of::<Note>() + text.len() + HEADER_BYTES
}

impl Notes {
    /// Adds a note, and forgets the oldest if they would take more than `max_bytes`.
    pub(super) fn push(&mut self, time: u64, text: &str, max_bytes: usize) {
        self.fit(max_bytes.saturating_sub(cost(text)));
        if cost(text) <= max_bytes {
            self.bytes += cost(text);
            self.all.push_back((time, text.into()));
        }
    }

    pub(super) fn fit(&mut self, max_bytes: usize) {
        while let Some((_, text)) = self.all.pop_front_if(|_| self.bytes > max_bytes) {
            self.bytes -= cost(&text);
        }
        if self.all.capacity() > 2 * self.all.len() {
            self.all.shrink_to_fit();
        }
    }

    /// The text for an event at `time`, unless it is empty.
    pub(super) fn at(&self, time: u64) -> Option<&str> {
        let index = self.all.partition_point(|(since, _)| *since <= time).checked_sub(1)?;
        Some(&*self.all[index].1).filter(|text| !text.is_empty())
    }
}
