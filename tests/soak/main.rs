//! Eight threads of tagged allocations beside captures, replays, evictions and short-lived streams and
//! threads, under a tight limit.
//!
//! `soak --seconds 180 [host|cuda]` prints what it counted and measured, and exits with 1 on a failure.
//! With any other arguments this is a test, which soaks the host device briefly.
#![allow(unsafe_code)]

mod host_memory;
mod server;
mod tagged;
mod tally;
mod trainer;
mod visitor;
mod worker;
mod world;

use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use graphpool::history::{HistoryOptions, Level};
use graphpool::{Allocator, Checks, Device, HostOptions, Result};
use host_memory::Sample;
use libtest_mimic::{Arguments, Trial};
use parking_lot::RwLock;
use server::Server;
use tally::Kind;
use trainer::Trainer;
use visitor::Visitor;
use worker::Worker;
use world::{Actor, LIMIT, MIB, WORKERS, World, mib};

const SAMPLES: u32 = 16;
const VISITORS: usize = 2;

/// A step that takes this long has hung.
const PATIENCE: Duration = Duration::from_secs(60);

/// The driver takes memory for executables, streams and events in lumps, and keeps some of those.
const DRIVER_SLACK: u64 = 16 * MIB as u64;

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let arguments: Vec<_> = arguments.iter().map(String::as_str).collect();
    let host = || Device::host(HostOptions::default());
    let (seconds, device) = match arguments[..] {
        ["--seconds", seconds] => (seconds.parse(), Device::open(0)),
        ["--seconds", seconds, "cuda"] => (seconds.parse(), Device::cuda(0)),
        ["--seconds", seconds, "host"] => (seconds.parse(), Ok(host())),
        ["--seconds", ..] => return usage(),
        _ => {
            let trial = Trial::test("a_short_soak_on_the_host", move || {
                let alloc = Allocator::new(&host());
                // The full level's tables take longer than this to reach their bounds.
                alloc.set_checks(Checks::Audit);
                soak(alloc, 4)?.then_some(()).ok_or("the soak has failed".into())
            });
            return libtest_mimic::run(&Arguments::from_args(), vec![trial]).exit_code();
        }
    };
    let Ok(seconds) = seconds else { return usage() };
    let passed = device.and_then(|device| soak(Allocator::new(&device), seconds));
    ExitCode::from(u8::from(
        !passed.inspect_err(|error| println!("FAILED: {error}")).unwrap_or(false),
    ))
}

fn usage() -> ExitCode {
    eprintln!("usage: soak --seconds N [host|cuda]");
    ExitCode::from(2)
}

/// Says whether all went well. Failures do not end the run, so that one run shows them all.
fn soak(alloc: Allocator, seconds: u32) -> Result<bool> {
    let (device, duration) = (alloc.device().clone(), Duration::from_secs(seconds.into()));
    println!("{seconds} s on {}, limit {}, checks {:?}", device.name(), mib(LIMIT), alloc.checks());
    alloc.set_limit(Some(LIMIT));
    alloc.set_history(HistoryOptions::new(Level::CallSite).events(2000));
    let cold = device.free_bytes()?;
    let world = World::new(alloc)?;

    // The driver loads modules and fills its caches on first use, and never gives that memory back.
    println!("warming up");
    for mut actor in actors(&world)? {
        (0..100).for_each(|_| world.step(&mut *actor));
    }
    run(&world, duration / 10, 1, 1)?;
    let before = world.free_bytes_when_empty()?;

    println!("soaking");
    world.tally.restart();
    let least = u64::from(seconds / 4).max(5);
    let samples = run(&world, duration, SAMPLES, least)?;
    let slack = if device.is_host() { 0 } else { DRIVER_SLACK };
    let mut after = world.free_bytes_when_empty()?;
    // The driver may let go of an executable on a thread of its own.
    for _ in 0..20 {
        if after < before {
            std::thread::sleep(Duration::from_millis(100));
            after = world.free_bytes_when_empty()?;
        }
    }

    let (tally, stats) = (&world.tally, world.alloc.stats());
    tally.print_counts();
    println!("with the warm-up: {stats:?}");
    println!("free on the device: {} cold, {} warm, {} after", mib(cold), mib(before), mib(after));
    tally.require(before <= after + slack, format!("free memory fell by over {}", mib(slack)));
    tally.require(stats.peak_reserved_bytes <= LIMIT, "the limit was exceeded");
    for kind in tally.fewer_than(least) {
        tally.fail(format!("too little was exercised: {kind:?} happened under {least} times"));
    }
    // The host device's memory is the process's too.
    host_memory::require_flat(&samples, if device.is_host() { LIMIT } else { 0 }, tally);
    Ok(tally.print_verdict())
}

fn actors(world: &World) -> Result<Vec<Box<dyn Actor>>> {
    let mut actors: Vec<Box<dyn Actor>> =
        vec![Box::new(Server::new(world)?), Box::new(Trainer::new(world)?)];
    for _ in 0..WORKERS {
        actors.push(Box::new(Worker::new(world)?));
    }
    for _ in 0..VISITORS {
        actors.push(Box::new(Visitor::new(world)?));
    }
    Ok(actors)
}

/// Gives each of a new set of actors a thread for `duration`. A slow machine gets up to [`PATIENCE`] more,
/// to do everything at `least` so many times.
fn run(world: &World, duration: Duration, samples: u32, least: u64) -> Result<Vec<Sample>> {
    let (actors, start) = (actors(world)?, Instant::now());
    let (gate, stop) = (RwLock::new(()), AtomicBool::new(false));
    let sample = || {
        // Between steps, no thread holds a passing allocation.
        let Some(_paused) = gate.try_write_for(PATIENCE) else {
            world.tally.print_counts();
            world.tally.fail("a step has hung");
            world.tally.print_verdict();
            std::process::exit(1);
        };
        let (sample, count) = (Sample::take(), |kind| world.tally.count(kind));
        println!(
            "{:6.1} s: {sample}, reserved {}, device free {}; {} tags, {} captures, {} replays, {} out of memory",
            start.elapsed().as_secs_f64(),
            mib(world.alloc.stats().reserved_bytes),
            world.alloc.device().free_bytes().map_or_else(|error| error.to_string(), mib),
            count(Kind::TagChecked),
            count(Kind::Capture) + count(Kind::TreeRecording),
            count(Kind::Replay) + count(Kind::TreeReplay),
            count(Kind::OutOfMemory),
        );
        sample
    };
    Ok(std::thread::scope(|scope| {
        for mut actor in actors {
            let (gate, stop) = (&gate, &stop);
            scope.spawn(move || {
                while !stop.load(Relaxed) {
                    let _running = gate.read();
                    world.step(&mut *actor);
                }
            });
        }
        let mut taken = Vec::with_capacity(samples as usize);
        for index in 1..=samples {
            std::thread::sleep((duration * index / samples).saturating_sub(start.elapsed()));
            // Each sample waits for its share of the work, so that they span all of it.
            let share = least * u64::from(index) / u64::from(samples);
            while !world.tally.fewer_than(share).is_empty() && start.elapsed() < duration + PATIENCE
            {
                std::thread::sleep(Duration::from_millis(20));
            }
            taken.push(sample());
        }
        stop.store(true, Relaxed);
        taken
    }))
}
