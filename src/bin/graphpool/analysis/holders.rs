//! Live blocks, added up by pool and call site.

use std::cmp::Reverse;
use std::fmt;
use std::num::NonZeroU32;

use ahash::AHashMap;
use graphpool::snapshot::{PoolIndex, Snapshot, StackId};
use serde::Serialize;

use super::{Moment, Site, Sites, Timeline, pool_name};

/// The blocks that one site has live in one pool, at some moment.
#[derive(Clone, Copy, Default)]
pub struct Holder {
    pub pool: Option<PoolIndex>,
    pub site: Site,
    /// As requested.
    pub bytes: u64,
    pub blocks: u64,
    /// The size of the largest, its stack and its note.
    pub largest: u64,
    pub stack: StackId,
    pub note: Option<NonZeroU32>,
    /// How many others the site had allocated and freed by then.
    pub freed: u64,
}

/// Largest first.
pub fn holders(timeline: &Timeline, sites: &mut Sites<'_>, moment: Moment) -> Vec<Holder> {
    let mut holders = AHashMap::new();
    for life in timeline.lives.iter().filter(|life| life.span.start <= moment) {
        let (pool, site) = (life.pool, sites.of(life.stack));
        let holder =
            holders.entry((pool, site)).or_insert(Holder { pool, site, ..Holder::default() });
        if life.span.end <= moment {
            holder.freed += 1;
            continue;
        }
        holder.bytes += life.bytes;
        holder.blocks += 1;
        if life.bytes >= holder.largest {
            (holder.largest, holder.stack, holder.note) = (life.bytes, life.stack, life.note);
        }
    }
    let mut holders: Vec<_> = holders.into_values().filter(|holder| holder.blocks > 0).collect();
    holders.sort_by_key(|holder| (Reverse(holder.bytes), holder.pool, holder.site));
    holders
}

/// A holder's pool and site as text, which means the same in another snapshot.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Origin {
    pub pool: String,
    pub site: String,
    pub via: Option<String>,
}

impl Holder {
    pub fn origin(&self, snapshot: &Snapshot, sites: &Sites<'_>) -> Origin {
        let (site, via) = sites.describe(self.site);
        Origin { pool: pool_name(snapshot, self.pool), site, via }
    }
}

/// Leaves out the pool.
impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.site)?;
        self.via.iter().try_for_each(|via| write!(f, " via {via}"))
    }
}
