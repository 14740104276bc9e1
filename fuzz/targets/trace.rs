//! The trace reader. What it accepts is a sound trace, which reads the same however it is written out.
//! What it refuses gets a real line's number, and a cause that is safe to print.
#![no_main]

use std::collections::HashSet;
use std::fmt::Write;

use graphpool::trace::{Call, Trace};

libfuzzer_sys::fuzz_target!(|file: &[u8]| match Trace::parse(file) {
    Ok(trace) => {
        assert_sound(&trace);
        let text = write(&trace);
        let windows = format!("\u{FEFF}{}", text.replace('\n', "\r\n"));
        let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for file in [text.as_bytes(), &utf16] {
            assert_eq!(Trace::parse(file).unwrap(), trace);
        }
    }
    Err(error) => {
        let lines = 1 + file.iter().filter(|byte| b"\r\n".contains(byte)).count();
        assert!((1..=lines).contains(&error.line), "{error}");
        assert!(error.cause.len() < 400 && !error.cause.contains(char::is_control), "{error:?}");
    }
});

/// What `graphpool replay` relies on.
fn assert_sound(trace: &Trace) {
    for names in [&trace.blocks, &trace.streams, &trace.pools] {
        assert_eq!(HashSet::<_>::from_iter(names).len(), names.len());
    }
    let (mut live, mut capturing) = (Vec::new(), false);
    for &(_, call) in &trace.calls {
        match call {
            Call::Alloc { block, bytes, .. } => {
                assert!(block == live.len() && bytes <= 1 << 48);
                live.push(true);
            }
            Call::Free { block } => assert!(std::mem::take(&mut live[block])),
            Call::Capture { .. } => assert!(!std::mem::replace(&mut capturing, true)),
            Call::End => assert!(std::mem::take(&mut capturing)),
            _ => unimplemented!("{call:?}"),
        }
    }
    assert!(!capturing && live.len() == trace.blocks.len());
}

/// Puts each call on the line that it came from.
fn write(trace: &Trace) -> String {
    let (mut text, mut last) = (String::new(), 1);
    for &(line, call) in &trace.calls {
        text += &"\n".repeat(line - std::mem::replace(&mut last, line));
        match call {
            Call::Alloc { block, bytes, stream } => {
                write!(text, "alloc {} {bytes} {}", trace.blocks[block], trace.streams[stream])
            }
            Call::Free { block } => write!(text, "free {}", trace.blocks[block]),
            Call::Capture { pool } => write!(text, "capture {}", trace.pools[pool]),
            Call::End => write!(text, "end"),
            _ => unimplemented!("{call:?}"),
        }
        .unwrap();
    }
    text
}
