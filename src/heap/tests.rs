use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rangemap::RangeSet;

use super::*;

fn heap_of(span: Range<u64>) -> Heap {
    let mut heap = Heap::new();
    let region = heap.add_region(span);
    heap.free(region);
    heap
}

#[test]
fn an_empty_heap_grants_its_whole_size() {
    for len in [ALIGN, 1000 * ALIGN, (1 << 40) + ALIGN, MAX_LEN] {
        let mut heap = heap_of(0..len);
        let id = heap.allocate(len).unwrap();
        assert_eq!(heap.span(id), 0..len);
        assert_eq!(heap.allocate(ALIGN), None);
    }
}

#[test]
fn a_block_takes_the_hole_its_twin_left() {
    let len = 100_001 * ALIGN;
    let mut heap = heap_of(0..10 * len);
    let twin = heap.allocate(len).unwrap();
    heap.allocate(ALIGN).unwrap();
    heap.free(twin);
    let id = heap.allocate(len).unwrap();
    assert_eq!(heap.span(id), 0..len);
}

#[test]
fn the_only_fit_is_found_however_deep_in_its_bin() {
    let len = (1 << 20) * ALIGN;
    let mut heap = heap_of(0..len + ALIGN);
    for i in 1..=3 * PROBES as u64 {
        let region = heap.add_region(2 * i * len..(2 * i + 1) * len);
        heap.free(region);
    }
    assert_eq!(bin_of(len), bin_of(len + ALIGN));
    let id = heap.allocate(len + ALIGN).unwrap();
    assert_eq!(heap.span(id).start, 0);
}

#[test]
fn adjacent_regions_never_merge() {
    let mut heap = heap_of(0..ALIGN);
    let second = heap.add_region(ALIGN..2 * ALIGN);
    heap.free(second);
    assert_eq!(heap.allocate(2 * ALIGN), None);
}

#[test]
fn a_detached_node_keeps_its_name_and_can_take_a_span_again() {
    let mut heap = heap_of(0..4 * ALIGN);
    let [low, middle] = [(); 2].map(|()| heap.allocate(ALIGN).unwrap());
    heap.detach(middle);
    let rest = heap.free_above(low).unwrap();
    assert_eq!(heap.span(rest), ALIGN..4 * ALIGN);

    let taken = heap.allocate_at(rest, 2 * ALIGN..3 * ALIGN);
    assert_ne!(taken, middle);
    heap.attach(middle, taken);
    assert_eq!((heap.span(middle), heap.free_beside(middle)), (2 * ALIGN..3 * ALIGN, [ALIGN; 2]));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn free_spans_are_exactly_the_maximal_unused_ranges(
        steps in prop::collection::vec((0..3u8, 1..700u64, any::<prop::sample::Index>()), 0..200),
    ) {
        let whole = 4 * ALIGN..9000 * ALIGN;
        let mut heap = heap_of(whole.clone());
        let mut free = RangeSet::from_iter([whole]);
        let mut used = Vec::new();
        for (kind, units, pick) in steps {
            let len = units * ALIGN;
            if kind == 0 && !used.is_empty() {
                let id = used.swap_remove(pick.index(used.len()));
                free.insert(heap.span(id));
                heap.free(id);
            } else if let Some(hole) = heap.find(len) {
                let end = heap.span(hole).end;
                let at = end - len - pick.index(((end - heap.span(hole).start - len) / ALIGN + 1) as usize) as u64 * ALIGN;
                let id = if kind == 1 { heap.allocate_at(hole, at..at + len) } else { heap.allocate(len).unwrap() };
                let span = heap.span(id);
                prop_assert_eq!(span.end - span.start, len);
                prop_assert!(kind != 1 || span.start == at);
                prop_assert_eq!(free.gaps(&span).count(), 0);
                free.remove(span);
                used.push(id);
            } else {
                prop_assert!(free.iter().all(|hole| hole.end - hole.start < len));
            }
            let mut spans: Vec<_> = heap.free_spans(ALIGN).map(|id| heap.span(id)).collect();
            spans.sort_by_key(|span| span.start);
            prop_assert_eq!(spans, free.iter().cloned().collect::<Vec<_>>());
            used.sort_by_key(|&id| heap.span(id).start);
            prop_assert_eq!(&heap.used_spans().collect::<Vec<_>>(), &used);
        }
    }
}
