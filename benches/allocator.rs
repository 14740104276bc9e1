//! The cost of a call, on a GPU if there is one. `scripts/compare.py` runs this beside the peers.

use std::hint::black_box;
use std::sync::Barrier;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, Instant};

use criterion::{
    BenchmarkId, Criterion, SamplingMode, Throughput, criterion_group, criterion_main,
};
use graphpool::trace::{Call, Trace};
use graphpool::{Allocator, Buffer, CaptureOptions, Checks, Device, Kernel, Stream, raw};

const TRACES: &str = "benches/traces";

/// Small enough that eight copies fit on any GPU.
const SHARED_TRACE: &str = "llama-decode-ascending";

/// A trace's allocations and frees, with its captures ignored and its survivors freed at the end.
struct Workload {
    /// A block, and the size to allocate it with or `None` to free it.
    calls: Vec<(usize, Option<usize>)>,
    blocks: usize,
}

impl Workload {
    fn load(name: &str) -> Self {
        let trace =
            Trace::parse(&std::fs::read(format!("{TRACES}/{name}.trace")).unwrap()).unwrap();
        let mut live = vec![true; trace.blocks.len()];
        let mut calls = Vec::new();
        for (_, call) in trace.calls {
            match call {
                Call::Alloc { block, bytes, .. } => calls.push((block, Some(bytes))),
                Call::Free { block } => {
                    live[block] = false;
                    calls.push((block, None));
                }
                _ => {}
            }
        }
        calls.extend((0..live.len()).filter(|&block| live[block]).map(|block| (block, None)));
        Self { calls, blocks: live.len() }
    }

    fn throughput(&self, copies: usize) -> Throughput {
        Throughput::Elements((self.calls.len() * copies) as u64)
    }

    fn with_buffers(&self, alloc: &Allocator, stream: &Stream, passes: impl Iterator) -> Duration {
        let mut blocks: Vec<Option<Buffer>> = vec![None; self.blocks];
        self.time(passes, |block, bytes| {
            blocks[block] = bytes.map(|bytes| alloc.allocate(bytes, stream).unwrap())
        })
    }

    fn with_addresses(
        &self,
        alloc: &Allocator,
        stream: &Stream,
        passes: impl Iterator,
    ) -> Duration {
        let mut blocks = vec![0; self.blocks];
        self.time(passes, |block, bytes| match bytes {
            Some(bytes) => blocks[block] = raw::allocate(alloc, bytes, stream).unwrap(),
            None => raw::free(blocks[block]).unwrap(),
        })
    }

    fn time(&self, passes: impl Iterator, mut call: impl FnMut(usize, Option<usize>)) -> Duration {
        let start = Instant::now();
        for _ in passes {
            self.calls.iter().for_each(|&(block, bytes)| call(block, bytes));
        }
        start.elapsed()
    }
}

fn set_up() -> (Allocator, Stream) {
    let device = Device::open(0).unwrap();
    (Allocator::new(&device), device.new_stream().unwrap())
}

fn one_thread(criterion: &mut Criterion) {
    let files = std::fs::read_dir(TRACES)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut names: Vec<_> =
        files.filter_map(|file| file.strip_suffix(".trace").map(str::to_owned)).collect();
    names.sort();
    let mut group = criterion.benchmark_group("trace");
    for name in names {
        let (workload, (alloc, stream)) = (Workload::load(&name), set_up());
        group.throughput(workload.throughput(1));
        group.bench_function(BenchmarkId::new("buffer", &name), |bencher| {
            bencher.iter_custom(|passes| workload.with_buffers(&alloc, &stream, 0..passes));
        });
        group.bench_function(BenchmarkId::new("address", &name), |bencher| {
            bencher.iter_custom(|passes| workload.with_addresses(&alloc, &stream, 0..passes));
        });
    }
}

/// One allocator, and a stream for each thread. The threads draw passes from one count, so that none
/// stands idle while a thread on a slower core finishes its share.
fn many_threads(criterion: &mut Criterion) {
    let workload = Workload::load(SHARED_TRACE);
    let mut group = criterion.benchmark_group("threads");
    group
        .sampling_mode(SamplingMode::Flat)
        .sample_size(20)
        .measurement_time(Duration::from_secs(3));
    // The last case shares nothing at all, and so shows what the machine allows.
    for (name, threads, shared) in
        [("1", 1, true), ("2", 2, true), ("4", 4, true), ("8", 8, true), ("8 apart", 8, false)]
    {
        let (common, _) = set_up();
        let worker = |(own, stream)| (if shared { common.clone() } else { own }, stream);
        let workers: Vec<_> = std::iter::repeat_with(set_up).map(worker).take(threads).collect();
        let ready = Barrier::new(threads);
        let run = |(alloc, stream): &(Allocator, Stream), left: &AtomicI64| {
            ready.wait();
            let start = Instant::now();
            workload.with_buffers(
                alloc,
                stream,
                (0..).take_while(|_| left.fetch_sub(1, Ordering::Relaxed) > 0),
            );
            (start, Instant::now())
        };
        group.throughput(workload.throughput(threads));
        group.bench_function(name, |bencher| {
            bencher.iter_custom(|passes| {
                let left = &AtomicI64::new(passes as i64 * threads as i64);
                let (starts, ends): (Vec<_>, Vec<_>) = std::thread::scope(|scope| {
                    let threads: Vec<_> = workers
                        .iter()
                        .map(|worker| scope.spawn(move || run(worker, left)))
                        .collect();
                    threads.into_iter().map(|thread| thread.join().unwrap()).unzip()
                });
                *ends.iter().max().unwrap() - *starts.iter().min().unwrap()
            });
        });
    }
}

fn in_a_capture(criterion: &mut Criterion) {
    let (workload, (alloc, stream)) = (Workload::load(SHARED_TRACE), set_up());
    let (pool, other) = (alloc.private_pool(), alloc.device().new_stream().unwrap());
    let mut group = criterion.benchmark_group("capture");
    group.sampling_mode(SamplingMode::Flat).sample_size(10).throughput(workload.throughput(1));
    for (name, stacks, forked, on) in [
        ("stacks", true, false, &stream),
        ("no stacks", false, false, &stream),
        ("forked", false, true, &other),
        ("beside", false, false, &other),
    ] {
        let once = || {
            let mut time = Duration::ZERO;
            pool.capture_with(&stream, CaptureOptions::default().stacks(stacks), |_| {
                if forked {
                    other.wait_for(&stream)?;
                }
                let run = || workload.with_buffers(&alloc, on, 0..1);
                // Outside blocks that this thread freed would all wait for the audit.
                time = match name {
                    "beside" => std::thread::scope(|scope| scope.spawn(run).join().unwrap()),
                    _ => run(),
                };
                Ok(())
            })
            .unwrap();
            time
        };
        group.bench_function(name, |bencher| {
            bencher.iter_custom(|passes| (0..passes).map(|_| once()).sum())
        });
    }
}

/// The default pool, while another pool is asleep.
fn beside_a_sleep(criterion: &mut Criterion) {
    let (workload, (alloc, stream)) = (Workload::load(SHARED_TRACE), set_up());
    let pool = alloc.private_pool();
    let _captured = pool.capture(&stream, |_| alloc.allocate(512, &stream)).unwrap();
    pool.sleep().unwrap();
    criterion.benchmark_group("sleep").throughput(workload.throughput(1)).bench_function(
        "beside",
        |bencher| {
            bencher.iter_custom(|passes| workload.with_buffers(&alloc, &stream, 0..passes));
        },
    );
}

fn leak_check(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("leak_check");
    for blocks in [10, 100_000] {
        let (alloc, stream) = set_up();
        let pool = alloc.private_pool();
        let _held = pool
            .capture_with(&stream, CaptureOptions::default().stacks(false), |capture| {
                let outputs = (0..blocks)
                    .map(|_| alloc.allocate(512, &stream))
                    .collect::<Result<Vec<_>, _>>()?;
                capture.claim(&outputs);
                group.bench_function(BenchmarkId::new("check", blocks), |bencher| {
                    bencher.iter(|| black_box(capture).check().unwrap());
                });
                Ok(outputs)
            })
            .unwrap();
        // This shows that nothing else in a capture looks at the pool's blocks either.
        group.bench_function(BenchmarkId::new("whole capture", blocks), |bencher| {
            bencher.iter(|| pool.capture(&stream, |_| alloc.allocate(512, &stream)).unwrap());
        });
    }
}

/// The capture and instantiation of a graph in which each kernel writes a new block, and reads the last
/// one and one of 500 outside blocks.
#[allow(unsafe_code)]
fn audit(criterion: &mut Criterion) {
    let (alloc, stream) = set_up();
    let (pool, ptx) = (alloc.private_pool(), include_str!("../cuda/samples.ptx"));
    let add = Kernel::load(alloc.device(), ptx, "add", |_, _| Ok(())).unwrap();
    let weights: Vec<_> = (0..500).map(|_| alloc.allocate(4096, &stream).unwrap()).collect();
    let once = |checks| {
        alloc.set_checks(checks);
        let start = Instant::now();
        let captured = pool.capture_with(&stream, CaptureOptions::default().stacks(false), |_| {
            weights.iter().cycle().take(5000).try_fold(
                alloc.allocate(4096, &stream)?,
                |x, weights| {
                    let y = alloc.allocate(4096, &stream)?;
                    // SAFETY: these are the kernel's parameters, and it never runs.
                    unsafe {
                        add.launch(
                            &stream,
                            1024,
                            &[y.address(), x.address(), weights.address(), 1024, 0],
                        )
                    }
                    .map(|()| y)
                },
            )
        });
        let time = start.elapsed();
        // The next capture would otherwise be charged for destroying this one.
        drop(captured.unwrap());
        alloc.device().new_stream().unwrap();
        time
    };
    let mut group = criterion.benchmark_group("audit");
    group.sampling_mode(SamplingMode::Flat).measurement_time(Duration::from_secs(3));
    for checks in [Checks::Off, Checks::Audit, Checks::Full] {
        group.bench_function(format!("{checks:?}"), |bencher| {
            bencher.iter_custom(|passes| (0..passes).map(|_| once(checks)).sum())
        });
    }
}

/// Planning one graph, by way of an estimate. A trace's first calls are like a real graph, and random lifetimes
/// are the worst case.
fn planning(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("plan");
    group.sampling_mode(SamplingMode::Flat).sample_size(10);
    let trace = Workload::load("gpt2-train-eager");
    for blocks in [2000, 50_000] {
        let real = trace.calls.iter().cycle().scan(0, |made, &call| {
            *made += usize::from(call.1.is_some());
            (*made <= blocks).then_some(call)
        });
        let mut rng = fastrand::Rng::with_seed(1);
        let random =
            (0..blocks).map(|_| (rng.usize(..blocks / 4), Some(rng.usize(1..8) << rng.u8(9..21))));
        for (name, calls) in [("trace", real.collect::<Vec<_>>()), ("random", random.collect())] {
            let (alloc, stream) = set_up();
            let (pool, workload) =
                (alloc.private_pool(), Workload { calls, blocks: trace.blocks.max(blocks) });
            let body = |_: &_| {
                workload.with_buffers(&alloc, &stream, 0..1);
                Ok(())
            };
            let rehearsal =
                pool.rehearse(&stream, CaptureOptions::default().stacks(false), body).unwrap();
            group.bench_function(BenchmarkId::new(name, blocks), |bencher| {
                bencher.iter(|| pool.estimate([&rehearsal]).unwrap())
            });
        }
    }
}

/// Each restore goes to the other of two checkpoints that have no block in common, which is the most
/// work that one can do.
fn checkpoints(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("checkpoint");
    for blocks in [1000, 10_000] {
        let (alloc, stream) = set_up();
        let pool = alloc.private_pool();
        let empty = pool.checkpoint().unwrap();
        let layouts = [0, 3].map(|shift| {
            pool.restore(&empty).unwrap();
            let allocate = |block: usize| alloc.allocate(512 * (1 + (block + shift) % 8), &stream);
            let options = CaptureOptions::default().stacks(false);
            let held = pool.capture_with(&stream, options, |_| {
                (0..blocks).map(allocate).collect::<Result<Vec<_>, _>>()
            });
            (held.unwrap(), pool.checkpoint().unwrap())
        });
        group.bench_function(BenchmarkId::new("take", blocks), |bencher| {
            bencher.iter(|| pool.checkpoint().unwrap())
        });
        let mut turns = layouts.iter().cycle();
        group.bench_function(BenchmarkId::new("restore", blocks), |bencher| {
            bencher.iter(|| pool.restore(&turns.next().unwrap().1).unwrap());
        });
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .warm_up_time(Duration::from_millis(500))
        .measurement_time(Duration::from_secs(1))
        .sample_size(30)
        .nresamples(2000);
    targets = one_thread, many_threads, in_a_capture, beside_a_sleep, leak_check, audit, planning, checkpoints
}
criterion_main!(benches);
