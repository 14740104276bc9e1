use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

fn collide(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

fn lives_at(life: &Life, moment: usize) -> bool {
    life.iter().any(|moments| moments.contains(&moment))
}

/// Any lives at all, which is more than forks and joins can make.
fn items() -> impl Strategy<Value = Vec<Item>> {
    let item = (
        1..40u64,
        1..20usize,
        prop::option::of((0..60usize, 0..30usize)),
        prop::bool::weighted(0.1),
    );
    prop::collection::vec(item, 0..60).prop_map(|items| {
        let count = items.len();
        let within = |start: usize, len: usize| start.min(count)..(start + len).min(count);
        let item = |(moment, (len, span, elsewhere, is_output)): (usize, (_, _, Option<_>, _))| {
            let own = within(moment, if is_output { count } else { span });
            Item {
                len,
                life: elsewhere
                    .map(|(start, len)| within(start, len))
                    .into_iter()
                    .chain([own])
                    .collect(),
                is_output,
                unplanned_offset: 40 * moment as u64,
            }
        };
        items.into_iter().enumerate().map(item).collect()
    })
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn no_block_has_bytes_that_are_in_use_when_it_is_made(
        items in items(),
        occupants in prop::collection::vec((0..200u64, 1..30u64, prop::option::of(0..60usize)), 0..4),
        shared in prop::option::of(1..300u64),
    ) {
        let until = |end: usize| Life::from_elem(0..end.min(items.len()), 1);
        let occupants = occupants.into_iter().map(|(start, len, end)| (start..start + len, end.map(until))).collect();
        let space = Space { len: 10_000, occupants, shared: shared.map(|end| 0..end).into_iter().collect() };
        let offsets = plan(&items, &space).unwrap();
        let span = |moment: usize| offsets[moment]..offsets[moment] + items[moment].len;
        for (moment, item) in items.iter().enumerate() {
            prop_assert!(span(moment).end <= space.len);
            prop_assert!(!(item.is_output && space.shared.overlaps(&span(moment))));
            for other in (0..items.len()).filter(|&other| other != moment && lives_at(&items[other].life, moment)) {
                prop_assert!(!collide(&span(moment), &span(other)));
            }
            for (taken, life) in &space.occupants {
                prop_assert!(!collide(&span(moment), taken) || life.as_ref().is_some_and(|life| !lives_at(life, moment)));
            }
        }
    }
}

#[test]
fn what_does_not_fit_has_no_plan() {
    let items =
        [Item { len: 10, life: Life::from_elem(0..1, 1), is_output: false, unplanned_offset: 0 }];
    assert_eq!(plan(&items, &Space { len: 10, ..Space::default() }), Some(vec![0]));
    assert_eq!(plan(&items, &Space { len: 9, ..Space::default() }), None);
}
