//! One report, for people: first what is wrong, and then the figures.

use super::findings::Finding;
use super::report::{Holders, Pool, Report, State};
use crate::text::{self, Bytes, count, percent};

/// How many frames are shown from each end of the way to the blamed line.
const FRAMES: usize = 4;

pub fn report(report: &Report) -> String {
    let mut head = format!(
        "{}: {}\n{} allocated, {} reserved in {}; {}",
        report.file,
        report.identity,
        Bytes(report.allocated_bytes),
        Bytes(report.reserved_bytes),
        count(report.segments, "segment"),
        count(report.events, "event"),
    );
    if report.sleeping_bytes > 0 {
        head += &format!(
            "\n{} of that is asleep, and takes no device memory",
            Bytes(report.sleeping_bytes)
        );
    }
    head.extend(report.pinned_host_memory.iter().map(|sentence| format!("\n{sentence}")));
    if !report.missing.is_empty() {
        head += &format!("\nhistory: {}", report.missing.join("; "));
    }
    let mut parts = vec![head];
    parts.extend(report.findings.iter().map(finding));
    parts.extend(report.pools.iter().map(pool));
    let failure = report.out_of_memory.as_ref().filter(|failure| !failure.is_current);
    parts.extend(failure.map(|failure| state("at the failure", &failure.state)));
    if report.has_history_of_blocks {
        let Report { peak, .. } = report;
        let requested: u64 = report.pools.iter().map(|pool| pool.requested_bytes).sum();
        parts.push(match peak.live_bytes > requested {
            true => state("at the peak", peak),
            false => format!("the peak is what is live now: {}", Bytes(peak.live_bytes)),
        });
    }
    parts.join("\n\n")
}

pub fn finding(finding: &Finding) -> String {
    let mut lines = vec![finding.summary.clone()];
    lines.extend(finding.details.iter().map(|detail| format!("  {detail}")));
    if let Some(holder) = &finding.holder {
        // The innermost frames say what the memory is for, and the blamed line's callers say why.
        let line = holder.stack.iter().position(|frame| *frame == holder.origin.site).unwrap_or(0);
        for (depth, frame) in holder.stack.iter().enumerate().take(line + FRAMES) {
            if depth < FRAMES || depth >= line {
                lines.push(format!("    {} {frame}", if depth == line { '>' } else { ' ' }));
            } else if depth == FRAMES {
                lines.push("      ...".to_owned());
            }
        }
    }
    lines.push(format!("help: {}", finding.help));
    lines.join("\n")
}

fn pool(pool: &Pool) -> String {
    let mut text = format!(
        "{}pool {}: {} allocated of {}",
        if pool.private { "graph " } else { "" },
        pool.name,
        Bytes(pool.allocated_bytes),
        Bytes(pool.reserved_bytes),
    );
    if pool.sleeping_bytes > 0 {
        text += &format!(", with {} asleep", Bytes(pool.sleeping_bytes));
    }
    text += &holders(&pool.live, false);
    for (bytes, state) in [
        (pool.allocated_bytes - pool.requested_bytes, "lost to rounding"),
        (pool.pending_bytes, "freed, and waiting for a stream or a pin"),
        (pool.graph_held_bytes, "free, and held by graphs"),
    ] {
        if bytes > 0 {
            text += &format!("\n  {} {state}", Bytes(bytes));
        }
    }
    if pool.free_bytes > 0 {
        text += &format!(
            "\n  {} free in {}; the largest is {} ({} fragmented)",
            Bytes(pool.free_bytes),
            count(pool.free_blocks, "piece"),
            Bytes(pool.largest_free_bytes),
            percent(pool.free_bytes - pool.largest_free_bytes, pool.free_bytes),
        );
    }
    text
}

fn state(title: &str, state: &State) -> String {
    let (live, reserved) = (Bytes(state.live_bytes), Bytes(state.reserved_bytes));
    let when = count(state.event.into(), "event");
    format!("{title}, after {when}: {live} live of {reserved}{}", holders(&state.live, true))
}

/// A table that starts with a line break, or nothing.
fn holders(live: &Holders, with_pools: bool) -> String {
    let mut rows = Vec::new();
    for row in &live.holders {
        let pool = if with_pools { format!("pool {}: ", row.origin.pool) } else { String::new() };
        let note = row.note.as_ref().map_or(String::new(), |note| format!(" [{note}]"));
        let origin = format!("{pool}{}{note}", row.origin);
        rows.push(vec![text::bytes(row.bytes), count(row.blocks, "block"), origin]);
    }
    if live.other_holders > 0 {
        let others = count(live.other_holders, "other call site");
        rows.push(vec![text::bytes(live.other_bytes), String::new(), others]);
    }
    if rows.is_empty() { String::new() } else { format!("\n{}", text::table("><<", rows)) }
}
