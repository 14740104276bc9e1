//! Sleep and wake beside a bare copy to and from pinned memory, and the growth of a buffer on a busy device.
//! It needs a GPU, and exits with 1 if a target is missed.
#![allow(unsafe_code)]

use std::process::ExitCode;
use std::time::Instant;

use cudarc::driver::{CudaContext, result};
use graphpool::{Allocator, Buffer, Device, Kernel, Result, Stream};

const MIB: usize = 1 << 20;
const BYTES: usize = 8 << 30;
const BLOCK: usize = 64 * MIB;
/// How much of the end of each block the graph copies.
const SAMPLE: usize = 4096;
const ROUNDS: usize = 5;

fn milliseconds<T>(body: impl FnOnce() -> T) -> (f64, T) {
    let start = Instant::now();
    let value = body();
    (start.elapsed().as_secs_f64() * 1000.0, value)
}

fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

/// The milliseconds to copy `BYTES` to pinned memory, and back.
fn bare_copies() -> [f64; 2] {
    CudaContext::new(0).and_then(|context| context.bind_to_thread()).unwrap();
    // SAFETY: both sides are `BYTES` long, and are freed only after the copies, which are synchronous.
    unsafe {
        let (device, host) =
            (result::malloc_sync(BYTES).unwrap(), result::malloc_host(BYTES, 0).unwrap());
        let bytes = std::slice::from_raw_parts_mut(host.cast::<u8>(), BYTES);
        let down = (0..ROUNDS)
            .map(|_| milliseconds(|| result::memcpy_dtoh_sync(bytes, device).unwrap()).0);
        let down = median(down.collect());
        let up = (0..ROUNDS)
            .map(|_| milliseconds(|| result::memcpy_htod_sync(device, bytes).unwrap()).0);
        let up = median(up.collect());
        result::free_host(host).and(result::free_sync(device)).unwrap();
        [down, up]
    }
}

/// Prints a row for each way to sleep, and says whether all have met their targets.
fn sleep_and_wake(alloc: &Allocator, stream: &Stream) -> Result<bool> {
    let mut noise = vec![0; BLOCK + BYTES / BLOCK];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    let contents = || noise.windows(BLOCK).take(BYTES / BLOCK);
    let upload = |bytes| {
        alloc.allocate(BLOCK, stream).and_then(|block| block.write(stream, bytes).map(|()| block))
    };
    let blocks: Vec<Buffer> = contents().map(upload).collect::<Result<_>>()?;
    let (graph, samples) = alloc.private_pool().capture(stream, |_| {
        let samples = alloc.allocate(blocks.len() * SAMPLE, stream)?;
        for (index, block) in blocks.iter().enumerate() {
            samples
                .view(index * SAMPLE..(index + 1) * SAMPLE)?
                .copy_from(stream, &block.view(BLOCK - SAMPLE..BLOCK)?)?;
        }
        Ok(samples)
    })?;
    let replay = || {
        samples
            .fill(stream, 0)
            .and_then(|()| graph.replay(stream))
            .and_then(|()| samples.read::<u8>(stream))
    };
    let expected = graph.replay(stream).and_then(|()| replay())?;
    let round = || -> Result<[f64; 2]> {
        let (asleep, slept) = milliseconds(|| alloc.sleep());
        let (awake, woken) = milliseconds(|| alloc.wake());
        assert!(
            slept.and(woken).and_then(|()| replay())? == expected,
            "a replay differs after the wake"
        );
        Ok([asleep, awake])
    };
    let rounds = |count| -> Result<[f64; 2]> {
        let times: Vec<_> = (0..count).map(|_| round()).collect::<Result<_>>()?;
        Ok([0, 1].map(|side| median(times.iter().map(|time| time[side]).collect())))
    };

    let mut rows = vec![
        ("The first time", rounds(1)?, [3.0, 2.0]),
        ("Later times", rounds(ROUNDS)?, [3.0, 2.0]),
    ];
    alloc.keep_host_copies(true);
    rows.push(("With the copy kept, the first time", rounds(1)?, [3.0, 1.25]));
    rows.push(("With the copy kept, later times", rounds(ROUNDS)?, [1.25, 1.25]));
    alloc.keep_host_copies(false);
    for (block, bytes) in blocks.iter().zip(contents()) {
        assert!(block.read::<u8>(stream)? == bytes, "a block differs after the wakes");
    }

    let bare = bare_copies();
    println!("| 8 GiB | ms to sleep | Times bare | Target | ms to wake | Times bare | Target |");
    println!(
        "|---|--:|--:|--:|--:|--:|--:|\n| A bare copy to pinned memory, and back | {:.0} | | | {:.0} | | |",
        bare[0], bare[1]
    );
    let mut is_met = true;
    for (name, times, targets) in rows {
        let ratios = [0, 1].map(|side| times[side] / bare[side]);
        let [down, up] = [0, 1]
            .map(|side| format!("{:.0} | {:.2} | {}", times[side], ratios[side], targets[side]));
        println!("| {name} | {down} | {up} |");
        is_met &= ratios[0] <= targets[0] && ratios[1] <= targets[1];
    }
    Ok(is_met)
}

/// Prints what a cache reserves and how long it takes to grow, and says whether both have met their targets.
fn growth(alloc: &Allocator, stream: &Stream) -> Result<bool> {
    let spin =
        Kernel::load(alloc.device(), include_str!("../cuda/samples.ptx"), "spin", |_, _| Ok(()))?;
    let mut cache = alloc.allocate_growable(64 * MIB, 16 << 30, stream)?;
    let reserved = alloc.stats().reserved_bytes as usize / MIB;
    // SAFETY: the kernel takes one word, and touches no memory.
    cache.fill(stream, 1).and_then(|()| unsafe { spin.launch(stream, 1, &[2_000_000_000]) })?;
    let grow = |_| {
        let (time, grown) = milliseconds(|| cache.resize(cache.len() + 2 * MIB, stream));
        grown.map(|()| time)
    };
    let times: Vec<_> = (0..100).map(grow).collect::<Result<_>>()?;
    let (busy, finished) = milliseconds(|| stream.synchronize());
    let total: f64 = times.iter().sum();
    println!("\nA cache of at most 16 GiB reserves {reserved} MiB for 64 MiB.");
    println!(
        "Growing by 2 MiB takes {:.0} µs. After 100 growths, its stream was busy for {busy:.0} ms more.",
        1000.0 * median(times)
    );
    finished.map(|()| reserved < 70 && busy > total)
}

fn main() -> Result<ExitCode> {
    let device = Device::open(0)?;
    if device.is_host() {
        println!("There is no GPU, and so no bus to measure.");
        return Ok(ExitCode::SUCCESS);
    }
    let stream = device.new_stream()?;
    let is_met = sleep_and_wake(&Allocator::new(&device), &stream)?
        & growth(&Allocator::new(&device), &stream)?;
    Ok(if is_met { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
