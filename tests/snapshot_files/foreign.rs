//! Files that PyTorch and people wrote.

use graphpool::snapshot::{Action, BlockState, ReadError, Snapshot};
use serde_json::{Value, json};

use crate::sample;

fn read(file: Value) -> Snapshot {
    Snapshot::read(file.to_string().as_bytes()).unwrap()
}

/// The figures are what Python's `pickle` finds in the same files.
#[test]
fn pytorchs_files_are_read_in_full() {
    for (name, segments, events, reserved) in [
        ("out-of-memory", 20, 893, 807_403_520),
        ("two-streams-expandable", 3, 458, 465_567_744),
        ("workspace-in-graph-pool", 7, 38, 115_343_360),
    ] {
        let snapshot = sample(name);
        assert_eq!((snapshot.segments.len(), snapshot.events.len()), (segments, events));
        assert_eq!(snapshot.blocks().map(|(_, block)| block.size).sum::<u64>(), reserved);
        assert_eq!(snapshot.missing, Default::default());
    }
    let snapshot = sample("out-of-memory");
    let last = snapshot.events[892];
    assert_eq!(
        (last.action, last.size, last.address),
        (Action::OutOfMemory, 48 << 20, 75_927_781_376)
    );
    let frames: Vec<_> = snapshot.stacks.frames(last.stack).map(ToString::to_string).collect();
    assert_eq!(frames, ["<module> (train.py:79)"]);
}

#[test]
fn an_event_is_in_the_pool_that_had_its_address_at_the_time() {
    let snapshot = sample("workspace-in-graph-pool");
    let pools: Vec<_> = (snapshot.events.iter())
        .filter(|event| event.action == Action::Alloc && event.address == 0x7EFD_5200_0000)
        .map(|event| event.pool.map(|pool| snapshot.pool(pool).unwrap().id))
        .collect();
    assert_eq!(pools, [None, Some((1, 0))]);
}

#[test]
fn keys_may_be_missing_or_unknown() {
    let snapshot = read(json!({
        "extra": [-1, 0.5, {"deep": [null]}],
        "segments": [
            {"address": 4096, "total_size": 2048.0, "allocated_size": 512},
            {"address": 0, "stream": null, "blocks": [
                {"size": 512, "state": "active_awaiting_free", "frames": [{"name": "f", "line": -1}]},
                {"size": 512, "state": "active_allocated", "history": [{"real_size": 7}]},
            ]},
        ],
        "device_traces": [[
            {"action": "annotate"},
            {"action": "free_requested", "addr": 0, "user_metadata": "step 1", "stack": 5},
        ]],
    }));
    let blocks: Vec<_> =
        snapshot.blocks().map(|(_, b)| (b.address, b.requested, b.state)).collect();
    use BlockState::*;
    assert_eq!(blocks, [(0, 512, Pending), (512, 7, Live), (4096, 512, Live), (4608, 0, Free)]);
    let frame = snapshot.stacks.frames(snapshot.segments[0].blocks[0].stack).next().unwrap();
    assert_eq!((&frame.function[..], &frame.file, frame.line), ("f", &None, None));
    assert_eq!(snapshot.note(&snapshot.events[0]), Some("step 1"));
    assert_eq!((snapshot.missing.unknown, snapshot.missing.began_mid_run), (1, true));
}

#[test]
fn each_device_in_use_is_a_snapshot() {
    let segment = |device| json!({"device": device, "address": 0, "total_size": 512});
    assert_eq!(
        read(json!({"segments": [segment(1)], "device_traces": [[], [], []]})).device.index,
        1
    );
    let file = json!([segment(3), segment(1)]).to_string();
    assert!(matches!(Snapshot::read(file.as_bytes()), Err(ReadError::SeveralDevices(2))));
    let devices = Snapshot::read_devices(file.as_bytes()).unwrap();
    assert_eq!(devices.iter().map(|snapshot| snapshot.device.index).collect::<Vec<_>>(), [1, 3]);
}

#[test]
fn the_way_json_was_saved_changes_nothing() {
    let file =
        json!({"segments": [], "device_traces": [[{"action": "oom", "user_metadata": "é\"\\"}]]});
    let pretty = format!("\u{FEFF} {file:#}\n").replace('\n', "\r\n").replace('é', "\\u00e9");
    assert_eq!(Snapshot::read(pretty.as_bytes()).unwrap(), read(file));
}
