//! What errors and checks report, as plain data with a text for people.

mod block;
mod leak;
mod out_of_memory;
mod overwritten;

use std::fmt;

pub use block::{BlockInfo, Frame};
pub use leak::{LeakReport, Stray};
pub use out_of_memory::{Holder, OutOfMemory};
pub use overwritten::{Overwritten, Run};

/// A byte count in the largest binary unit that it fills.
pub(crate) struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
        match self.0.max(1).ilog2() / 10 {
            0 => write!(f, "{} B", self.0),
            unit => write!(
                f,
                "{:.1} {}",
                self.0 as f64 / (1u64 << (10 * unit)) as f64,
                UNITS[unit as usize]
            ),
        }
    }
}

/// `one` for a count of one, and otherwise `many`.
fn agree(count: usize, one: &'static str, many: &'static str) -> &'static str {
    if count == 1 { one } else { many }
}
