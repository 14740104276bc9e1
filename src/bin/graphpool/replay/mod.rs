//! `graphpool replay`: its arguments, files and output.

mod history;
mod record;
mod run;

use std::fmt::Write as _;
use std::io::{self, BufRead, Write};
use std::path::PathBuf;

use bytesize::ByteSize;
use clap::ValueEnum;
use graphpool::trace::{Call, Trace};
use graphpool::{Allocator, Device, HostOptions};
use serde::Serialize;

use crate::analysis::Timeline;
use crate::files::{self, Gpu, Input};
use crate::{Failure, print, text};
use record::Recording;
use run::Outcome;

#[derive(clap::Args)]
pub struct Args {
    /// A snapshot, or a text trace: `alloc ID BYTES STREAM`, `free ID`, `capture POOL` and `end`
    file: PathBuf,
    /// Where to run [default: cuda if there is a GPU, else host]
    #[arg(long, ignore_case = true)]
    device: Option<DeviceKind>,
    /// Rehearse each capture, and have it follow a plan
    #[arg(long)]
    plan: bool,
    /// Reserve at most this much: a whole number of bytes, or of a unit such as MiB, GiB or GB
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes)]
    limit: Option<u64>,
    /// Write each block's address to a CSV file
    #[arg(long, value_name = "OUT.csv")]
    placements: Option<PathBuf>,
    /// Write a snapshot with history, of the end or of running out of memory
    #[arg(long, value_name = "OUT.pickle")]
    snapshot: Option<PathBuf>,
    #[command(flatten)]
    gpu: Gpu,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum DeviceKind {
    Host,
    Cuda,
}

/// Scripts depend on these names.
#[derive(Serialize)]
struct Summary {
    device: DeviceKind,
    calls: u64,
    captures: u64,
    peak_live_bytes: u64,
    peak_reserved_bytes: u64,
    reserved_bytes: u64,
    ns_per_call: f64,
}

pub fn main(args: &Args) -> Result<(), Failure> {
    if let Some(path) = &args.placements {
        files::keep_apart("--placements", path, "trace", &args.file)?;
        files::spare_snapshot("--placements", path)?;
    }
    if let Some(path) = &args.snapshot {
        files::keep_apart("--snapshot", path, "trace", &args.file)?;
        // Neither need exist yet.
        let place = |path: &PathBuf| {
            let folder = std::path::absolute(path).ok()?.parent()?.canonicalize().ok()?;
            Some(path.canonicalize().unwrap_or(folder.join(path.file_name()?)))
        };
        if args.placements.as_ref().is_some_and(|other| {
            other == path || place(other).is_some_and(|other| Some(other) == place(path))
        }) {
            return Err(Failure::BadInput("--snapshot and --placements name the same file".into()));
        }
    }
    let (trace, unit) = read(args)?;
    let device = open_device(args)
        .map_err(|error| Failure::BadInput(format!("cannot use the GPU: {error}")))?;
    let alloc = Allocator::new(&device);
    alloc.set_limit(args.limit);
    // Guard bytes would change the sizes, and so make them depend on the build.
    alloc.set_checks(graphpool::Checks::Audit);

    let name = text::path(&args.file);
    let progress = files::progress(format!("replaying {name}"));
    let recording = args.snapshot.as_ref().map(|path| Recording::start(path, &alloc, unit));
    let mut asked = Vec::with_capacity(trace.blocks.len());
    let mut outcome =
        run::run(&alloc, &trace, args.plan, &mut asked).map_err(|(line, error)| {
            let mut message = format!("{name}: {unit} {line}: {error}");
            if let Some(Err(Failure::BadInput(also))) =
                recording.as_ref().map(|recording| recording.write_failure(&asked))
            {
                _ = write!(message, "\nerror: {also}");
            }
            Failure::Finding(message)
        })?;
    if let Some((recording, snapshot)) = recording.zip(outcome.snapshot.take()) {
        recording.write(snapshot, &asked)?;
    }
    drop(progress);
    if let Some(path) = &args.placements {
        files::write(path, |out| write_placements(out, &trace, &outcome))?;
    }
    let summary = Summary {
        device: if device.is_host() { DeviceKind::Host } else { DeviceKind::Cuda },
        calls: outcome.calls,
        captures: outcome.stats.captures,
        peak_live_bytes: run::peak_live_bytes(&trace),
        peak_reserved_bytes: outcome.stats.peak_reserved_bytes,
        reserved_bytes: outcome.stats.reserved_bytes,
        ns_per_call: (outcome.time.as_nanos() as f64 / outcome.calls.max(1) as f64 * 10.0).round()
            / 10.0,
    };
    print(if args.json { serde_json::json!(summary).to_string() } else { table(&summary, &device) })
}

/// The calls to make, and what their numbers count.
fn read(args: &Args) -> Result<(Trace, &'static str), Failure> {
    let mut input = Input::open(&args.file)?;
    let name = input.name.clone();
    // If this fails, so does the read below, which reports it.
    let start = input.reader.fill_buf().unwrap_or_default();
    let start = start.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(start);
    // How a pickle, gzip, JSON and HTML begin, and no line of a trace does.
    if !matches!(start.trim_ascii_start(), [0x80 | 0x1F | b'{' | b'[' | b'<', ..]) {
        return match Trace::parse(&input.bytes()?) {
            Ok(trace) if trace.calls.is_empty() => {
                Err(Failure::BadInput(format!("{name}: the trace is empty")))
            }
            Ok(trace) => Ok((trace, "line")),
            Err(error) => Err(Failure::BadInput(format!("{name}: {error}"))),
        };
    }
    let snapshot = args.gpu.read(input)?;
    if snapshot.events.is_empty() {
        return Err(Failure::BadInput(format!("{name}: the snapshot has no history to replay")));
    }
    let _progress = files::progress(format!("analysing {name}"));
    let timeline = Timeline::of(&snapshot);
    for omission in timeline.omissions() {
        _ = writeln!(io::stderr(), "warning: {name}: {omission}");
    }
    Ok((history::trace(&snapshot, timeline), "event"))
}

fn open_device(args: &Args) -> graphpool::Result<Device> {
    let device = match args.device {
        Some(DeviceKind::Host) => Device::host(HostOptions::default()),
        Some(DeviceKind::Cuda) => Device::cuda(0)?,
        None => Device::open(0)?,
    };
    // A host device can be as large as the limit, so that a larger GPU's trace can be tried on it.
    Ok(match args.limit {
        Some(limit) if device.is_host() && limit > device.capacity() => {
            Device::host(HostOptions::default().capacity(limit))
        }
        _ => device,
    })
}

fn write_placements(file: &mut dyn Write, trace: &Trace, outcome: &Outcome) -> io::Result<()> {
    writeln!(file, "id,address,bytes")?;
    for (_, call) in &trace.calls {
        if let Call::Alloc { block, bytes, .. } = *call {
            writeln!(file, "{},{},{bytes}", trace.blocks[block], outcome.addresses[block])?;
        }
    }
    Ok(())
}

fn table(summary: &Summary, device: &Device) -> String {
    let Summary { calls, captures, peak_live_bytes: live, ns_per_call, .. } = *summary;
    let mut text = format!(
        "device         {}\ncalls          {calls}\ncaptures       {captures}",
        device.name()
    );
    let rows = [
        ("peak live", live),
        ("peak reserved", summary.peak_reserved_bytes),
        ("reserved", summary.reserved_bytes),
    ];
    for (row, (name, bytes)) in rows.into_iter().enumerate() {
        _ = write!(text, "\n{name:<15}{:.1} MiB", bytes as f64 / f64::from(1 << 20));
        if row > 0 && live > 0 {
            _ = write!(text, " ({:.3} times peak live)", bytes as f64 / live as f64);
        }
    }
    text + &format!("\ntime a call    {ns_per_call} ns, from cold")
}

/// Reads the value of `--limit`.
fn parse_bytes(text: &str) -> Result<u64, &'static str> {
    match text.trim().parse() {
        // `ByteSize` saturates, where a limit beyond 64 bits is surely a mistake.
        Ok(ByteSize(u64::MAX)) if text.trim() != u64::MAX.to_string() => {
            Err("the number is too large")
        }
        // A point can be a decimal mark or a thousands mark, so `1.500MiB` is not guessed at.
        Ok(ByteSize(bytes)) if !text.contains('.') => Ok(bytes),
        _ => Err("expected a whole number of bytes, or of a unit such as MiB, GiB or GB"),
    }
}

#[cfg(test)]
mod tests {
    use super::parse_bytes;

    #[test]
    fn a_size_is_exact_in_every_unit() {
        for (text, bytes) in [
            ("0", 0),
            ("8388607", 8_388_607),
            ("18446744073709551615", u64::MAX),
            ("3KiB", 3 << 10),
            ("8 mib", 8 << 20),
            (" 80GIB\r\n", 80 << 30),
            ("16777215\tTiB", 16_777_215 << 40),
            ("80GB", 80_000_000_000),
        ] {
            assert_eq!(parse_bytes(text), Ok(bytes), "{text:?}");
        }
    }

    #[test]
    fn a_bad_size_is_refused() {
        for text in ["", "GiB", "-1", "1.500MiB", "1,500MiB", "8 blocks"] {
            assert!(parse_bytes(text).unwrap_err().contains("a whole number"), "{text:?}");
        }
        for text in ["18446744073709551616", "16777216TiB"] {
            assert_eq!(parse_bytes(text), Err("the number is too large"));
        }
    }
}
