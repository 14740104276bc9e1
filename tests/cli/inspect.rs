//! `graphpool inspect`.

use serde_json::{Value, json};

use crate::{MIB, alloc, file, free, graphpool, sample, segment};

fn report(file: Vec<u8>) -> Value {
    graphpool("inspect in --json", &[("in", file)]).output()
}

fn oom(size: u64, device_free: u64) -> Value {
    json!({"action": "oom", "size": size, "device_free": device_free})
}

#[test]
fn the_promised_keys_have_pytorchs_own_totals() {
    let run = graphpool("inspect in --json", &[("in", sample("two-streams-expandable"))]);
    let json = run.json();
    let totals = ["reserved_bytes", "allocated_bytes", "segments", "events"].map(|key| &json[key]);
    assert_eq!(totals, [465_567_744, 126_932_992, 3, 458]);
    assert_eq!(json["pools"].as_array().unwrap().len(), 1);
}

#[test]
fn hoarded_blocks_are_blamed_for_running_out() {
    let run = graphpool("inspect in", &[("in", sample("out-of-memory"))]);
    assert_eq!(run.code, 1);
    insta::assert_snapshot!(run.stdout.split("\n\npool").next().unwrap(), @r"
    in: device 0
    737.1 MiB allocated, 770.0 MiB reserved in 20 segments; 893 events

    out of memory: train.py:79 (<module>) asked for 48.0 MiB
      770.0 MiB was reserved, and 737.1 MiB of it (96%) was live
      the device had 70.7 GiB free, so a limit on this process was reached
      train.py:79 (<module>) held 85% of what was live: 624.0 MiB in 13 blocks of 48.0 MiB, and had freed none
        > train.py:79 (<module>)
    help: free these blocks sooner, or make them smaller
    ");
}

#[test]
fn a_workspace_is_a_finding_only_in_a_graphs_pool() {
    let json = report(sample("workspace-in-graph-pool"));
    let findings = json["findings"].as_array().unwrap();
    assert!(findings.iter().all(|finding| finding["holder"]["pool"] == "(1, 0)"));
    let holder = &findings[0]["holder"];
    assert_eq!(
        (&holder["bytes"], &holder["site"]),
        (&json!(32 * MIB), &json!("train.py:72 (<module>)"))
    );
    assert_eq!(holder["stack"][1], "at::cuda::getCurrentCUDABlasHandle");
    // An output is not, whatever the user has called the folder.
    assert_eq!(
        report(file(&[segment(0, 1, &[(MIB, "/workspace/a.py")])], &[]))["findings"],
        json!([])
    );
}

#[test]
fn each_cause_of_running_out_is_told_from_the_others() {
    let halves = |other| [(4 * MIB, "a.py"), (3 * MIB, other), (4 * MIB, "a.py"), (3 * MIB, other)];
    for (segment, request, cause) in [
        (segment(0, 0, &halves("b.py")), 4, "live_blocks"),
        (segment(0, 0, &halves("free")), 7, "live_blocks"),
        (segment(0, 0, &halves("free")), 4, "fragmentation"),
        (segment(0, 0, &halves("pending")), 4, "pending_frees"),
        (segment(0, 1, &halves("held")), 4, "graphs"),
        (segment(0, 1, &halves("free")), 4, "graphs"),
        (segment(0, 0, &halves("free")), 15, "request_too_large"),
    ] {
        let json = report(file(&[segment], &[oom(request * MIB, 0)]));
        assert_eq!(json["findings"][0]["cause"], cause, "{json:#}");
    }
    let header = json!({"capacity": 100 * MIB, "out_of_memory": {"size": MIB, "device_free": 0}});
    let crowded = json!({"graphpool": header, "segments": [segment(0, 0, &halves("b.py"))]});
    assert_eq!(report(crowded.to_string().into())["findings"][0]["cause"], "other_users");
}

#[test]
fn a_failure_is_explained_by_what_was_live_then() {
    let events =
        [alloc(0, 8 * MIB, "gone.py"), oom(MIB, 0), free(0, 8 * MIB), alloc(0, 512, "a.py")];
    let json = report(file(&[segment(0, 0, &[(512, "a.py"), (8 * MIB - 512, "free")])], &events));
    assert_eq!(json["findings"][0]["holder"]["site"], "gone.py:1 (f)");
}

#[test]
fn the_peak_counts_blocks_that_are_older_than_the_history() {
    let segments = [segment(0, 0, &[(512, "old.py"), (7680, "free")])];
    let events = [alloc(4096, 4096, "new.py"), free(512, 1024), free(4096, 4096)];
    let json = report(file(&segments, &events));
    assert_eq!((&json["peak"]["event"], &json["peak"]["live_bytes"]), (&json!(1), &json!(5632)));
    let holders = json["peak"]["holders"].as_array().unwrap();
    let sites: Vec<_> = holders.iter().map(|holder| &holder["site"]).collect();
    assert_eq!(sites, ["new.py:1 (f)", "(no stack)", "old.py:1 (f)"]);
    assert_eq!(json["missing"], json!(["begins mid-run"]));
}

#[test]
fn a_limit_that_the_file_does_not_give_is_not_taken_for_fragmentation() {
    let blocks = [(70 * MIB, "a.py"), (14 * MIB, "free"), (2 * MIB, "a.py"), (14 * MIB, "free")];
    for (request, device_free, cause) in [
        (2048, 70_000, "process_limit"),
        (2048, 3000, "process_limit"),
        (40, 70_000, "process_limit"),
        (20, 70_000, "fragmentation"),
        (40, 0, "live_blocks"),
    ] {
        let json =
            report(file(&[segment(0, 0, &blocks)], &[oom(request * MIB, device_free * MIB)]));
        assert_eq!(json["findings"][0]["cause"], cause, "{json:#}");
    }
}

#[test]
fn annotations_and_pinned_host_memory_are_told_of() {
    let note = json!({"action": "annotate", "addr": 0, "size": 512, "user_metadata": "saved for backward"});
    let newer = json!({
        "segments": [segment(0, 0, &[(512, "a.py")])],
        "device_traces": [[alloc(0, 512, "a.py"), note]],
        "host_segments": [{"device": -1, "address": 65536, "size": 2 * MIB, "allocated": true}],
        "host_traces": [{"action": "alloc", "addr": 65536, "size": 2 * MIB}],
    });
    let text = graphpool("inspect in", &[("in", newer.to_string().into())]).stdout;
    assert!(
        text.contains("a.py:1 (f) [saved for backward]") && !text.contains("unknown"),
        "{text}"
    );
    assert!(text.contains("2.0 MiB of pinned host memory and 1 event of that"), "{text}");
    assert_eq!(report(newer.to_string().into())["pinned_host_bytes"], 2 * MIB);
}

#[test]
fn ranks_are_shown_side_by_side() {
    let rank = |rank: u64, cache| {
        let segments = [segment(0, 0, &[(MIB, "model.py"), (cache * MIB, "cache.py")])];
        json!({"graphpool": {"rank": rank}, "segments": segments}).to_string().into()
    };
    let files = [("a", rank(10, 9)), ("b", rank(2, 1)), ("c", rank(3, 2))];
    insta::assert_snapshot!(graphpool("inspect a b c", &files).stdout, @r"
      #   allocated  reserved  peak live  events  snapshot
      #0    2.0 MiB   2.0 MiB    2.0 MiB       0  b: rank 2, device 0
      #1    3.0 MiB   3.0 MiB    3.0 MiB       0  c: rank 3, device 0
      #2   10.0 MiB  10.0 MiB   10.0 MiB       0  a: rank 10, device 0

    where they differ:
           least   median        most  pool     call site
      1.0 MiB #0  2.0 MiB  9.0 MiB #2  default  cache.py:1 (f)
    ");
    assert_eq!(graphpool("inspect a b c --json", &files).json()[1]["rank"], 2);
}

#[test]
fn rounding_is_not_taken_for_fragmentation() {
    let mut full = segment(0, 0, &[(512, "scalars.py"); 4096]);
    full["blocks"]
        .as_array_mut()
        .unwrap()
        .iter_mut()
        .for_each(|it| it["requested_size"] = 8.into());
    for events in [vec![oom(8, 0)], vec![oom(8, 0), free(0, 8), alloc(0, 8, "scalars.py")]] {
        let finding = &report(file(&[full.clone()], &events))["findings"][0];
        assert_eq!(finding["cause"], "live_blocks", "{finding:#}");
        assert_eq!(finding["holder"]["site"], "scalars.py:1 (f)");
        assert_eq!(finding["details"][1], "the live blocks lost 2.0 MiB more to rounding");
    }

    let shortage = json!({"size": 2 * MIB + 1, "device_free": 1024 * MIB});
    let small = segment(0, 0, &[(512, "a.py"), (2 * MIB - 512, "free")]);
    for segments in [vec![], vec![small]] {
        let header = json!({"limit": 3 * MIB, "out_of_memory": shortage});
        let json = report(json!({"graphpool": header, "segments": segments}).to_string().into());
        assert_eq!(json["findings"][0]["cause"], "request_too_large");
        assert_eq!(json["findings"][0]["details"][1], "the limit is 3.0 MiB");
    }
    // PyTorch's files do not give its limit.
    assert_eq!(
        report(file(&[], &[oom(MIB, 1024 * MIB)]))["findings"][0]["cause"],
        "request_too_large"
    );
}

#[test]
fn a_library_under_a_folder_called_workspace_is_no_finding() {
    let mut segment = segment(0, 1, &[(MIB, "")]);
    segment["blocks"][0]["frames"] = json!([
        {"name": "forward", "filename": "/workspace/venv/site-packages/torch/linear.py", "line": 5},
        {"name": "main", "filename": "/workspace/train.py", "line": 3},
    ]);
    assert_eq!(report(file(&[segment], &[]))["findings"], json!([]));
}

#[test]
fn sleeping_memory_is_told_apart() {
    let mut asleep = segment(8 * MIB, 1, &[(4 * MIB, "graph.py")]);
    asleep["asleep"] = true.into();
    let file = file(&[segment(0, 0, &[(2 * MIB, "main.py")]), asleep], &[]);
    let text = graphpool("inspect in", &[("in", file.clone())]).stdout;
    assert!(
        text.contains("4.0 MiB of that is asleep") && text.contains("with 4.0 MiB asleep"),
        "{text}"
    );
    assert_eq!(report(file)["sleeping_bytes"], 4 * MIB);
}
