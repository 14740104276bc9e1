//! Saying what a file is, when it is one of those that people take for a snapshot.

use super::fields::Source;
use super::tree::Value;

/// What a file is that begins with these bytes, and is neither a pickle nor JSON.
pub(super) fn by_first_bytes(start: &[u8]) -> &'static str {
    match start {
        [] => "the file is empty",
        [b'<', ..] => {
            "the file is an HTML page, such as `trace_plot` writes: give the pickle that it was made from"
        }
        [b'P', b'K', ..] => {
            "the file is a zip archive, such as `torch.save` writes: unpack it, or save with `_dump_snapshot`"
        }
        [0x28, 0xB5, 0x2F, 0xFD, ..]
        | [0xFD, b'7', b'z', ..]
        | [b'B', b'Z', b'h', ..]
        | [0x1F, 0x8B, ..] => {
            "the file is compressed, and not just once with gzip: unpack it first"
        }
        [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..] => "the file is UTF-16 text: JSON must be UTF-8",
        _ if [&b"#"[..], b"alloc ", b"capture "].iter().any(|line| start.starts_with(line)) => {
            "the file is not a snapshot, but may be a trace, which only `replay` reads, and without gzip"
        }
        _ => "not a snapshot: expected a pickle of protocol 2 or later, or JSON",
    }
}

/// What a file is whose values begin at `root`, if it is known not to be a snapshot.
pub(super) fn by_shape(source: &Source<'_>, root: Value) -> Option<&'static str> {
    let has = |value, key| source.dict(value).is_ok_and(|dict| dict.get(key).is_some());
    let (Value::List(items) | Value::Dict(items)) = root else { return None };
    let is_list = matches!(root, Value::List(_));
    // A dict's first item is a key.
    let first = *source.tree.items(items).get(usize::from(!is_list))?;
    Some(match first {
        _ if has(root, "segments") || has(root, "device_traces") => return None,
        _ if has(first, "segments") => {
            "the file holds several snapshots: save each in a file of its own"
        }
        _ if has(root, "traceEvents") || (is_list && has(first, "ph")) => {
            "the file is a profiler's trace, which has no blocks: save a snapshot with `_dump_snapshot`"
        }
        _ if has(root, "allocated_bytes.all.current") || has(root, "num_alloc_retries") => {
            "the file has the totals of `memory_stats`, and no blocks: save a snapshot with `_dump_snapshot`"
        }
        Value::List(_) if is_list => {
            "the file is a list of lists, such as the profiler's `export_memory_timeline` writes, and has no blocks: save a snapshot with `_dump_snapshot`"
        }
        _ => return None,
    })
}
