//! Which pages of a cache each row has. This is all on the host.

use std::collections::BTreeSet;

use candle_core::{Result, bail};

/// How many tokens a page has room for.
pub(super) const PAGE: usize = 64;

/// A step reads at least this many pages of each row, so that short sequences share a graph.
const MIN_SPAN: usize = 2;

/// Page 0 is nobody's. Padding is written there, which is why a row of zeros in a step does no harm.
pub(super) struct Pages {
    rows: Vec<Row>,
    free: BTreeSet<u32>,
    /// How many pages there are, whether or not they are free.
    count: usize,
}

#[derive(Clone, Default)]
struct Row {
    len: usize,
    pages: Vec<u32>,
}

/// How many pages a step reads of each row, if the longest has `len` tokens.
pub(super) fn span_for(len: usize) -> usize {
    len.div_ceil(PAGE).next_power_of_two().max(MIN_SPAN)
}

impl Pages {
    pub(super) fn new(rows: usize) -> Self {
        Self { rows: vec![Row::default(); rows], free: BTreeSet::new(), count: 1 }
    }

    pub(super) fn count(&self) -> usize {
        self.count
    }

    pub(super) fn len_of(&self, row: usize) -> Result<usize> {
        match self.rows.get(row) {
            Some(row) => Ok(row.len),
            None => bail!("there is no row {row} in a cache of {}", self.rows.len()),
        }
    }

    /// What [`count`](Self::count) will be once each of these rows has that many more tokens.
    pub(super) fn count_after(&self, additions: &[(usize, usize)]) -> usize {
        let more_pages = |&(row, tokens): &(usize, usize)| {
            (self.rows[row].len + tokens).div_ceil(PAGE) - self.rows[row].pages.len()
        };
        self.count + additions.iter().map(more_pages).sum::<usize>().saturating_sub(self.free.len())
    }

    /// Adds `tokens` to `row`, and describes that to `places` in three parts: `width` positions, `width` slots to
    /// write, and `span` pages to read. Padding has the position of the last token, and slot 0.
    pub(super) fn extend(
        &mut self,
        row: usize,
        tokens: usize,
        [width, span]: [usize; 2],
        places: &mut Vec<u32>,
    ) {
        let Row { len, pages } = &mut self.rows[row];
        let added = *len..*len + tokens;
        *len = added.end;
        pages.resize_with(added.end.div_ceil(PAGE), || {
            self.free.pop_first().unwrap_or_else(|| {
                self.count += 1;
                self.count as u32 - 1
            })
        });
        let slot =
            |position: usize| pages[position / PAGE] * PAGE as u32 + (position % PAGE) as u32;
        let padding = std::iter::repeat;
        places.extend(
            added
                .clone()
                .map(|position| position as u32)
                .chain(padding(added.end as u32 - 1))
                .take(width),
        );
        places.extend(added.map(slot).chain(padding(0)).take(width));
        places.extend(pages.iter().copied().chain(padding(0)).take(span));
    }

    pub(super) fn truncate(&mut self, row: usize, len: usize) {
        let row = &mut self.rows[row];
        row.len = row.len.min(len);
        self.free.extend(row.pages.drain(row.len.div_ceil(PAGE)..));
    }
}
