//! `graphpool replay`, as a script would run it.

use std::fs;
use std::process::Command;

use serde_json::Value;

struct Run {
    code: i32,
    stdout: String,
    stderr: String,
    folder: tempfile::TempDir,
}

impl Run {
    fn json(&self) -> Value {
        assert_eq!(self.code, 0, "{}", self.stderr);
        serde_json::from_str(&self.stdout).unwrap()
    }

    fn file(&self, name: &str) -> String {
        fs::read_to_string(self.folder.path().join(name)).unwrap()
    }

    fn placements(&self) -> Vec<Vec<u64>> {
        let csv = self.file("out.csv");
        let rows = csv.strip_prefix("id,address,bytes\n").unwrap().lines();
        rows.map(|row| row.split(',').map(|field| field.parse().unwrap()).collect()).collect()
    }
}

/// Saves `trace` as `in.trace`, and runs `graphpool replay` with `arguments` beside it.
fn replay(trace: &str, arguments: &str) -> Run {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("in.trace"), trace).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_graphpool"));
    let output =
        command.arg("replay").args(arguments.split(' ')).current_dir(&folder).output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Run { code: output.status.code().unwrap(), stdout, stderr, folder }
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
fn the_result_has_the_promised_keys_and_rows() {
    let trace = "alloc 5 100 0\ncapture 0\nalloc 6 3000000 0\nalloc 7 0 0\nfree 6\nend\nfree 5\n";
    let run = replay(trace, "in.trace --device host --json --placements out.csv");
    let mut json = run.json();
    assert!(json["ns_per_call"].take().as_f64().unwrap() > 0.0);
    let expected = serde_json::json!({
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
fn an_empty_trace_and_an_empty_capture_are_fine() {
    assert_eq!(replay("", "in.trace --json").json()["ns_per_call"], 0.0);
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
        ("", "in.trace --placements no/such/folder.csv", "cannot write no/such/folder.csv"),
        ("alloc 0 8 0\n", "in.trace --placements ./in.trace", "would overwrite the trace"),
    ] {
        let run = replay(trace, arguments);
        assert_eq!((run.code, &run.stdout[..], &run.file("in.trace")[..]), (2, "", trace));
        assert!(run.stderr.contains(cause), "{}", run.stderr);
    }
}
