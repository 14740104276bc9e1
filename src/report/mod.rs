//! What errors and checks report, as plain data with a text for people.

mod audit;
mod block;
mod corruption;
mod divergence;
mod dropped;
mod estimate;
mod frame;
mod leak;
mod out_of_memory;
mod overwritten;
mod retained;
mod work;

use std::fmt;
use std::panic::Location;

pub use audit::{Audit, Coverage, Finding, Pinned, Problem, Severity, UnreadNode, Upload};
pub use block::BlockInfo;
use block::list_blocks;
pub use corruption::{Corruption, Fault, FaultKind};
pub use divergence::{Departure, Divergence};
pub use dropped::{Dropped, Use};
pub use estimate::{Estimate, Share};
pub use frame::Frame;
pub use leak::{LeakReport, Stray};
pub use out_of_memory::{Holder, Hole, OutOfMemory};
pub use overwritten::{Overwritten, Run};
pub use retained::{GraphInfo, HeldPool, Hold, Origin, Retained, Survivor};
pub use work::Work;

/// The text of a report lists this many entries of each kind.
const SHOWN: usize = 10;

/// Displays a byte count as reports do, in the largest binary unit that it fills.
#[derive(Clone, Copy, Debug)]
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
        match self.0.max(1).ilog2() / 10 {
            0 => write!(f, "{} B", self.0),
            unit => write!(
                f,
                "{:.1} {}",
                self.0 as f64 / (1u64 << (10 * unit)) as f64,
                UNITS[unit as usize]
            ),
        }
    }
}

/// A graph's name in quotes, which it has already if it is that of a string key.
struct Quoted<'a>(&'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bare = self.0.strip_prefix('"').and_then(|name| name.strip_suffix('"'));
        write!(f, "{:?}", bare.unwrap_or(self.0))
    }
}

/// The file of `site` within our own `src/`, if it is there.
pub(crate) fn own_source<'a>(site: &'a Location<'_>) -> Option<&'a str> {
    site.file().strip_prefix(file!().strip_suffix("report/mod.rs")?)
}

/// What `site` is part of, if it is a line of ours that stands for all its callers.
fn gateway(site: &Location<'_>) -> Option<&'static str> {
    let source = own_source(site)?;
    let gateways = [("interop/capi/", "the C ABI"), ("interop/hook/", "the hook")];
    gateways.into_iter().find(|(folder, _)| source.starts_with(folder)).map(|(_, name)| name)
}

/// What follows "allocated" in a report, which never blames a line of graphpool's own.
pub(crate) fn place(site: &Location<'_>) -> String {
    let here = || format!("at {}:{}", site.file(), site.line());
    gateway(site).map_or_else(here, |gateway| format!("through {gateway}"))
}

/// `one` for a count of one, and otherwise `many`.
fn agree(count: usize, one: &'static str, many: &'static str) -> &'static str {
    if count == 1 { one } else { many }
}

fn list(f: &mut fmt::Formatter<'_>, entries: &[impl fmt::Display]) -> fmt::Result {
    entries.iter().take(SHOWN).try_for_each(|entry| write!(f, "\n  {entry}"))?;
    match entries.len().saturating_sub(SHOWN) {
        0 => Ok(()),
        rest => write!(f, "\n  and {rest} more"),
    }
}
