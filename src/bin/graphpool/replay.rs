//! `graphpool replay`: its arguments, files and output.

use std::fmt::Write as _;
use std::fs;
use std::io::Write as _;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use clap::ValueEnum;
use graphpool::trace::{Call, Trace};
use graphpool::{Allocator, Device, HostOptions};
use serde::Serialize;

use crate::Failure;
use crate::run::{self, Outcome};

#[derive(clap::Args)]
pub struct Args {
    /// A text trace: `alloc ID BYTES STREAM`, `free ID`, `capture POOL` and `end`, one a line
    file: PathBuf,
    /// Where to run [default: cuda if there is a GPU, else host]
    #[arg(long, ignore_case = true)]
    device: Option<DeviceKind>,
    /// Reserve at most this much: a number of bytes, or of KiB, MiB, GiB or TiB
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes)]
    limit: Option<u64>,
    /// Write each block's address to a CSV file
    #[arg(long, value_name = "OUT.csv")]
    placements: Option<PathBuf>,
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

pub fn main(args: &Args) -> Result<String, Failure> {
    let trace = read_trace(&args.file)?;
    if let Some(path) = &args.placements
        && is_same_file(path, &args.file)
    {
        return Err(Failure::BadInput(format!(
            "--placements would overwrite the trace {}",
            path.display()
        )));
    }
    let device = open_device(args)
        .map_err(|error| Failure::BadInput(format!("cannot use the GPU: {error}")))?;
    let alloc = Allocator::new(&device);
    alloc.set_limit(args.limit);
    // Guard bytes would change the sizes, and so make them depend on the build.
    alloc.set_checks(graphpool::Checks::Audit);

    let outcome = run::run(&alloc, &trace).map_err(|(line, error)| {
        Failure::Finding(format!("{}: line {line}: {error}", args.file.display()))
    })?;
    if let Some(path) = &args.placements {
        write_placements(path, &trace, &outcome).map_err(|error| {
            Failure::BadInput(format!("cannot write {}: {error}", path.display()))
        })?;
    }
    let summary = Summary {
        device: if device.is_host() { DeviceKind::Host } else { DeviceKind::Cuda },
        calls: outcome.calls,
        captures: outcome.stats.captures,
        peak_live_bytes: outcome.stats.peak_requested_bytes,
        peak_reserved_bytes: outcome.stats.peak_reserved_bytes,
        reserved_bytes: outcome.stats.reserved_bytes,
        ns_per_call: (outcome.time.as_nanos() as f64 / outcome.calls.max(1) as f64 * 10.0).round()
            / 10.0,
    };
    Ok(if args.json { serde_json::json!(summary).to_string() } else { table(&summary, &device) })
}

fn read_trace(path: &Path) -> Result<Trace, Failure> {
    let name = path.display();
    let bytes = fs::read(path)
        .map_err(|error| Failure::BadInput(format!("cannot read {name}: {error}")))?;
    Trace::parse(&bytes).map_err(|error| Failure::BadInput(format!("{name}: {error}")))
}

fn is_same_file(a: &Path, b: &Path) -> bool {
    let identity = |path: &Path| {
        fs::metadata(path).ok().filter(|file| file.is_file()).map(|file| (file.dev(), file.ino()))
    };
    identity(a).is_some_and(|a| Some(a) == identity(b))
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

fn write_placements(path: &Path, trace: &Trace, outcome: &Outcome) -> std::io::Result<()> {
    let mut file = std::io::BufWriter::new(fs::File::create(path)?);
    writeln!(file, "id,address,bytes")?;
    for (_, call) in &trace.calls {
        if let Call::Alloc { block, bytes, .. } = *call {
            writeln!(file, "{},{},{bytes}", trace.blocks[block], outcome.addresses[block])?;
        }
    }
    file.flush()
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

fn parse_bytes(text: &str) -> Result<u64, String> {
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let power = ["", "kib", "mib", "gib", "tib"]
        .iter()
        .position(|name| unit.trim().eq_ignore_ascii_case(name));
    let Some(power) = power.filter(|_| !number.is_empty()) else {
        return Err("expected a whole number of bytes, or of KiB, MiB, GiB or TiB".to_owned());
    };
    let bytes = number.parse().ok().and_then(|number: u64| number.checked_mul(1 << (10 * power)));
    bytes.ok_or_else(|| "the number is too large".to_owned())
}
