//! `graphpool diff`: what grew between two snapshots.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::analysis::{self, Origin, Sites, Timeline};
use crate::files::{self, Gpu, Input};
use crate::text::{self, Bytes, count};
use crate::{Failure, print};

#[derive(clap::Args)]
pub struct Args {
    /// The earlier snapshot
    old: PathBuf,
    /// The later one
    new: PathBuf,
    /// How many call sites to list, of those that grew and of those that shrank
    #[arg(long, value_name = "N", default_value_t = 10)]
    top: usize,
    #[command(flatten)]
    gpu: Gpu,
    /// Print the result as JSON, with every call site that changed
    #[arg(long)]
    json: bool,
}

/// A figure in the old snapshot and in the new.
#[derive(Clone, Copy, Default, Serialize)]
struct Change {
    old: u64,
    new: u64,
    change: i128,
}

/// Scripts depend on these names.
#[derive(Serialize)]
struct Diff {
    reserved_bytes: Change,
    allocated_bytes: Change,
    pools: Vec<PoolChange>,
    /// From the one that grew most to the one that shrank most.
    sites: Vec<SiteChange>,
}

#[derive(Serialize)]
struct PoolChange {
    name: String,
    reserved_bytes: Change,
}

#[derive(Serialize)]
struct SiteChange {
    #[serde(flatten)]
    origin: Origin,
    bytes: Change,
    blocks: Change,
}

/// Both snapshots' figures. Addresses and ids mean nothing across runs, so names are the keys.
#[derive(Default)]
struct Tally {
    reserved: Change,
    allocated: Change,
    pools: BTreeMap<String, Change>,
    sites: BTreeMap<Origin, (Change, Change)>,
}

pub fn main(args: &Args) -> Result<(), Failure> {
    let mut tally = Tally::default();
    tally.add(&args.old, &args.gpu, Change::add_old)?;
    tally.add(&args.new, &args.gpu, Change::add_new)?;
    let pools = tally.pools.into_iter();
    let mut sites: Vec<_> = (tally.sites.into_iter())
        .filter(|(_, (bytes, blocks))| bytes.change != 0 || blocks.change != 0)
        .map(|(origin, (bytes, blocks))| SiteChange { origin, bytes, blocks })
        .collect();
    sites.sort_by_key(|site| Reverse(site.bytes.change));
    let diff = Diff {
        reserved_bytes: tally.reserved,
        allocated_bytes: tally.allocated,
        pools: pools.map(|(name, reserved_bytes)| PoolChange { name, reserved_bytes }).collect(),
        sites,
    };
    print(if args.json { text::json(&diff) } else { diff.text(args.top) })
}

impl Tally {
    fn add(&mut self, path: &Path, gpu: &Gpu, add: fn(&mut Change, u64)) -> Result<(), Failure> {
        let snapshot = gpu.read(Input::open(path)?)?;
        let _progress = files::progress(format!("analysing {}", text::path(path)));
        add(&mut self.reserved, analysis::reserved_bytes(&snapshot));
        add(&mut self.allocated, analysis::allocated_bytes(&snapshot));
        for segment in &snapshot.segments {
            let name = analysis::pool_name(&snapshot, Some(segment.pool));
            add(self.pools.entry(name).or_default(), segment.size);
        }
        let (timeline, mut sites) = (Timeline::of(&snapshot), Sites::new(&snapshot.stacks));
        for holder in analysis::holders(&timeline, &mut sites, timeline.end()) {
            let (bytes, blocks) = self.sites.entry(holder.origin(&snapshot, &sites)).or_default();
            add(bytes, holder.bytes);
            add(blocks, holder.blocks);
        }
        Ok(())
    }
}

impl Diff {
    fn text(&self, top: usize) -> String {
        let totals = [("allocated", self.allocated_bytes), ("reserved", self.reserved_bytes)];
        let pools = self.pools.iter().filter(|pool| pool.reserved_bytes.change != 0);
        let rows = (totals.map(|(name, bytes)| (name.to_owned(), bytes)).into_iter())
            .chain(pools.map(|pool| (format!("  in pool {}", pool.name), pool.reserved_bytes)))
            .map(|(name, of)| vec![name, text::bytes(of.old), text::bytes(of.new), of.bytes()]);
        let head = ["", "old", "new", "change"].map(String::from).to_vec();
        let mut parts = vec![text::table("<>>>", std::iter::once(head).chain(rows))];

        let (grew, mut shrank): (Vec<_>, Vec<_>) =
            self.sites.iter().partition(|site| site.bytes.change >= 0);
        shrank.reverse();
        for (title, sites) in [("grew", grew), ("shrank", shrank)] {
            let rows = sites.iter().take(top).map(|SiteChange { origin, bytes, blocks }| {
                let blocks = format!("{} -> {}", blocks.old, count(blocks.new, "block"));
                vec![bytes.bytes(), blocks, origin.pool.clone(), origin.to_string()]
            });
            let more = match sites.len().saturating_sub(top) {
                0 => String::new(),
                more => format!("\n  and {}", count(more as u64, "more call site")),
            };
            if !sites.is_empty() {
                parts.push(format!("{title}:\n{}{more}", text::table("><<<", rows)));
            }
        }
        if self.sites.is_empty() {
            parts.push("no call site holds more or less than before".to_owned());
        }
        parts.join("\n\n")
    }
}

impl Change {
    fn add_old(&mut self, more: u64) {
        self.old += more;
        self.change -= i128::from(more);
    }

    fn add_new(&mut self, more: u64) {
        self.new += more;
        self.change += i128::from(more);
    }

    fn bytes(self) -> String {
        format!("{}{}", if self.change < 0 { '-' } else { '+' }, Bytes(self.old.abs_diff(self.new)))
    }
}
