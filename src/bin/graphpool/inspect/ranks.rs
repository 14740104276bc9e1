//! Several reports side by side: ranks should be alike, so this shows where they are not.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::iter::once;

use super::prose;
use super::report::Report;
use crate::text::{self, bytes};

pub fn side_by_side(reports: &[&Report], top: usize) -> String {
    // A shell puts rank 10 before rank 2.
    let mut reports = reports.to_vec();
    reports.sort_by_key(|report| report.rank);
    let head = ["#", "allocated", "reserved", "peak live", "events", "snapshot"];
    let rows = reports.iter().enumerate().map(|(number, report)| {
        let sizes = [report.allocated_bytes, report.reserved_bytes, report.peak.live_bytes];
        let mut name = format!("{}: {}", report.file, report.identity);
        if !report.missing.is_empty() {
            name += &format!("; history: {}", report.missing.join("; "));
        }
        let rest = [report.events.to_string(), name];
        once(format!("#{number}")).chain(sizes.map(bytes)).chain(rest).collect()
    });
    let totals = text::table("<>>>><", once(head.map(String::from).to_vec()).chain(rows));
    let mut parts = vec![totals, differences(&reports, top)];
    for (number, report) in reports.iter().enumerate() {
        parts.extend(
            report.pinned_host_memory.iter().map(|sentence| format!("#{number}: {sentence}")),
        );
        parts.extend(report.findings.iter().map(|it| format!("#{number}: {}", prose::finding(it))));
    }
    parts.join("\n\n")
}

/// The call sites whose live bytes differ most. This reads the same for two ranks or a thousand.
fn differences(reports: &[&Report], top: usize) -> String {
    let origins: BTreeSet<_> = reports.iter().flat_map(|report| report.by_origin.keys()).collect();
    let mut spreads = Vec::new();
    for origin in origins {
        let held = reports.iter().map(|report| report.by_origin.get(origin).copied().unwrap_or(0));
        let mut held: Vec<_> = held.zip(0usize..).collect();
        held.sort_unstable();
        let [least, median, most] = [0, (held.len() - 1) / 2, held.len() - 1].map(|at| held[at]);
        if least.0 < most.0 {
            spreads.push((least, median.0, most, origin));
        }
    }
    if spreads.is_empty() {
        return "each call site holds the same in all of them".to_owned();
    }
    spreads.sort_by_key(|(least, _, most, _)| Reverse(most.0 - least.0));
    let rows = spreads.into_iter().take(top).map(|(least, median, most, origin)| {
        let [least, most] =
            [least, most].map(|(held, number)| format!("{} #{number}", bytes(held)));
        vec![least, bytes(median), most, origin.pool.clone(), origin.to_string()]
    });
    let head = ["least", "median", "most", "pool", "call site"].map(String::from).to_vec();
    format!("where they differ:\n{}", text::table(">>><<", once(head).chain(rows)))
}
