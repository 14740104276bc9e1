//! Sizes, names and tables, for people.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::Path;

pub use graphpool::report::Bytes;

/// A longer name loses its middle. C++ templates run to thousands of characters.
const MAX_NAME_CHARS: usize = 160;

pub fn bytes(count: u64) -> String {
    Bytes(count).to_string()
}

/// "1 block", "2 blocks".
pub fn count(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", indicatif::HumanCount(count), if count == 1 { "" } else { "s" })
}

pub fn percent(part: u64, whole: u64) -> String {
    format!("{:.0}%", 100.0 * part as f64 / whole.max(1) as f64)
}

/// A name from a file, made short and unable to command a terminal.
pub fn name(name: &str) -> String {
    let head = name.char_indices().nth(MAX_NAME_CHARS / 2).map(|(at, _)| at);
    let tail = name.char_indices().nth_back(MAX_NAME_CHARS / 2).map(|(at, _)| at);
    match head.zip(tail) {
        Some((head, tail)) if head < tail => {
            // Two generated names may differ only in the part that is lost.
            let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(&name[head..tail]);
            format!("{}…{:04x}…{}", escape(&name[..head]), hash as u16, escape(&name[tail..]))
        }
        _ => escape(name),
    }
}

pub fn path(path: &Path) -> String {
    escape(&path.to_string_lossy())
}

/// Spells out control characters, and those that reorder or break a line.
fn escape(text: &str) -> String {
    let mut safe = String::new();
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{2028}'..='\u{202E}' | '\u{2066}'..='\u{2069}') {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}

/// Indented lines of aligned columns. `align` has `<` or `>` for each column.
pub fn table(align: &str, rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let rows: Vec<_> = rows.into_iter().collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: Vec<_> = (0..align.len()).map(|column| width(column).unwrap_or(0)).collect();
    let lines = rows.iter().map(|row| {
        let cells = row.iter().zip(&widths).zip(align.chars()).map(|((cell, &width), side)| {
            if side == '<' { format!("  {cell:<width$}") } else { format!("  {cell:>width$}") }
        });
        cells.collect::<String>().trim_end().to_owned()
    });
    lines.collect::<Vec<_>>().join("\n")
}

pub fn json(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).expect("reports have no maps, so every key is a string")
}
