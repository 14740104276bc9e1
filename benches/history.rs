//! What history adds to a call, what a snapshot costs, and what both take of the host's memory.
//!
//! `cargo bench --bench history -- memory` prints the last, and takes a few minutes.

#[path = "../tests/counting/mod.rs"]
mod counting;

use std::hint::black_box;
use std::time::{Duration, Instant};

use counting::{on_stack, peak_from_now};
use criterion::{BenchmarkId, Criterion, SamplingMode, Throughput};
use graphpool::history::{Level, SnapshotOptions};
use graphpool::snapshot::Format;
use graphpool::{Allocator, Buffer, Device, Stream};

/// The depth of the stacks, not counting the allocator's own frames.
const FRAMES: u32 = 20;

/// How many different stacks there are.
const SITES: u64 = 200;

/// How many allocations, and as many frees, one pass makes.
const PASS: usize = 1000;

const LEVELS: [(&str, Level); 3] =
    [("off", Level::Off), ("call site", Level::CallSite), ("stacks", Level::Stacks)];

fn set_up(level: Level) -> (Allocator, Stream) {
    let device = Device::open(0).unwrap();
    let alloc = Allocator::new(&device);
    alloc.set_history(level);
    (alloc, device.new_stream().unwrap())
}

/// Times `passes` over a window of live blocks, taking turns on `streams`. The stack changes every
/// few allocations. It needs a new thread, whose own stack is shallow.
fn churn(alloc: &Allocator, streams: &[Stream], passes: u64) -> Duration {
    let mut depth = 0;
    backtrace::trace(|frame| {
        depth += u32::from(!frame.ip().is_null());
        true
    });
    let padding = FRAMES.saturating_sub(depth);
    let mut live: [Option<Buffer>; 64] = [const { None }; 64];
    let (mut streams, start) = (streams.iter().cycle(), Instant::now());
    for group in 0..passes as usize * PASS / 10 {
        on_stack(group as u64 % SITES, padding, &mut || {
            for call in 10 * group..10 * (group + 1) {
                let buffer = alloc.allocate(512 << (call % 7), streams.next().unwrap());
                live[call % 64] = Some(buffer.unwrap());
            }
        });
    }
    start.elapsed()
}

/// Runs [`churn`] on a thread for each set of streams, and gives the longest time.
fn on_threads(alloc: &Allocator, streams: &[Vec<Stream>], passes: u64) -> Duration {
    std::thread::scope(|scope| {
        let spawn = |streams| scope.spawn(move || churn(alloc, streams, passes));
        let threads: Vec<_> = streams.iter().map(Vec::as_slice).map(spawn).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).max().unwrap()
    })
}

/// Each reports its time for 1,000 calls of one thread, so microseconds read as nanoseconds a call.
fn calls(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("1000 calls");
    group.sampling_mode(SamplingMode::Flat);
    let mut bench = |id, alloc: &Allocator, threads: usize, streams: usize| {
        let new = |_| (0..streams).map(|_| alloc.device().new_stream().unwrap()).collect();
        let streams: Vec<_> = (0..threads).map(new).collect();
        group.throughput(Throughput::Elements((threads * PASS) as u64));
        group.bench_function(id, |bencher| {
            bencher.iter_custom(|passes| on_threads(alloc, &streams, passes) / 2)
        });
    };
    for (name, level) in LEVELS {
        for threads in [1, 2, 4, 8] {
            bench(
                BenchmarkId::new(name, format!("{threads} threads")),
                &set_up(level).0,
                threads,
                1,
            );
        }
        bench(BenchmarkId::new(name, "2 streams in turn"), &set_up(level).0, 1, 2);
    }
    let (paused, _) = set_up(Level::Stacks);
    paused.pause_history();
    bench(BenchmarkId::new("paused", "1 threads"), &paused, 1, 1);
}

fn snapshots(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("100000 events");
    group.sampling_mode(SamplingMode::Flat).sample_size(10);
    for (name, level) in &LEVELS[1..] {
        let (alloc, stream) = set_up(*level);
        on_threads(&alloc, &[vec![stream]], 50);
        let export = || {
            let (snapshot, mut file) = (alloc.snapshot(), Vec::new());
            assert_eq!(snapshot.events.len(), 100_000);
            snapshot.write(Format::Pickle, &mut file).unwrap();
            file.len()
        };
        let mut bytes = None;
        group.bench_function(BenchmarkId::new("take and pickle", name), |bencher| {
            // The first loads the symbols.
            bytes.get_or_insert_with(export);
            bencher.iter(export)
        });
        if let Some(bytes) = bytes {
            let unresolved = alloc.snapshot_with(SnapshotOptions::default().symbols(false));
            let depths =
                unresolved.events.iter().map(|event| unresolved.stacks.frame_ids(event.stack));
            let depth = depths.map(<[_]>::len).max().unwrap();
            println!("the pickle has {bytes} bytes, and the deepest stack {depth} frames\n");
        }
        group.bench_function(BenchmarkId::new("take", name), |bencher| {
            bencher.iter(|| alloc.snapshot())
        });
        group.bench_function(BenchmarkId::new("take without them", name), |bencher| {
            bencher.iter(|| alloc.snapshot_with(SnapshotOptions::default().history(false)))
        });
    }
}

fn resident_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    1024 * line.trim_end_matches("kB").trim().parse::<usize>().unwrap()
}

fn memory() {
    println!("level      stacks          events   peak heap    resident");
    for (level, stacks) in [(Level::CallSite, 1), (Level::Stacks, SITES), (Level::Stacks, u64::MAX)]
    {
        let (alloc, stream) = set_up(level);
        let (peak, mut blocks) = (peak_from_now(), 0..);
        for events in [1_000_000, 10_000_000, 100_000_000] {
            for block in blocks.by_ref().take_while(|block| 3 * block < events) {
                on_stack(block % stacks, 27, &mut || drop(black_box(alloc.allocate(512, &stream))));
            }
            let [heap, resident] = [peak(), resident_bytes()].map(|bytes| bytes as f64 / 1e6);
            let stacks = if stacks == u64::MAX { "all new".into() } else { stacks.to_string() };
            let level = format!("{level:?}");
            println!("{level:10} {stacks:10} {events:11} {heap:8.2} MB {resident:8.2} MB");
        }
    }
}

fn main() {
    if std::env::args().any(|argument| argument == "memory") {
        return memory();
    }
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(300))
        .measurement_time(Duration::from_secs(1))
        .sample_size(20)
        .nresamples(2000)
        .configure_from_args();
    calls(&mut criterion);
    snapshots(&mut criterion);
    criterion.final_summary();
}
