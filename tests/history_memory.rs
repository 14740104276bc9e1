//! What the history takes of the host's memory.

mod counting;

use std::ops::Range;

use counting::{ALLOCATIONS, BYTES, on_stack, peak_from_now};
use graphpool::history::{HistoryOptions, Level, Schedule, SnapshotOptions};
use graphpool::profile::{Profiler, Settings};
use graphpool::{Allocator, Buffer, Checks, Device, HostOptions, Stream};

const MIB: usize = 1 << 20;

/// An allocator whose own tables have grown for `blocks` live blocks.
fn warm(blocks: usize) -> (Allocator, Stream) {
    let device = Device::host(HostOptions::default());
    let (alloc, stream) = (Allocator::new(&device), device.new_stream().unwrap());
    alloc.set_checks(Checks::Audit);
    drop((0..blocks).map(|_| alloc.allocate(512, &stream).unwrap()).collect::<Vec<_>>());
    (alloc, stream)
}

/// Allocates from a different stack for each of `numbers`, and hands each buffer to `keep`.
fn churn(alloc: &Allocator, stream: &Stream, numbers: Range<u64>, mut keep: impl FnMut(Buffer)) {
    for number in numbers {
        on_stack(number, 18, &mut || keep(alloc.allocate(512, stream).unwrap()));
    }
}

#[test]
fn it_is_flat_and_under_the_cap_when_every_stack_is_different() {
    for events in [1000, usize::MAX] {
        let (alloc, stream) = warm(1);
        let (before, peak) = (BYTES.get(), peak_from_now());
        alloc.set_history(HistoryOptions::new(Level::Stacks).events(events).max_bytes(MIB));
        churn(&alloc, &stream, 0..8000, drop);
        let early = peak();
        churn(&alloc, &stream, 8000..32_000, drop);
        assert!(early > MIB / 8 && peak() <= MIB.min(early + early / 10), "{early} {}", peak());

        alloc.set_history(Level::Off);
        assert_eq!(BYTES.get(), before);
    }
}

#[test]
fn the_cap_covers_notes_and_the_stacks_of_live_blocks_even_once_lowered() {
    let ((alloc, stream), mut live) = (warm(10_000), Vec::with_capacity(10_000));
    let (before, peak) = (BYTES.get(), peak_from_now());
    let options = HistoryOptions::new(Level::Stacks).max_bytes(4 * MIB);
    alloc.set_history(options);
    churn(&alloc, &stream, 0..10_000, |buffer| {
        alloc.set_history_note(&"long ".repeat(100));
        live.push(buffer);
    });
    assert!((MIB..=4 * MIB).contains(&peak()), "{}", peak());

    alloc.set_history(options.max_bytes(MIB / 2));
    assert!(BYTES.get() - before <= MIB as isize / 2);
    let snapshot = alloc.snapshot_with(SnapshotOptions::default().symbols(false));
    assert!(snapshot.missing.stacks_dropped >= 10_000 && !snapshot.events.is_empty());
}

#[test]
fn a_full_ring_records_without_allocating() {
    for level in [Level::CallSite, Level::Stacks] {
        let (alloc, stream) = warm(1);
        alloc.set_history(HistoryOptions::new(level).events(1000));
        let mut counts = Vec::with_capacity(2);
        // An unrolled loop would have new stacks in its second round.
        while counts.len() < std::hint::black_box(2) {
            let before = ALLOCATIONS.get();
            (0..200).for_each(|_| churn(&alloc, &stream, 0..10, drop));
            counts.push(ALLOCATIONS.get() - before);
        }
        assert!(counts[0] > 0 && counts[1] == 0, "{counts:?}");
    }
}

#[test]
fn idle_steps_take_nothing() {
    let (alloc, stream) = warm(1);
    let mut settings = Settings::default();
    settings.schedule = Some(Schedule::active(1).wait(100));
    let mut profiler = Profiler::start(&alloc, settings).unwrap();
    let before = ALLOCATIONS.get();
    for step in 0..99 {
        churn(&alloc, &stream, step..step + 10, drop);
        profiler.step().unwrap();
    }
    assert_eq!(ALLOCATIONS.get(), before);
}

#[test]
fn polling_the_state_costs_the_same_however_long_the_history_is() {
    let costs = [10, 30_000].map(|blocks| {
        let (alloc, stream) = warm(1);
        alloc.set_history(Level::CallSite);
        churn(&alloc, &stream, 0..blocks, drop);
        let _live = alloc.allocate(512, &stream).unwrap();
        let (before, peak) = (ALLOCATIONS.get(), peak_from_now());
        let snapshot = alloc.snapshot_with(SnapshotOptions::default().history(false));
        assert_eq!((snapshot.events.len(), snapshot.blocks().count()), (0, 2));
        (ALLOCATIONS.get() - before, peak())
    });
    assert_eq!(costs[0], costs[1]);
}
