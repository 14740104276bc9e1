//! The trace reader.

use graphpool::trace::{Call, Trace};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const PLAIN: &str = "capture 4\nalloc 7 100 9\nalloc 3 0 2\nfree 7\nend\n";

fn calls(bytes: &[u8]) -> Vec<Call> {
    Trace::parse(bytes).unwrap().calls.into_iter().map(|(_, call)| call).collect()
}

#[test]
fn names_become_indices() {
    let trace = Trace::parse(PLAIN.as_bytes()).unwrap();
    assert_eq!((trace.blocks, trace.streams, trace.pools), (vec![7, 3], vec![9, 2], vec![4]));
    assert_eq!(
        trace.calls[2..4],
        [(3, Call::Alloc { block: 1, bytes: 0, stream: 1 }), (4, Call::Free { block: 0 })]
    );
}

#[test]
fn the_way_a_file_was_saved_changes_nothing() {
    let utf16 = |order: fn(u16) -> [u8; 2]| {
        format!("\u{FEFF}{PLAIN}").encode_utf16().flat_map(order).collect()
    };
    for variant in [
        PLAIN.replace('\n', "\r\n").into_bytes(),
        PLAIN.replace('\n', "\r").into_bytes(),
        PLAIN.replace('\n', " \n\n\t\n").into_bytes(),
        PLAIN.replace('\n', "# end\n").into_bytes(),
        PLAIN.replace(' ', "\t ").into_bytes(),
        PLAIN.to_uppercase().into_bytes(),
        PLAIN.trim_end().into(),
        format!("\u{FEFF}{PLAIN}").into_bytes(),
        format!("\u{FEFF}# first file\n\u{FEFF}{PLAIN}").into_bytes(),
        [b"# caf\xE9\n", PLAIN.as_bytes()].concat(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
    ] {
        assert_eq!(calls(&variant), calls(PLAIN.as_bytes()), "{variant:?}");
    }
}

#[test]
fn a_bad_line_gets_its_number_and_cause() {
    for (text, message) in [
        (
            "\r\n# note\r\nmalloc 1",
            "line 3: expected `alloc`, `free`, `capture` or `end`, found \"malloc\"",
        ),
        ("alloc 0 8", "line 1: STREAM is missing: expected `alloc ID BYTES STREAM`"),
        ("end now", "line 1: unexpected \"now\": expected `end`"),
        (
            "alloc 0 -8 0",
            "line 1: BYTES must be a whole number, 0 or more, in plain digits; found \"-8\"",
        ),
        ("free 99999999999999999999", "line 1: ID is too large: \"99999999999999999999\""),
        (
            "alloc 0 281474976710657 0",
            "line 1: 281474976710657 bytes is more than any device can address (256.0 TiB)",
        ),
        ("alloc 0 8 0\nalloc 0 8 0", "line 2: block 0 was already allocated on line 1"),
        ("alloc 0 8 0\nfree 0\nfree 0", "line 3: block 0 was already freed on line 2"),
        ("free 5", "line 1: block 5 was never allocated"),
        ("capture 0\ncapture 1", "line 2: the capture that began on line 1 has not ended"),
        ("end", "line 1: `end` with no capture open"),
        ("\ncapture 0\nalloc 0 8 0", "line 2: this capture has no `end`"),
        ("\x1b[2J", "line 1: expected `alloc`, `free`, `capture` or `end`, found \"\\u{1b}[2J\""),
    ] {
        assert_eq!(Trace::parse(text.as_bytes()).unwrap_err().to_string(), message);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn damage_is_read_or_refused_at_a_real_line(at in 0..PLAIN.len(), damage: Vec<u8>) {
        let mut bytes = PLAIN.as_bytes().to_vec();
        bytes.splice(at..=at, damage);
        let lines = 1 + bytes.iter().filter(|byte| b"\r\n".contains(byte)).count();
        if let Err(error) = Trace::parse(&bytes) {
            prop_assert!((1..=lines).contains(&error.line) && !error.cause.contains(char::is_control));
        }
    }
}
