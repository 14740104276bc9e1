//! The process's memory: Rust's heap to the byte, and the resident set, which includes the driver's.

use std::alloc::{GlobalAlloc, Layout, System};
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::tally::Tally;
use crate::world::{KIB, MIB, mib};

/// Lanes and graphs come and go, and each has its tables.
const HEAP_SLACK: u64 = 512 * KIB as u64;
const RESIDENT_SLACK: u64 = 32 * MIB as u64;

static HEAP: AtomicU64 = AtomicU64::new(0);

struct Counting;

// SAFETY: this only counts, and leaves the work to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP.fetch_add(layout.size() as u64, Relaxed);
        // SAFETY: the caller's duties are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP.fetch_sub(layout.size() as u64, Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static GLOBAL: Counting = Counting;

#[derive(Clone, Copy)]
pub struct Sample {
    heap: u64,
    /// `None` in a sandbox that does not say.
    resident: Option<u64>,
}

impl Sample {
    pub fn take() -> Self {
        let heap = HEAP.load(Relaxed);
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
        let kib = line.and_then(|line| line.split_whitespace().next()?.parse::<u64>().ok());
        Self { heap, resident: kib.map(|kib| kib << 10) }
    }
}

impl fmt::Display for Sample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "heap {}, resident {}",
            mib(self.heap),
            self.resident.map_or("unknown".into(), mib)
        )
    }
}

/// Compares the last quarter of the run with the second. In the first, caches are still filling.
pub fn require_flat(samples: &[Sample], more_resident: u64, tally: &Tally) {
    let compare = |name: &str, slack: u64, measure: fn(&Sample) -> Option<u64>| {
        let median = |quarter: usize| {
            let part = samples.chunks(samples.len() / 4).nth(quarter)?;
            let mut values: Vec<_> = part.iter().map(measure).collect();
            values.sort_unstable();
            values[values.len() / 2]
        };
        let (Some(early), Some(late)) = (median(1), median(3)) else {
            return tally.fail(format!("the {name} could not be measured"));
        };
        println!("{name}: {} in the second quarter, {} in the last", mib(early), mib(late));
        tally.require(late <= early + slack, format!("the {name} grew by over {}", mib(slack)));
    };
    compare("heap", HEAP_SLACK, |sample| Some(sample.heap));
    compare("resident set", RESIDENT_SLACK + more_resident, |sample| sample.resident);
}
