//! The rules that turn figures into a diagnosis.

use serde::Serialize;

use super::report::{Certainty, OutOfMemory, Pool, Row};
use crate::text::{Bytes, count, percent};

/// Neither graphpool nor PyTorch reserves memory in smaller steps.
const GRANULE: u64 = 2 << 20;

/// An allocator rounds its segments up, and the driver keeps a little for itself. With this much more than a
/// request, a device is not full.
const HEADROOM: u64 = 64 << 20;

/// Something that is wrong, as a headline, its evidence and what to do.
#[derive(Serialize)]
pub struct Finding {
    pub kind: &'static str,
    pub cause: Cause,
    pub summary: String,
    pub details: Vec<String>,
    /// The blocks to blame.
    pub holder: Option<Row>,
    pub help: &'static str,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    RequestTooLarge,
    OtherUsers,
    ProcessLimit,
    Unknown,
    LiveBlocks,
    PendingFrees,
    Graphs,
    Fragmentation,
    Workspace,
}

/// Libraries such as cuBLAS make a workspace on first use and keep it for good. If that first use is
/// in a capture, the graph's pool can never be released. `holder` is live in such a pool, and was
/// allocated through the functions in `callees`. Their files say nothing: many containers keep all
/// their code under `/workspace`.
pub fn workspace(holder: Row, mut callees: impl Iterator<Item = String>) -> Option<Finding> {
    callees.any(|name| name.to_ascii_lowercase().contains("workspace")).then(|| Finding {
        kind: "workspace_in_graph_pool",
        cause: Cause::Workspace,
        summary: format!(
            "a library's workspace of {} is live in graph pool {}",
            Bytes(holder.bytes),
            holder.origin.pool
        ),
        details: vec!["the library keeps it after the graph is gone, and so the pool stays".into()],
        holder: Some(holder),
        help: "run the same calls once on the capture's stream before capturing",
    })
}

/// Why a request failed.
pub fn shortage(failure: &OutOfMemory, pools: &[Pool]) -> Finding {
    let (request, state) = (failure.request_bytes, &failure.state);
    let (live, reserved) = (state.live_bytes, state.reserved_bytes);
    let mut details = vec![format!(
        "{} was reserved, and {} of it ({}) was live",
        Bytes(reserved),
        Bytes(live),
        percent(live, reserved)
    )];
    let rounding = failure.occupied_bytes.saturating_sub(live);
    if rounding > reserved / 10 {
        details.push(format!("the live blocks lost {} more to rounding", Bytes(rounding)));
    }
    details.extend(ceiling(failure));
    if failure.hidden_by_capture {
        details.push("a capture in progress kept idle memory from being released".into());
    }
    let (cause, reason) = cause(failure, pools);
    details.extend(reason);
    let holder = state.live.holders.first().filter(|_| cause == Cause::LiveBlocks).cloned();
    details.extend(holder.iter().map(|holder| share(holder, failure)));
    let help = match cause {
        Cause::RequestTooLarge => "ask for less at a time",
        Cause::ProcessLimit => {
            "raise the limit, such as `set_per_process_memory_fraction`, or ask for less at a time"
        }
        Cause::Unknown => "take a snapshot at the failure, or record every action",
        Cause::OtherUsers => "look for other processes and libraries that use this device",
        Cause::PendingFrees => "let other streams catch up, or drop the graphs that pin blocks",
        Cause::Graphs => "let graphs share a pool, or drop those that are not needed",
        Cause::Fragmentation => "allocate long-lived blocks first, or use expandable segments",
        Cause::LiveBlocks if rounding > live => "free these blocks sooner, or pack them together",
        Cause::LiveBlocks | Cause::Workspace => "free these blocks sooner, or make them smaller",
    };
    let pool = failure.pool.as_ref().map_or(String::new(), |pool| format!(" of pool {pool}"));
    let summary = format!("out of memory: {} asked for {}{pool}", failure.site, Bytes(request));
    Finding { kind: "out_of_memory", cause, summary, details, holder, help }
}

/// What kept the allocator from reserving more.
fn ceiling(failure: &OutOfMemory) -> Option<String> {
    let needed = failure.state.reserved_bytes.saturating_add(to_reserve(failure.request_bytes));
    Some(match (failure.limit_bytes, failure.device_free_bytes) {
        (Some(limit), _) if limit < needed => format!("the limit is {}", Bytes(limit)),
        (_, Some(free)) if had_room(failure) => {
            format!("the device had {} free, so a limit on this process was reached", Bytes(free))
        }
        (_, free) => format!("the device had {} free", Bytes(free?)),
    })
}

/// Whether the device could have served the request, so that some limit must have refused it.
fn had_room(failure: &OutOfMemory) -> bool {
    failure
        .device_free_bytes
        .is_some_and(|free| free.saturating_sub(HEADROOM) > failure.request_bytes)
}

/// The least that has to be reserved to hold `request`.
fn to_reserve(request: u64) -> u64 {
    request.div_ceil(GRANULE).saturating_mul(GRANULE)
}

fn cause(failure: &OutOfMemory, pools: &[Pool]) -> (Cause, Option<String>) {
    let (request, reserved) = (failure.request_bytes, failure.state.reserved_bytes);
    let idle = reserved.saturating_sub(failure.occupied_bytes);
    let reachable = failure.device_free_bytes.map(|free| free.saturating_add(reserved));
    let outside = failure.capacity_bytes.zip(reachable).map(|(all, ours)| all.saturating_sub(ours));
    let most = failure.limit_bytes.into_iter().chain(reachable).min();
    let lacking = request.saturating_sub(most.map_or(0, |most| most.saturating_sub(reserved)));

    if let Some(outside) = outside.filter(|&outside| outside > reserved.max(request))
        && most == reachable
    {
        let reason = format!("{} of the device was in use outside this allocator", Bytes(outside));
        return (Cause::OtherUsers, Some(reason));
    }
    if let Some(most) = most.filter(|&most| to_reserve(request) > most) {
        let mut reason = format!("even with nothing live, only {} could be had", Bytes(most));
        if request <= most {
            reason += &format!(", in steps of {} or more", Bytes(GRANULE));
        }
        return (Cause::RequestTooLarge, Some(reason));
    }
    if reserved == 0 && failure.state.live_bytes == 0 {
        return (Cause::RequestTooLarge, None);
    }
    // Perfect packing would not have helped, or would only have put the failure off a little.
    let is_packed = idle < lacking || idle < reserved / 4;
    // PyTorch's files do not give its limit, which lies less than a request above what is reserved.
    if failure.limit_bytes.is_none()
        && had_room(failure)
        && idle < request
        && (request > reserved || !is_packed)
    {
        let reason =
            format!("the request is more than the {} that was reserved and not live", Bytes(idle));
        return (Cause::ProcessLimit, Some(reason));
    }
    let is_sure = match failure.certainty {
        Certainty::Exact => true,
        Certainty::AtMost => !is_packed,
        Certainty::AtLeast => idle < reserved / 4,
        Certainty::Unknown => false,
    };
    if !is_sure {
        return (
            Cause::Unknown,
            Some("the history has skipped events, so those figures may be wrong".into()),
        );
    }
    if is_packed {
        return (Cause::LiveBlocks, None);
    }
    if !failure.is_current {
        let reason =
            format!("{} was reserved and not live, but no piece of it served", Bytes(idle));
        return (Cause::Fragmentation, Some(reason));
    }
    let (mut pending, mut graphs, mut free, mut largest) = (0, 0, 0, 0);
    for pool in pools {
        pending += pool.pending_bytes;
        graphs += pool.graph_held_bytes;
        if pool.private && Some(pool.id) != failure.pool_id {
            graphs += pool.free_bytes;
        } else {
            free += pool.free_bytes;
            largest = pool.largest_free_bytes.max(largest);
        }
    }
    let (cause, bytes, state) = [
        (Cause::PendingFrees, pending, "freed but still held by streams or pins".to_owned()),
        (Cause::Graphs, graphs, "free but kept for graphs".to_owned()),
        (Cause::Fragmentation, free, format!("free, in pieces of at most {}", Bytes(largest))),
    ]
    .into_iter()
    .reduce(|a, b| if a.1 > b.1 { a } else { b })
    .expect("there are three");
    let is_elsewhere = cause == Cause::Fragmentation && largest >= to_reserve(request);
    let elsewhere = if is_elsewhere {
        ", and the pieces that would do were kept for another stream or size"
    } else {
        ""
    };
    (cause, Some(format!("{} was {state}{elsewhere}", Bytes(bytes))))
}

/// How much of what is live a holder has, and whether it looks like a hoard.
fn share(holder: &Row, failure: &OutOfMemory) -> String {
    let state = &failure.state;
    let Row { origin, bytes, blocks, largest_bytes: largest, .. } = holder;
    let mut text =
        format!("{} held {} of what was live: ", origin.site, percent(*bytes, state.live_bytes));
    text += &format!("{} in {}", Bytes(*bytes), count(*blocks, "block"));
    if *blocks > 1 && largest.checked_mul(*blocks) == Some(*bytes) {
        text += &format!(" of {}", Bytes(*largest));
    }
    if *blocks > 1
        && holder.freed_blocks == 0
        && state.event > 1
        && failure.certainty == Certainty::Exact
    {
        text += ", and had freed none";
    }
    text
}
