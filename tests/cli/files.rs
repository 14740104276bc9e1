//! What all the commands do with their inputs and outputs.

use std::fs;
use std::process::Command;

use serde_json::json;

use crate::{alloc, file, graphpool, sample, segment};

#[test]
fn a_bad_snapshot_exits_with_2_and_writes_nothing() {
    let good = sample("out-of-memory");
    let files = [("bad", good[..9000].to_vec()), ("good", good), ("out", b"before".to_vec())];
    for command in ["inspect good bad", "diff good bad", "view bad -o out", "replay bad"] {
        let run = graphpool(command, &files);
        run.assert_refused("error: bad: the file is truncated");
        assert_eq!(
            (run.file("out"), run.folder.path().read_dir().unwrap().count()),
            ("before".into(), 3)
        );
    }
    graphpool("inspect missing", &[]).assert_refused("cannot read missing");
    graphpool("inspect .", &[]).assert_refused("cannot read .");
}

#[test]
fn a_page_never_replaces_its_snapshot() {
    let files = [("in", file(&[], &[]))];
    let run = graphpool("view in -o ./in", &files);
    run.assert_refused("would overwrite the snapshot");
    assert_eq!(run.file("in").as_bytes(), files[0].1);
    graphpool("view in -o no/such.html", &files).assert_refused("cannot write no/such.html");
    assert!(graphpool("view in -o /dev/stdout", &files).stdout.starts_with("<!doctype html>"));
}

#[test]
fn names_cannot_command_a_terminal() {
    let name = "\x1B[2J\u{9B}31m\r\n\u{202E}x";
    let header = json!({"device_name": name, "pools": [{"id": [1, 0], "name": name}]});
    let events = [alloc(0, 512, name), json!({"action": "oom", "size": 512})];
    let segments = [segment(0, 1, &[(512, name)])];
    let hostile = json!({"graphpool": header, "segments": segments, "device_traces": [events]});
    let files = [("in", hostile.to_string().into()), ("empty", file(&[], &[]))];
    for command in ["inspect in", "inspect in empty", "diff empty in", "diff empty in --json"] {
        let text = graphpool(command, &files).stdout;
        assert!(text.contains(r"\u{1b}[2J"), "{text}");
        assert!(text.chars().all(|c| c == '\n' || (' '..='~').contains(&c)), "{text:?}");
    }
}

#[test]
fn a_file_may_have_several_devices() {
    let mut second = segment(4096, 0, &[(1024, "b.py")]);
    second["device"] = json!(1);
    let files = [("in", file(&[segment(0, 0, &[(512, "a.py")]), second], &[]))];
    let json = graphpool("inspect in --json", &files).json();
    assert_eq!([&json["reserved_bytes"], &json["devices"][1]["reserved_bytes"]], [1536, 1024]);

    let largest = graphpool("diff in in --json", &files);
    assert_eq!(largest.json()["reserved_bytes"]["new"], 1024);
    assert!(largest.stderr.contains("has devices [0, 1]; using 1"), "{}", largest.stderr);
    assert_eq!(graphpool("diff in in --json --gpu 0", &files).json()["reserved_bytes"]["new"], 512);
    graphpool("diff in in --gpu 2", &files).assert_refused("--gpu must be one of [0, 1]");
    let one = graphpool("inspect in --json --gpu 0", &files).json();
    assert_eq!([&one["device"], &one["reserved_bytes"]], [0, 512]);

    let empty = [("in", br#"{"segments": [], "device_traces": [[], [], [], []]}"#.to_vec())];
    assert!(graphpool("inspect in", &empty).stdout.starts_with("in: no device\n"));
    assert!(graphpool("inspect in --json", &empty).json()["device"].is_null());
}

#[test]
fn a_file_too_large_for_the_hosts_memory_gets_a_message() {
    // The lists never end, and the shell allows 200 MB.
    let script = r#"ulimit -v 200000; { echo '{"segments": ['; yes '[1, 2, 3, 4, 5, 6, 7],'; } | "$0" inspect /dev/stdin"#;
    let run =
        Command::new("sh").args(["-c", script, env!("CARGO_BIN_EXE_graphpool")]).output().unwrap();
    let message = String::from_utf8_lossy(&run.stderr);
    assert!(run.status.code() == Some(2) && message.contains("too little memory"), "{message}");
}

#[test]
fn a_file_behind_a_descriptor_keeps_what_it_has() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("in"), "alloc 7 512 0\n").unwrap();
    let script = r#"echo kept > log
        "$0" replay in --device host --placements /dev/stdout >> log
        "$0" replay in --device host --placements /dev/fd/3 3>> log
        "$0" replay in --device host --placements /dev/stdout > both"#;
    let mut shell = Command::new("sh");
    shell.args(["-ec", script, env!("CARGO_BIN_EXE_graphpool")]).current_dir(&folder);
    assert!(shell.output().unwrap().status.success());
    let [log, both] =
        ["log", "both"].map(|name| fs::read_to_string(folder.path().join(name)).unwrap());
    assert!(log.starts_with("kept\nid,") && log.matches("id,address").count() == 2, "{log}");
    assert!(both.starts_with("id,address,bytes\n7,") && both.contains("peak live"), "{both}");
}

#[test]
fn a_page_never_replaces_another_snapshot() {
    for other in [sample("out-of-memory"), file(&[], &[])] {
        let files = [("rank0", other), ("rank1", file(&[], &[]))];
        let run = graphpool("view -o rank0 rank1", &files);
        run.assert_refused("rank0, which looks like a snapshot");
        assert_eq!(fs::read(run.folder.path().join("rank0")).unwrap(), files[0].1);
    }
    let files = [("in", file(&[], &[])), ("page", b"<!doctype html>".to_vec())];
    assert!(graphpool("view in -o page", &files).file("page").contains("</script>"));
}
