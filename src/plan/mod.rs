//! Sizes and lifetimes in, offsets out. No CUDA and no locks.
//!
//! Time is counted in *moments*, one for each allocation. They are numbered stream by stream, so that a
//! block's life is one range of moments for each stream, however the streams fork and join.
//!
//! Finding the lowest packing is NP-hard. But giving each block in turn its lowest offset comes close, if
//! the order is good, and [`pack()`] tries a few.

mod occupancy;
mod pack;
#[cfg(test)]
mod tests;
mod unplanned;

use std::ops::Range;

use rangemap::RangeSet;
use smallvec::SmallVec;

use occupancy::Occupancy;
use pack::{Start, pack};
pub(crate) use unplanned::ShadowArena;

/// The moments at which some bytes may still be in use, so that the block made then cannot have them.
pub(crate) type Life = SmallVec<[Range<usize>; 1]>;

/// A block to be placed. Its index is the moment at which it is made.
#[derive(Clone, Debug)]
pub(crate) struct Item {
    pub len: u64,
    /// It includes its own moment.
    pub life: Life,
    /// It is never freed.
    pub is_output: bool,
    /// Where it would lie with no plan.
    pub unplanned_offset: u64,
}

/// The offsets that a graph is to be fitted into.
#[derive(Clone, Debug, Default)]
pub(crate) struct Space {
    pub len: u64,
    /// The blocks that are there already, each with its life, or `None` if it outlasts the graph.
    pub occupants: Vec<(Range<u64>, Option<Life>)>,
    /// What its outputs must keep clear of.
    pub shared: RangeSet<u64>,
}

/// An offset for each item, or `None` if they do not fit.
///
/// The outputs lie side by side, so that they split no later graph's scratch: at the bottom if nothing is
/// `shared`, and else at the top. Either way the graph's own scratch can use their bytes until they are made.
pub(crate) fn plan(items: &[Item], space: &Space) -> Option<Vec<u64>> {
    let mut empty = Start {
        occupancy: Occupancy::new(items.len()),
        offsets: vec![None; items.len()],
        windows: Vec::new(),
    };
    empty.windows.push(0..space.len);
    for (span, life) in &space.occupants {
        empty
            .occupancy
            .cover(span, life.as_deref().unwrap_or(std::slice::from_ref(&(0..items.len()))));
    }
    let tidy =
        with_outputs(empty.clone(), items, space).and_then(|start| pack(items, &start, u64::MAX));
    // Tidiness is only for the sake of graphs that may never come, and so is not worth over a hundredth,
    // or worth being larger than with no plan.
    let limit = match &tidy {
        Some(tidy) if tidy.height > unplanned_height(items) => tidy.height,
        Some(tidy) => tidy.height - tidy.height / 100,
        None => u64::MAX,
    };
    let may_differ = space.shared.is_empty() && items.iter().any(|item| item.is_output);
    let loose = may_differ.then(|| pack(items, &empty, limit)).flatten();
    loose.or(tidy)?.offsets.into_iter().collect()
}

fn unplanned_height(items: &[Item]) -> u64 {
    items.iter().map(|item| item.unplanned_offset + item.len).max().unwrap_or(0)
}

/// Places the outputs. The first to be made lies outermost, which leaves the rest in one piece for longest.
fn with_outputs(mut start: Start, items: &[Item], space: &Space) -> Option<Start> {
    let outputs = || items.iter().enumerate().filter(|(_, item)| item.is_output);
    let (total, whole) = (outputs().map(|(_, item)| item.len).sum(), 0..space.len);
    let mut top = None;
    if !space.shared.is_empty() {
        let mut taken = space.shared.clone();
        taken.extend(space.occupants.iter().map(|(span, _)| span.clone()));
        let end = taken.gaps(&whole).filter(|gap| gap.end - gap.start >= total).last()?.end;
        start.windows.insert(0, end - total..end);
        top = Some(end);
    }
    for (moment, item) in outputs() {
        top = top.map(|top| top - item.len);
        let offset = top.or_else(|| start.occupancy.lowest(moment, item, &whole))?;
        start.occupancy.insert(moment, item, offset);
        start.offsets[moment] = Some(offset);
    }
    Some(start)
}
