//! `graphpool replay`.

use std::fs;

use graphpool::snapshot::{Action, BlockState, Snapshot, StackId};
use serde_json::json;

use crate::{Run, alloc, file, free, graphpool, sample, segment};

impl Run {
    fn placements(&self) -> Vec<Vec<u64>> {
        let csv = self.file("out.csv");
        let rows = csv.strip_prefix("id,address,bytes\n").unwrap().lines();
        rows.map(|row| row.split(',').map(|field| field.parse().unwrap()).collect()).collect()
    }
}

/// Saves `trace` as `in.trace`, and runs `graphpool replay` with `arguments` beside it.
fn replay(trace: &str, arguments: &str) -> Run {
    graphpool(&format!("replay {arguments}"), &[("in.trace", trace.into())])
}

#[test]
fn every_recorded_trace_replays_with_the_recorded_peak() {
    let peers = fs::read_to_string("benches/traces/peers.tsv").unwrap();
    let rows: Vec<Vec<_>> = peers.lines().skip(1).map(|row| row.split('\t').collect()).collect();
    assert_eq!(rows.len(), 7);
    for row in rows {
        let trace = fs::read_to_string(format!("benches/traces/{}.trace", row[0])).unwrap();
        let json = replay(&trace, "in.trace --device host --json").json();
        assert_eq!([json["captures"].to_string(), json["peak_live_bytes"].to_string()], row[1..3]);
        assert_eq!(json["calls"], trace.matches("alloc ").count() + trace.matches("free ").count());
        assert!(json["peak_reserved_bytes"].as_u64() >= json["peak_live_bytes"].as_u64());
    }
}

#[test]
fn a_plan_counts_only_the_real_calls_and_keeps_outputs_out_of_scratch() {
    // Block 0 is freed by a later capture, which also forks.
    let trace = "capture 0\nalloc 0 4194304 0\nalloc 1 2097152 0\nalloc 2 2097152 0\nfree 1\nalloc 3 4194304 0\nfree 2\nfree 3\nend\n\
        capture 0\nalloc 4 8 0\nfree 0\nalloc 5 10485760 0\nfree 5\nend\n\
        capture 0\nalloc 6 8 0\nalloc 7 8 1\nfree 6\nend\n";
    let run = replay(
        trace,
        "in.trace --device host --plan --json --placements out.csv --snapshot out.json",
    );
    let (json, rows) = (run.json(), run.placements());
    let keys = ["calls", "captures", "peak_live_bytes", "reserved_bytes"];
    assert_eq!(keys.map(|key| json[key].as_u64().unwrap()), [14, 3, (10 << 20) + 8, 14 << 20]);
    for (output, scratch) in [(4, 5), (7, 0), (7, 1), (7, 2), (7, 3), (7, 5)] {
        assert!(
            !(rows[scratch][1]..rows[scratch][1] + rows[scratch][2]).contains(&rows[output][1])
        );
    }
    let snapshot = Snapshot::read(run.file("out.json").as_bytes()).unwrap();
    let blocks = snapshot.segments.iter().flat_map(|segment| &segment.blocks);
    let live = blocks.filter(|block| block.state == BlockState::Live);
    assert_eq!(
        live.map(|block| place(&snapshot, block.stack)).collect::<Vec<_>>(),
        ["line 11", "line 18"]
    );
}

#[test]
fn two_names_for_one_output_are_refused() {
    replay("", "in.trace --snapshot out --placements ./out").assert_refused("name the same file");
}

#[test]
fn the_result_has_the_promised_keys_and_rows() {
    let trace = "alloc 5 100 0\ncapture 0\nalloc 6 3000000 0\nalloc 7 0 0\nfree 6\nend\nfree 5\n";
    let run = replay(trace, "in.trace --device host --json --placements out.csv");
    let mut json = run.json();
    assert!(json["ns_per_call"].take().as_f64().unwrap() > 0.0);
    let expected = json!({
        "device": "host", "calls": 5, "captures": 1, "peak_live_bytes": 3_000_100,
        "peak_reserved_bytes": 6 << 20, "reserved_bytes": 6 << 20, "ns_per_call": null,
    });
    assert_eq!(json, expected);
    let rows: Vec<_> = run.placements().iter().map(|row| (row[0], row[1] > 0, row[2])).collect();
    assert_eq!(rows, [(5, true, 100), (6, true, 3_000_000), (7, false, 0)]);
    assert!(
        replay(trace, "in.trace").stdout.contains("peak reserved  6.0 MiB (2.097 times peak live)")
    );
}

#[test]
fn branches_of_a_capture_share_no_bytes_and_later_captures_do() {
    let trace = "capture 0\nalloc 0 512 0\nfree 0\nalloc 1 512 1\nfree 1\nend\ncapture 0\nalloc 2 512 1\nend\n";
    let rows = replay(trace, "in.trace --placements out.csv").placements();
    assert_ne!(rows[0][1], rows[1][1]);
    assert_eq!(rows[0][1], rows[2][1]);
}

#[test]
fn a_trace_cannot_be_empty_but_a_capture_can() {
    for empty in ["", "# alloc 0 8 0\n\n"] {
        replay(empty, "in.trace --json").assert_refused("the trace is empty");
    }
    assert_eq!(replay("capture 0\nend", "in.trace --json").json()["captures"], 1);
}

#[test]
fn running_out_exits_with_1_and_names_the_line() {
    let trace = "alloc 0 4194304 0\ncapture 0\nalloc 1 4194304 0\nend\n";
    assert_eq!(replay(trace, "in.trace --limit 8MiB").code, 0);
    let run = replay(trace, "in.trace --limit 8388607 --json");
    assert_eq!((run.code, &run.stdout[..]), (1, ""));
    assert!(run.stderr.starts_with("error: in.trace: line 3: out of memory"), "{}", run.stderr);
}

#[test]
fn bad_input_exits_with_2_and_loses_nothing() {
    for (trace, arguments, cause) in [
        ("alloc 0 8 0\nfree 1\n", "in.trace", "in.trace: line 2: block 1 was never allocated"),
        ("", "missing.trace", "cannot read missing.trace"),
        ("", "in.trace --limit 1.5GB", "expected a whole number of bytes"),
        ("", "in.trace --device tpu", "possible values: host, cuda"),
        (
            "alloc 0 8 0\n",
            "in.trace --placements no/such/folder.csv",
            "cannot write no/such/folder.csv",
        ),
        ("alloc 0 8 0\n", "in.trace --placements ./in.trace", "would overwrite the trace"),
    ] {
        let run = replay(trace, arguments);
        assert_eq!((run.code, &run.stdout[..], &run.file("in.trace")[..]), (2, "", trace));
        assert!(run.stderr.contains(cause), "{}", run.stderr);
    }
}

#[test]
fn a_snapshot_replays_with_the_peak_that_inspect_finds() {
    for (name, calls, captures) in [
        ("out-of-memory", 308 + 280, 0),
        ("two-streams-expandable", 302, 0),
        ("workspace-in-graph-pool", 17 + 5, 1),
    ] {
        let files = [("in", sample(name))];
        let json = graphpool("replay in --device host --json", &files).json();
        assert_eq!((&json["calls"], &json["captures"]), (&json!(calls), &json!(captures)));
        let report = graphpool("inspect in --json", &files).output();
        assert_eq!(json["peak_live_bytes"], report["peak"]["live_bytes"]);
    }
}

#[test]
fn blocks_older_than_a_history_are_allocated_first() {
    let segments = [segment(0, 0, &[(512, "kept.py"), (1024, "new.py")])];
    let files = [("in", file(&segments, &[free(512, 2048), alloc(512, 1024, "new.py")]))];
    let run = graphpool("replay in --json --placements out.csv", &files);
    assert_eq!((&run.json()["calls"], &run.json()["peak_live_bytes"]), (&json!(4), &json!(2560)));
    assert_eq!(run.placements().iter().map(|row| row[2]).collect::<Vec<_>>(), [2048, 512, 1024]);
}

#[test]
fn a_snapshots_failures_name_the_event() {
    let run = graphpool("replay in --limit 4MiB", &[("in", sample("out-of-memory"))]);
    assert_eq!(run.code, 1);
    assert!(run.stderr.starts_with("error: in: event 2: out of memory"), "{}", run.stderr);
    graphpool("replay in", &[("in", file(&[], &[]))]).assert_refused("no history to replay");
}

fn place(snapshot: &Snapshot, stack: StackId) -> &str {
    &snapshot.stacks.frames(stack).next().unwrap().function
}

const RECORDED: &str =
    "alloc 0 100 0\nalloc 1 0 0\nfree 0\nalloc 2 200 0\ncapture 7\nalloc 3 300 0\nend\n";

#[test]
fn a_snapshot_of_the_end_names_the_lines_and_replays_alike() {
    for name in ["out.pickle", "out.json"] {
        let run = replay(RECORDED, &format!("in.trace --device host --json --snapshot {name}"));
        let bytes = fs::read(run.folder.path().join(name)).unwrap();
        assert_eq!(bytes[0] == b'{', name == "out.json");
        let snapshot = Snapshot::read(&bytes[..]).unwrap();
        let live = snapshot.blocks().filter(|(_, block)| block.state == BlockState::Live);
        let mut live: Vec<_> = live
            .map(|(segment, block)| {
                let pool = snapshot.pool(segment.pool).unwrap().name.as_deref().unwrap();
                (block.requested, pool, place(&snapshot, block.stack))
            })
            .collect();
        live.sort();
        assert_eq!(live, [(200, "default", "line 4"), (300, "7", "line 6")]);

        let again = graphpool("replay in --device host --json", &[("in", bytes)]).json();
        for key in ["captures", "peak_live_bytes", "peak_reserved_bytes"] {
            assert_eq!(again[key], run.json()[key], "{key}");
        }
    }
}

#[test]
fn running_out_of_memory_leaves_a_snapshot_of_that_moment() {
    let trace = format!("{RECORDED}alloc 4 9000000 0\nalloc 5 1 0");
    let run = replay(&trace, "in.trace --device host --limit 8MiB --snapshot out.pickle");
    assert_eq!(run.code, 1);
    let snapshot = Snapshot::open(run.folder.path().join("out.pickle")).unwrap();
    let last = snapshot.events.last().unwrap();
    assert_eq!((last.action, place(&snapshot, last.stack)), (Action::OutOfMemory, "line 8"));
    assert_eq!(snapshot.blocks().filter(|(_, block)| block.requested > 0).count(), 2);

    let run = replay(&trace, "in.trace --device host --limit 8MiB --snapshot no/out.pickle");
    assert_eq!(run.code, 1);
    assert!(run.stderr.contains("out of memory") && run.stderr.contains("cannot write no/out"));
}

#[test]
fn a_snapshot_overwrites_nothing_that_the_command_needs() {
    let refused = |flags| replay(RECORDED, &format!("in.trace --device host {flags}"));
    refused("--snapshot ./in.trace").assert_refused("--snapshot would overwrite the trace");
    refused("--snapshot out --placements out").assert_refused("name the same file");
    refused("--snapshot no/out").assert_refused("cannot write no/out");
}
