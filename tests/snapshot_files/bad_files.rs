//! Damaged and hostile files get an error that names the cause.

use graphpool::snapshot::{ReadError, Snapshot};
use proptest::prelude::*;
use proptest::sample::Index;

use crate::made_up::history;
use crate::{FORMATS, encode, seeded};

fn pickle(parts: &[&[u8]]) -> Vec<u8> {
    [b"\x80\x04", &parts.concat()[..], b"."].concat()
}

fn text(text: &str) -> Vec<u8> {
    [b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat()
}

#[track_caller]
fn assert_refused(file: impl AsRef<[u8]>, cause: &str) {
    let error = Snapshot::read(file.as_ref()).map(drop).unwrap_err().to_string();
    assert!(error.contains(cause), "{error}");
}

/// Both formats of a snapshot that is short enough to try every byte of.
fn small_files() -> [Vec<u8>; 2] {
    let mut snapshot = history(5, 1);
    let segment = &mut snapshot.segments[0];
    segment.blocks.truncate(1);
    segment.size = segment.blocks[0].size;
    FORMATS.map(|format| encode(&snapshot, format))
}

#[test]
fn a_file_cut_anywhere_is_called_truncated() {
    for file in small_files() {
        for length in 1..file.trim_ascii_end().len() {
            assert!(
                matches!(Snapshot::read(&file[..length]), Err(ReadError::Truncated)),
                "{length}"
            );
        }
    }
}

#[test]
fn a_long_file_is_found_truncated_without_being_read() {
    // Reading it would stop at the first zero, with another error.
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, b"\x80\x04").unwrap();
    file.as_file().set_len(1 << 30).unwrap();
    assert!(matches!(Snapshot::open(&file), Err(ReadError::Truncated)));
}

#[test]
fn other_kinds_of_file_are_told_apart() {
    assert_refused("", "empty");
    assert_refused("hello", "not a snapshot: expected a pickle");
    assert_refused("alloc 0 8 0", "may be a trace");
    assert_refused(pickle(&[b"]"]).repeat(2), "several pickles");
    assert_refused(b"\x28\xB5\x2F\xFD", "compressed");
    assert_refused(b"PK\x03\x04", "torch.save");
    assert_refused("\n<!DOCTYPE html>", "HTML page");
    assert_refused("[[1000, 1001], [[0, 4096, 0]]]", "export_memory_timeline");
    assert_refused(r#"{"traceEvents": []}"#, "profiler's trace");
    assert_refused(r#"{"allocated_bytes.all.current": 0}"#, "memory_stats");
    for several in [r#"[{"segments": []}, {"segments": []}]"#, r#"{"rank 0": {"segments": []}}"#] {
        assert_refused(several, "several snapshots");
    }
    assert_refused(pickle(&[b"}"]), "not a snapshot: it has no `segments`");
    assert_refused(b"\x80\x06.", "protocol 6");
    assert_refused(r#"{"segments": [], "graphpool": {"version": 2}}"#, "upgrade graphpool");
}

#[test]
fn gzip_is_read_and_checked() {
    let plain = std::fs::read("tests/samples/out-of-memory.pickle").unwrap();
    let mut packed = Vec::new();
    let mut encoder = flate2::read::GzEncoder::new(&plain[..], flate2::Compression::fast());
    std::io::copy(&mut encoder, &mut packed).unwrap();
    assert_eq!(Snapshot::read(&packed[..]).unwrap(), Snapshot::read(&plain[..]).unwrap());

    for end in [3, packed.len() / 2, packed.len() - 1] {
        assert_refused(&packed[..end], "truncated");
    }
    let checksum = packed.len() - 8;
    packed[checksum] ^= 1;
    assert_refused(packed, "checksum");
}

#[test]
fn code_is_refused() {
    assert_refused(pickle(&[b"cbuiltins\nprint\n)R"]), "byte 2: the pickle calls Python code");
    assert_refused(pickle(&[&text("builtins"), &text("print"), b"\x93)R"]), "calls Python code");
}

#[test]
fn damage_is_located() {
    for (file, cause) in [
        (r#"{"segments": [1,]}"#, "byte 16: not valid JSON: expected a value"),
        (r#"{"segments" []}"#, "expected `:`"),
        (r#"{"segments": [],}"#, "expected a key"),
        (r#"{"segments": []} {}"#, "more follows"),
        (r#"[{"address": 0, "blocks": [{"size": 8, "state": "Live"}]}]"#, "`state` must be"),
        (r#"{"segments": 1}"#, "`segments` must be a list"),
        (r#"[{"address": 0, "blocks": [{"size": -1}]}]"#, "segments[0]: blocks[0]: `size` must be"),
        (
            r#"[{"address": 0, "total_size": 9, "blocks": [{"size": 8, "state": "inactive"}]}]"#,
            "up to 8",
        ),
        (r#"[{"address": 18446744073709551615, "total_size": 2}]"#, "more than 64 bits"),
        (r#"{"device_traces": [[{"action": "alloc"}]]}"#, "device_traces[0][0]: `addr` is missing"),
    ] {
        assert_refused(file, cause);
    }
    assert_refused(pickle(&[b"h\x05"]), "byte 2: the pickle is damaged: memo slot 5 is empty");
    assert_refused(pickle(&[b"](a"]), "a value is missing");
    assert_refused(pickle(&[b"}(Nu"]), "a key has no value");
    assert_refused(pickle(&[b"}Na"]), "cannot hold them");
}

#[test]
fn a_cycle_is_refused_wherever_it_is() {
    assert_refused(pickle(&[b"]\x94h\x00a"]), "cyclic");
    let file = pickle(&[b"}\x94(", &text("segments"), b"]", &text("other"), b"]h\x00au"]);
    assert_refused(file, "cyclic");
}

#[test]
fn depth_is_limited_however_it_is_built() {
    let cause = "limit of 64 levels of nesting";
    assert_refused("[".repeat(100_000), cause);
    assert_refused(pickle(&[&b"(".repeat(100_000)]), cause);
    assert_refused(pickle(&[b"N", &b"\x85".repeat(100_000)]), cause);
    // Each list holds the one before, and is first met at depth two.
    let chain: Vec<_> = (0..100).flat_map(|slot| [b']', 0x94, b'h', slot, b'a']).collect();
    assert_refused(pickle(&[b"(]\x94", &chain, b"l"]), cause);
}

#[test]
fn sizes_are_refused_before_room_is_made() {
    assert_refused(pickle(&[b"X\xFF\xFF\xFF\xFF"]), "limit of 16777216 bytes in one string");
    assert_refused(pickle(&[b"Nr\xFF\xFF\xFF\xFF"]), "far beyond those in use");
    assert_refused(r#"[{"device": 4000000000}]"#, "limit of 256 devices");
    let sparse = tempfile::NamedTempFile::new().unwrap();
    sparse.as_file().set_len(Snapshot::MAX_FILE_BYTES + 1).unwrap();
    assert!(matches!(
        Snapshot::open(&sparse),
        Err(ReadError::OverLimit { limit: 0x2_0000_0000, .. })
    ));
}

#[test]
fn sharing_cannot_multiply_the_work() {
    // 2^60 paths, under a key that nothing reads.
    let doubling: Vec<_> = (0..60).flat_map(|slot| [b'h', slot, 0x86, 0x94]).collect();
    let file = pickle(&[b"}(", &text("segments"), b"]", &text("other"), b"]\x94", &doubling, b"u"]);
    assert_eq!(Snapshot::read(&file[..]).unwrap(), Snapshot::default());

    // One segment 20,000 times, which has one block 20,000 times.
    let block =
        [b"}\x94(", &text("size")[..], b"K\x01", &text("state"), &text("inactive"), b"u"].concat();
    let blocks = [b"(", &block[..], &b"h\x00".repeat(20_000), b"l"].concat();
    let segment =
        [b"(", &text("address")[..], b"K\x00", &text("blocks"), &blocks, b"d\x94"].concat();
    assert_refused(pickle(&[b"(", &segment, &b"h\x01".repeat(20_000), b"l"]), "shared references");
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn whatever_is_accepted_after_damage_is_sound(format in 0..2usize, changes: [(Index, u8); 2]) {
        let mut file = small_files()[format].clone();
        for (place, byte) in changes {
            *place.get_mut(&mut file) = byte;
        }
        for snapshot in Snapshot::read_devices(&file[..]).unwrap_or_default() {
            let again = Snapshot::read(&encode(&snapshot, FORMATS[format])[..]);
            prop_assert_eq!(again.unwrap(), snapshot);
        }
    }
}
