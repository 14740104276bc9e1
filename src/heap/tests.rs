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
fn a_region_is_whole_only_while_one_span_covers_it() {
    let mut heap = Heap::new();
    let low = heap.add_region(0..3 * ALIGN);
    assert!(heap.is_region(low));
    let middle = heap.split(low, ALIGN);
    let high = heap.split(middle, ALIGN);
    assert_eq!([low, middle, high].map(|id| heap.is_region(id)), [false; 3]);
    assert_eq!([low, middle, high].map(|id| heap.below(id)), [None, Some(low), Some(middle)]);
    assert_eq!([low, middle, high].map(|id| heap.is_highest(id)), [false, false, true]);
    heap.join(low, middle);
    assert_eq!((heap.is_region(low), heap.below(high)), (false, Some(low)));
    heap.join(low, high);
    assert_eq!((heap.is_region(low), heap.span(low)), (true, 0..3 * ALIGN));
}

#[test]
fn a_removed_region_is_not_visited_and_its_node_is_reused() {
    let mut heap = Heap::new();
    let [removed, kept] = [0..ALIGN, ALIGN..2 * ALIGN].map(|span| heap.add_region(span));
    heap.remove_region(removed);
    let mut visited = Vec::new();
    heap.for_each_used(|id| visited.push(id));
    assert_eq!(visited, [kept]);
    assert_eq!(heap.placeholder(), removed);
}

#[test]
fn a_span_is_found_at_its_place_only_if_all_of_it_is_free() {
    let bytes = |units: &Range<u64>| units.start * ALIGN..units.end * ALIGN;
    let mut heap = Heap::new();
    let holes = [1..2, 3..7, 8..12].map(|units| bytes(&units));
    for hole in holes.clone() {
        let region = heap.add_region(hole);
        heap.free(region);
    }
    for span in (0..13).flat_map(|start| (start + 1..14).map(move |end| bytes(&(start..end)))) {
        let hole = holes.iter().find(|hole| hole.contains(&span.start) && span.end <= hole.end);
        assert_eq!(heap.find_at(&span).map(|id| heap.span(id)).as_ref(), hole, "{span:?}");
    }
}

#[test]
fn a_request_takes_the_closest_of_holes_that_differ_by_2_percent() {
    let next = |&units: &u64| Some(units + units.div_ceil(50)).filter(|&next| next < 1 << 32);
    let sizes: Vec<_> = std::iter::successors(Some(1), next).map(|units| units * ALIGN).collect();
    // The largest is freed last, so it would be met first if it shared a bin with the others.
    let (mut heap, mut start) = (Heap::new(), 0);
    let holes = sizes.iter().map(|&len| {
        let region = heap.add_region(start..start + len);
        heap.free(region);
        start += len;
        region
    });
    let holes: Vec<_> = holes.collect();
    for (index, &len) in sizes.iter().enumerate() {
        assert_eq!(heap.find(len), Some(holes[index]), "{len}");
        assert_eq!(heap.find(len + ALIGN), holes.get(index + 1).copied(), "{len}");
    }
}

#[test]
fn the_span_below_the_frontier_is_taken_only_when_no_other_fits() {
    let mut heap = Heap::new();
    // Two free spans, each with a used one above it.
    let [(small, low), (large, high)] = [0..3, 3..8].map(|units| {
        let hole = heap.add_region(units.start * ALIGN..units.end * ALIGN);
        let used = heap.split(hole, (units.end - units.start - 1) * ALIGN);
        heap.free(hole);
        (hole, used)
    });
    let found = |heap: &Heap| [1, 3, 5].map(|units| heap.find(units * ALIGN));
    assert_eq!(found(&heap), [Some(small), Some(large), None]);
    heap.set_frontier(low);
    assert_eq!(found(&heap), [Some(large), Some(large), None]);
    heap.set_frontier(high);
    assert_eq!(found(&heap), [Some(small), Some(large), None]);
}

#[test]
fn attaching_stops_at_the_first_span_that_is_not_free() {
    let mut heap = heap_of(0..4 * ALIGN);
    let ids = [(); 3].map(|()| heap.allocate(ALIGN).unwrap());
    let spans = ids.map(|id| (id, heap.span(id)));
    heap.detach(ids.into_iter());
    let whole = heap.find(4 * ALIGN).unwrap();
    let intruder = heap.allocate_at(whole, ALIGN..2 * ALIGN);
    assert!(!ids.contains(&intruder));
    assert_eq!(heap.attach(spans.into_iter()), 1);
    assert_eq!((heap.span(ids[0]), heap.free_beside(intruder)), (0..ALIGN, [0, 2 * ALIGN]));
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
            let mut visited = Vec::new();
            heap.for_each_used(|id| visited.push(id));
            prop_assert_eq!(&visited, &used);

            // Detaching any of them and attaching them again must leave everything as it was.
            let some = used.iter().filter(|id| !(id.index() + units as usize).is_multiple_of(3));
            let some: Vec<_> = some.map(|&id| (id, heap.span(id))).collect();
            heap.detach(some.iter().map(|(id, _)| *id));
            prop_assert_eq!(heap.attach(some.iter().cloned()), some.len());
            prop_assert!(some.iter().all(|(id, span)| heap.span(*id) == *span));
        }
    }
}
