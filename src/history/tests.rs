//! Tapes and the ring against a plain list of events.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::snapshot::{Action, Snapshot};

struct Desk {
    history: std::sync::Arc<History>,
    tapes: Vec<Tape>,
}

impl Desk {
    fn new(options: HistoryOptions, tapes: u64) -> Self {
        let history = std::sync::Arc::<History>::default();
        history.change(|control| control.options = options);
        history.resize(options);
        let start = |tape| {
            let mut new = Tape::new(history.clone());
            new.start(Source { tape, stream: tape, pool: (0, 0) }, 0, 0);
            new.follow(&history.control(), 0);
            new
        };
        Self { tapes: (1..=tapes).map(start).collect(), history }
    }

    fn snapshot(&self) -> Snapshot {
        let mut export = Export::new(SnapshotOptions::default().symbols(false));
        self.tapes.iter().for_each(|tape| export.copy(&self.history, tape));
        export.copy_rest(&self.history);
        export.finish(&self.history).0
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    /// The smaller caps have fewer chunks than there are tapes.
    #[test]
    fn a_snapshot_has_the_newest_events_in_their_true_order(
        bursts in prop::collection::vec((0..6usize, prop_oneof![1..4u64, 1..400u64], 0..20u8), 1..80),
        events in 0..3000usize,
        max_bytes in prop_oneof![0..200_000usize, Just(64 << 20)],
    ) {
        let options = HistoryOptions::new(Level::CallSite).events(events).max_bytes(max_bytes);
        let (mut desk, mut all) = (Desk::new(options, 6), Vec::new());
        for (tape, count, dice) in bursts {
            for _ in 0..count {
                let address = all.len() as u64;
                if dice % 2 == 0 {
                    desk.tapes[tape].allocated(address, 1, Origin::default());
                    all.push((Action::Alloc, address));
                } else {
                    desk.tapes[tape].freed(address, 1, Origin::default());
                    all.extend([(Action::FreeRequested, address), (Action::FreeCompleted, address)]);
                }
            }
            if dice < 2 {
                desk.tapes[tape].seal();
            }
        }
        let snapshot = desk.snapshot();
        let kept: Vec<_> = snapshot.events.iter().map(|event| (event.action, event.address)).collect();
        prop_assert_eq!(&kept, &all[snapshot.missing.overwritten as usize..]);
        if max_bytes == 64 << 20 {
            prop_assert_eq!(kept.len(), events.min(all.len()));
        }
    }
}

#[test]
fn when_stacks_fill_their_share_the_oldest_events_lose_theirs() {
    let mut desk = Desk::new(HistoryOptions::new(Level::Stacks).max_bytes(1 << 20), 1);
    for event in 1..=5000 {
        let stack = desk.tapes[0].intern(&[event; 20]);
        desk.tapes[0].allocated(0, 1, Origin { site: None, stack });
    }
    let snapshot = desk.snapshot();
    let depths = snapshot.events.iter().map(|event| snapshot.stacks.frames(event.stack).count());
    let lost = snapshot.missing.stacks_dropped as usize;
    assert!((1..4500).contains(&lost), "{lost}");
    assert!(depths.eq([vec![0; lost], vec![20; 5000 - lost]].concat()));
}

#[test]
fn equal_stacks_are_kept_once() {
    let mut desk = Desk::new(HistoryOptions::new(Level::Stacks).max_bytes(4 << 20), 1);
    for event in 0..40_000 {
        let stack = desk.tapes[0].intern(&[1 + event % 200; 64]);
        desk.tapes[0].allocated(0, 1, Origin { site: None, stack });
    }
    assert_eq!(desk.snapshot().missing, Default::default());
}

#[test]
fn the_oldest_notes_give_way_to_new_ones() {
    let mut desk = Desk::new(HistoryOptions::new(Level::CallSite).max_bytes(1 << 20), 1);
    for event in 0..2000 {
        desk.history.set_note(&format!("{event}"));
        desk.tapes[0].allocated(event, 1, Origin::default());
    }
    let snapshot = desk.snapshot();
    let noted = snapshot.events.iter().skip_while(|event| event.note.is_none());
    assert!((100..2000).contains(&noted.clone().count()));
    noted.for_each(|event| assert_eq!(snapshot.note(event).unwrap(), event.address.to_string()));
}
