//! Trying orders in which to give blocks their lowest offsets.

use std::cmp::Reverse;
use std::ops::Range;

use super::{Item, Occupancy, unplanned_height};

/// A packing within this fraction of the least possible is not worth improving.
const CLOSE: u64 = 1024;

/// No further order is tried once the searches have taken this many steps for each block. Steps are counted,
/// and not time, so that the same blocks always get the same plan.
const PATIENCE: u64 = 480;

/// What every order starts from.
#[derive(Clone)]
pub(super) struct Start {
    pub occupancy: Occupancy,
    /// Of the items that have been placed already.
    pub offsets: Vec<Option<u64>>,
    /// An item goes in the first of these that has room. All but the last cost nothing.
    pub windows: Vec<Range<u64>>,
}

pub(super) struct Packing {
    order: Vec<usize>,
    pub offsets: Vec<Option<u64>>,
    /// The end of the highest block in the last window.
    pub height: u64,
}

/// The lowest packing that is found, if that is below `limit`.
pub(super) fn pack(items: &[Item], start: &Start, limit: u64) -> Option<Packing> {
    let Start { occupancy, offsets, windows } = start;
    let spare: u64 = windows.iter().rev().skip(1).map(|window| window.end - window.start).sum();
    let least = Some(peak(items).saturating_sub(spare)).filter(|&least| least < limit)?;
    let placed = offsets.iter().zip(items).filter_map(|(offset, item)| Some((*offset)? + item.len));
    let floor = placed.filter(|_| spare == 0).max().unwrap_or(0);
    let (mut best, mut work) = (None::<Packing>, 0);
    let span = |item: &Item| item.life.iter().map(Range::len).sum::<usize>() as u128;
    let sorted = |key: &dyn Fn(&Item) -> (u128, u128)| {
        let mut order: Vec<_> =
            (0..items.len()).filter(|&moment| offsets[moment].is_none()).collect();
        order.sort_by_cached_key(|&moment| Reverse(key(&items[moment])));
        order
    };
    // Keeps the packing in `order` if it is the best so far, and returns the steps that it took.
    let try_order = |order, best: &mut Option<Packing>| {
        let (mut occupancy, mut packing) =
            (occupancy.clone(), Packing { order, offsets: offsets.clone(), height: floor });
        let limit = best.as_ref().map_or(limit, |best| best.height);
        if packing.fill(items, &mut occupancy, windows, limit).is_some() {
            *best = Some(packing);
        }
        occupancy.work + items.len() as u64 * 16
    };
    for attempt in 0.. {
        let order = match (attempt, &best) {
            (0, _) => sorted(&|item| (item.len.into(), span(item))),
            (1, _) => sorted(&|item| (u128::from(item.len) * span(item), 0)),
            (2, _) => sorted(&|item| (span(item), item.len.into())),
            (_, Some(best)) => best.reordered(items, least, attempt - 2),
            (_, None) => break,
        };
        work += try_order(order, &mut best);
        let is_close = |best: &Packing| best.height <= least + least / CLOSE;
        if best.as_ref().is_some_and(is_close) || work >= PATIENCE * items.len() as u64 {
            break;
        }
    }
    // Taken from the bottom up, no block lands higher than it would with no plan.
    if best.as_ref().map_or(limit, |best| best.height) > unplanned_height(items) {
        try_order(sorted(&|item| ((u64::MAX - item.unplanned_offset).into(), 0)), &mut best);
    }
    best
}

impl Packing {
    /// Fails if it cannot stay below `limit`.
    fn fill(
        &mut self,
        items: &[Item],
        occupancy: &mut Occupancy,
        windows: &[Range<u64>],
        limit: u64,
    ) -> Option<()> {
        for &moment in &self.order {
            let item = &items[moment];
            let fit = |(index, window)| Some((index, occupancy.lowest(moment, item, window)?));
            let (window, offset) = windows.iter().enumerate().find_map(fit)?;
            if window == windows.len() - 1 {
                self.height =
                    Some(self.height.max(offset + item.len)).filter(|&height| height < limit)?;
            }
            occupancy.insert(moment, item, offset);
            self.offsets[moment] = Some(offset);
        }
        Some(())
    }

    /// Its order, with the blocks that stick out above `least` brought forward: further at each `attempt`.
    fn reordered(&self, items: &[Item], least: u64, attempt: usize) -> Vec<usize> {
        let mut ranked: Vec<_> = self.order.iter().copied().enumerate().collect();
        ranked.sort_by_key(|&(rank, moment)| {
            match self.offsets[moment].map_or(0, |offset| offset + items[moment].len) {
                end if least < end && end <= self.height => {
                    rank.checked_shr(attempt as u32).unwrap_or(0)
                }
                _ => rank + 1,
            }
        });
        ranked.into_iter().map(|(_, moment)| moment).collect()
    }
}

/// The most bytes that any one stream has in use at once. No packing can be lower.
fn peak(items: &[Item]) -> u64 {
    let mut changes = vec![0; items.len() + 1];
    for (moment, item) in items.iter().enumerate() {
        for moments in item.life.iter().filter(|moments| moments.contains(&moment)) {
            changes[moments.start] += item.len as i64;
            changes[moments.end] -= item.len as i64;
        }
    }
    let totals = changes.into_iter().scan(0, |total, change| {
        *total += change;
        Some(*total as u64)
    });
    totals.max().unwrap_or(0)
}
