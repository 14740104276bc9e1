//! `graphpool view`: one HTML file that holds its own data, styles and script.

mod data;
mod samples;
mod spans;

use std::path::PathBuf;

use crate::files::{self, Gpu, Input};
use crate::{Failure, text};

const PAGE: &str = include_str!("page.html");
const STYLE: &str = include_str!("page.css");
const SCRIPT: &str =
    concat!(include_str!("page.js"), include_str!("timeline.js"), include_str!("pools.js"));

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

pub fn main(args: &Args) -> Result<(), Failure> {
    files::keep_apart("--output", &args.output, "snapshot", &args.snapshot)?;
    // `view -o rank*.pickle` makes one dump the output, and the other the input.
    files::spare_snapshot("--output", &args.output)?;
    let snapshot = args.gpu.read(Input::open(&args.snapshot)?)?;
    let name = text::path(&args.snapshot);
    let _progress = files::progress(format!("drawing {name}"));
    // With no `<` in it, nothing in the data can end its element or open another.
    let data = text::json(&data::Page::of(name, &snapshot)).replace('<', "\\u003c");
    files::write(&args.output, |out| {
        write!(out, "{PAGE}<style>\n{STYLE}</style>\n")?;
        writeln!(out, r#"<script id="data" type="application/json">{data}</script>"#)?;
        writeln!(out, "<script type=\"module\">\n{SCRIPT}\nstart();\n</script>")
    })
}
