//! Histories that were recorded without some actions.

use graphpool::snapshot::{Action, Format, Snapshot};
use serde_json::{Value, json};

use crate::{MIB, alloc, file, free, graphpool, sample, segment};

fn report(file: Vec<u8>) -> Value {
    graphpool("inspect in --json", &[("in", file)]).output()
}

#[test]
fn no_choice_of_actions_gives_a_peak_that_the_file_rules_out() {
    use Action::{Alloc, FreeCompleted, FreeRequested, SegmentAlloc, SegmentFree, SegmentMap};
    let kinds = [
        &[Alloc][..],
        &[FreeRequested],
        &[FreeCompleted],
        &[SegmentAlloc, SegmentMap],
        &[SegmentFree],
    ];
    for name in ["out-of-memory", "two-streams-expandable"] {
        let (whole, truth) = (Snapshot::read(&sample(name)[..]).unwrap(), report(sample(name)));
        assert_eq!(truth["missing"], json!([]));
        for choice in 1..1 << kinds.len() {
            let is_skipped = |action| {
                (0..kinds.len()).any(|bit| choice >> bit & 1 == 1 && kinds[bit].contains(&action))
            };
            let (mut snapshot, mut bytes) = (whole.clone(), Vec::new());
            snapshot.events.retain(|event| !is_skipped(event.action));
            snapshot.write(Format::Pickle, &mut bytes).unwrap();
            let json = report(bytes);

            let number = |value: &Value| value.as_u64().unwrap();
            let (live, true_peak) =
                (number(&json["peak"]["live_bytes"]), number(&truth["peak"]["live_bytes"]));
            assert!(live <= number(&truth["peak_reserved_bytes"]), "{name}, {choice:05b}: {live}");
            assert!(live <= number(&json["peak"]["reserved_bytes"]));
            // A history with no allocation, free or new segment shows no sign of having skipped any.
            let says_why = json["missing"] != json!([]) || choice & 0b1111 == 0b1111;
            assert!(
                live == true_peak || says_why || choice & 0b10 != 0,
                "{name}, {choice:05b}: {live}"
            );
            assert_eq!(
                json["findings"][0]["holder"]["site"],
                truth["findings"][0]["holder"]["site"]
            );
        }
    }
}

#[test]
fn a_block_ends_when_its_bytes_are_reused() {
    let events = [
        alloc(0, 64 * MIB, "a.py"),
        alloc(32 * MIB, 32 * MIB, "a.py"),
        alloc(MIB, 16 * MIB, "a.py"),
    ];
    let json = report(file(&[segment(0, 0, &[(64 * MIB, "free")])], &events));
    assert_eq!(json["peak"]["live_bytes"], 64 * MIB);
    assert_eq!(json["missing"][1], "3 frees skipped, so earlier live bytes may be overstated");
}

#[test]
fn a_block_begins_only_once_its_bytes_are_free() {
    let events = [free(0, 8 * MIB), free(0, 6 * MIB), free(2 * MIB, 4 * MIB)];
    let json = report(file(&[segment(0, 0, &[(8 * MIB, "free")])], &events));
    assert_eq!(json["peak"]["live_bytes"], 8 * MIB);
    assert_eq!(
        json["missing"][1],
        "2 allocations skipped, so earlier live bytes may be overstated"
    );
}

#[test]
fn blocks_that_may_have_been_freed_are_not_blamed() {
    let failure = json!({"action": "oom", "size": MIB, "device_free": 0});
    let events = [alloc(0, 8 * MIB, "maybe.py"), failure, alloc(0, 512, "a.py")];
    let json = report(file(&[segment(0, 0, &[(512, "a.py"), (8 * MIB - 512, "free")])], &events));
    assert_eq!(
        (&json["findings"][0]["cause"], &json["findings"][0]["holder"]),
        (&json!("unknown"), &Value::Null)
    );
}

#[test]
fn a_released_segment_was_the_default_pools_if_there_is_no_other() {
    let mark = |action| json!({"action": action, "addr": 8 * MIB, "size": MIB});
    let events = [
        mark("segment_alloc"),
        alloc(8 * MIB, MIB, "a.py"),
        free(8 * MIB, MIB),
        mark("segment_free"),
    ];
    for (segments, pool) in [
        (vec![], "default"),
        (vec![segment(0, 0, &[(512, "free")])], "default"),
        (vec![segment(0, 1, &[(512, "free")])], "unknown"),
    ] {
        assert_eq!(report(file(&segments, &events))["peak"]["holders"][0]["pool"], pool);
    }
}

#[test]
fn skipped_events_are_never_taken_for_fragmentation() {
    let failure = json!({"action": "oom", "size": 4 * MIB, "device_free": 0});
    let mark = |action| json!({"action": action, "addr": 0, "size": 16 * MIB});
    let idle = segment(0, 0, &[(512, "a.py"), (16 * MIB - 512, "free")]);
    let later = segment(64 * MIB, 0, &[(64 * MIB, "a.py")]);
    for (segments, events) in [
        // The program has caught the failure, and dropped its blocks.
        (vec![idle.clone()], vec![alloc(512, 15 * MIB, "hoard.py"), failure.clone()]),
        (vec![], vec![mark("segment_alloc"), failure.clone(), mark("segment_free")]),
        (vec![idle, later], vec![failure, alloc(64 * MIB, 64 * MIB, "a.py")]),
    ] {
        assert_eq!(
            report(file(&segments, &events))["findings"][0]["cause"],
            "unknown",
            "{events:?}"
        );
    }
}
