//! `graphpool inspect`: what holds the memory, and what went wrong.

mod findings;
mod prose;
mod ranks;
mod report;

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::analysis::Timeline;
use crate::files::{self, Gpu, Input};
use crate::{Failure, print};
pub use findings::Finding;
pub use report::Report;

#[derive(clap::Args)]
pub struct Args {
    /// Pickles or JSON, from graphpool or PyTorch. Several are shown side by side
    #[arg(required = true, value_name = "SNAPSHOT")]
    files: Vec<PathBuf>,
    /// How many call sites to give in each list
    #[arg(long, value_name = "N", default_value_t = 10)]
    top: usize,
    #[command(flatten)]
    gpu: Gpu,
    /// Print the result as JSON: an object, or for several files a list of them
    #[arg(long)]
    json: bool,
}

pub fn main(args: &Args) -> Result<(), Failure> {
    // Only the reports are kept, so many ranks need no more memory than one.
    let mut by_file = Vec::new();
    for path in &args.files {
        let input = Input::open(path)?;
        let name = input.name.clone();
        let snapshots = args.gpu.read_all(input)?;
        let _progress = files::progress(format!("analysing {name}"));
        let reports = snapshots
            .iter()
            .map(|snapshot| Report::of(&name, snapshot, &Timeline::of(snapshot), args.top));
        by_file.push(reports.collect::<Vec<_>>());
    }
    let reports: Vec<_> = by_file.iter().flatten().collect();
    match (args.json, &by_file[..], &reports[..]) {
        (true, [file], _) => print(to_json(file)),
        (true, ..) => print(by_file.iter().map(|file| to_json(file)).collect::<Value>()),
        (false, _, [report]) => print(prose::report(report)),
        (false, ..) => print(ranks::side_by_side(&reports, args.top)),
    }?;
    let is_clean = reports.iter().all(|report| report.findings.is_empty());
    if is_clean { Ok(()) } else { Err(Failure::Reported) }
}

/// One file's reports. The promised keys are there however many devices it has.
fn to_json(devices: &[Report]) -> Value {
    if let [only] = devices {
        return json!(only);
    }
    let sum = |of: fn(&Report) -> u64| devices.iter().map(of).fold(0, u64::saturating_add);
    json!({
        "file": devices.first().map(|report| &report.file),
        "reserved_bytes": sum(|report| report.reserved_bytes),
        "allocated_bytes": sum(|report| report.allocated_bytes),
        "segments": sum(|report| report.segments),
        "events": sum(|report| report.events),
        "pinned_host_bytes": devices.first().map(|report| report.pinned_host_bytes),
        "pools": devices.iter().flat_map(|report| &report.pools).collect::<Vec<_>>(),
        "findings": devices.iter().flat_map(|report| &report.findings).collect::<Vec<_>>(),
        "devices": devices,
    })
}
