//! The time and room that snapshot files take, from 100,000 events to 10 million.
//!
//! One read of the largest takes seconds and gigabytes. So this is not a criterion benchmark: it
//! prints the median of a few runs, and fails if a target is missed.

#[path = "../tests/snapshot_files/made_up.rs"]
mod made_up;

use std::error::Error;
use std::time::Instant;

use graphpool::snapshot::{Format, Snapshot};

const SITES: u32 = 200;
const EVENTS: [usize; 3] = [100_000, 1_000_000, 10_000_000];
/// For a pickle of the fewest events.
const EXPORT_SECONDS: f64 = 0.2;
const EXPORT_MEGABYTES: f64 = 9.0;
/// How much longer an event may take to read in the largest file than in the smallest.
const GROWTH: f64 = 1.5;
const CAP_BYTES: u64 = 50_000_000;

fn main() -> Result<(), Box<dyn Error>> {
    let folder = tempfile::tempdir()?;
    let mut missed = Vec::new();
    println!("| Format | Events | MB | Save, s | Read, s | Read, ns an event |");
    println!("|---|--:|--:|--:|--:|--:|");
    for format in ["pickle", "json"] {
        let (path, mut first_pace) = (folder.path().join(format!("memory.{format}")), None);
        for events in EVENTS {
            let snapshot = made_up::history(events, SITES);
            let save = median_seconds(|| snapshot.save(&path))?;
            let megabytes = path.metadata()?.len() as f64 / 1e6;
            drop(snapshot);
            let read = median_seconds(|| Snapshot::open(&path))?;
            let pace = read * 1e9 / events as f64;
            println!(
                "| {format} | {events} | {megabytes:.1} | {save:.3} | {read:.2} | {pace:.0} |"
            );

            let has_target = format == "pickle" && events == EVENTS[0];
            if has_target && (save > EXPORT_SECONDS || megabytes > EXPORT_MEGABYTES) {
                missed.push(format!("exporting {events} events"));
            }
            if pace > GROWTH * *first_pace.get_or_insert(pace) {
                missed.push(format!("reading {events} events of {format} in linear time"));
            }
        }
    }

    let mut snapshot = made_up::history(EVENTS[2], SITES);
    let start = Instant::now();
    let size = snapshot.shrink_to(Format::Pickle, CAP_BYTES)?;
    let (kept, seconds) = (snapshot.events.len(), start.elapsed().as_secs_f64());
    println!(
        "\nUnder a cap of {CAP_BYTES} bytes: {kept} events in {size}, found in {seconds:.1} s."
    );
    if missed.is_empty() { Ok(()) } else { Err(format!("missed: {}", missed.join("; ")).into()) }
}

fn median_seconds<T, E>(mut work: impl FnMut() -> Result<T, E>) -> Result<f64, E> {
    let mut times = [0.0; 3];
    for time in &mut times {
        let start = Instant::now();
        work()?;
        *time = start.elapsed().as_secs_f64();
    }
    times.sort_by(f64::total_cmp);
    Ok(times[1])
}
