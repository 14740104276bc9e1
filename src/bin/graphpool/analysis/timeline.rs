//! The totals at each moment of a history.

use std::ops::Range;

use graphpool::snapshot::{Action, Snapshot};
use rangemap::RangeSet;

use super::addresses;
use super::lives::{Life, lives};
use crate::text::count;

/// The state after this many events. The reader's limits keep it within 32 bits.
pub type Moment = u32;

pub struct Timeline {
    pub lives: Vec<Life>,
    /// Requested bytes, by moment.
    pub live: Vec<u64>,
    /// Reserved bytes, by moment.
    pub reserved: Vec<u64>,
    /// How many segments have gone with no event.
    pub unreleased: u64,
    /// Whether the history has reserved memory, and has recorded nothing of any block.
    pub lacks_blocks: bool,
}

impl Timeline {
    pub fn of(snapshot: &Snapshot) -> Self {
        let lives = lives(snapshot);
        // First each moment's change, which may wrap below zero, and then their running sum.
        let mut live = vec![0u64; snapshot.events.len() + 1];
        for Life { bytes, span, .. } in &lives {
            live[span.start as usize] = live[span.start as usize].wrapping_add(*bytes);
            if let Some(change) = live.get_mut(span.end as usize) {
                *change = change.wrapping_sub(*bytes);
            }
        }
        (1..live.len()).for_each(|at| live[at] = live[at].wrapping_add(live[at - 1]));

        let (reserved, unreleased) = reserved(snapshot, &live);
        let has = |actions: &[Action]| {
            snapshot.events.iter().any(|event| actions.contains(&event.action))
        };
        let lacks_blocks = has(&[Action::SegmentAlloc, Action::SegmentMap])
            && !has(&[Action::Alloc, Action::FreeRequested, Action::FreeCompleted]);
        Self { lives, live, reserved, unreleased, lacks_blocks }
    }

    /// A phrase for each kind of event that must have happened, and is not in the history.
    pub fn omissions(&self) -> Vec<String> {
        if self.lacks_blocks {
            return vec![
                "allocations and frees skipped, so earlier live bytes and the peak are unknown"
                    .into(),
            ];
        }
        let lacking =
            |lacks: fn(&Life) -> bool| self.lives.iter().filter(|life| lacks(life)).count() as u64;
        let omissions = [
            (lacking(Life::lacks_start), "allocation", "live bytes may be overstated"),
            (lacking(Life::lacks_end), "free", "live bytes may be overstated"),
            (self.unreleased, "segment release", "reserved bytes may be understated"),
        ];
        let omissions = omissions.into_iter().filter(|&(number, ..)| number > 0);
        omissions
            .map(|(number, noun, effect)| {
                format!("{} skipped, so earlier {effect}", count(number, noun))
            })
            .collect()
    }

    /// When the snapshot was taken.
    pub fn end(&self) -> Moment {
        self.live.len() as Moment - 1
    }

    /// The blocks that are live at `moment`.
    pub fn live_at(&self, moment: Moment) -> impl Iterator<Item = &Life> {
        self.lives.iter().filter(move |life| life.span.contains(&moment))
    }

    /// The first of `moments` at which the most is live.
    pub fn peak(&self, moments: Range<Moment>) -> Moment {
        moments.rev().max_by_key(|&moment| self.live[moment as usize]).unwrap_or(0)
    }
}

/// The bytes that were reserved at each moment, and how many segments the history has not recorded the release of.
fn reserved(snapshot: &Snapshot, live: &[u64]) -> (Vec<u64>, u64) {
    let segments = snapshot.segments.iter().map(|segment| addresses(segment.address, segment.size));
    let mut held: RangeSet<_> = segments.filter(|range| !range.is_empty()).collect();
    let (mut total, mut unreleased) = (super::reserved_bytes(snapshot), 0);
    let mut reserved = vec![total; live.len()];
    for (before, event) in snapshot.events.iter().enumerate().rev() {
        let range = addresses(event.address, event.size);
        let lacking = || held.gaps(&range).map(|gap| gap.end - gap.start).sum::<u64>();
        match event.action {
            _ if range.is_empty() => {}
            Action::SegmentAlloc | Action::SegmentMap => {
                let lacking = lacking();
                unreleased += u64::from(lacking > 0);
                total = total.saturating_sub(range.end - range.start - lacking);
                held.remove(range);
            }
            Action::SegmentFree | Action::SegmentUnmap => {
                total += lacking();
                held.insert(range);
            }
            _ => {}
        }
        // Whatever was live lay in some segment, even if no event tells of that.
        reserved[before] = total.max(live[before]);
        unreleased = unreleased.max(u64::from(live[before] > total));
    }
    (reserved, unreleased)
}
