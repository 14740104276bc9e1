//! `graphpool view`: one HTML file that holds its own data, styles and script.

mod blocks;
mod data;
mod samples;
mod spans;
mod tables;

use std::path::PathBuf;

use crate::files::{self, Gpu, Input};
use crate::{Failure, text};
use data::Device;

const PAGE: &str = include_str!("page.html");
const STYLE: &str = include_str!("page.css");
const SCRIPT: &str = concat!(
    include_str!("helpers.js"),
    include_str!("device.js"),
    include_str!("page.js"),
    include_str!("panels.js"),
    include_str!("timeline.js"),
    include_str!("pools.js")
);

#[derive(clap::Args)]
pub struct Args {
    /// A pickle or JSON, from graphpool or PyTorch
    snapshot: PathBuf,
    /// Where to write the page
    #[arg(short, long, value_name = "OUT.html")]
    output: PathBuf,
    #[command(flatten)]
    gpu: Gpu,
}

#[derive(serde::Serialize)]
struct Page {
    file: String,
    devices: Vec<Device>,
    /// The position of the one that the page opens on.
    first: Option<usize>,
}

pub fn main(args: &Args) -> Result<(), Failure> {
    files::keep_apart("--output", &args.output, "snapshot", &args.snapshot)?;
    // `view -o rank*.pickle` makes one dump the output, and the other the input.
    files::spare_snapshot("--output", &args.output)?;
    let snapshots = args.gpu.read_all(Input::open(&args.snapshot)?)?;
    let name = text::path(&args.snapshot);
    let _progress = files::progress(format!("drawing {name}"));
    let devices: Vec<_> = snapshots.into_iter().map(|snapshot| Device::of(&snapshot)).collect();
    let first = (0..devices.len()).rev().max_by_key(|&index| devices[index].interest());
    // With no `<` in it, nothing in the data can end its element or open another.
    let data = text::json(&Page { file: name, devices, first }).replace('<', "\\u003c");
    files::write(&args.output, |out| {
        write!(out, "{PAGE}<style>\n{STYLE}</style>\n")?;
        writeln!(out, r#"<script id="data" type="application/json">{data}</script>"#)?;
        writeln!(out, "<script type=\"module\">\n{SCRIPT}\nstart();\n</script>")
    })
}
