//! The texts of a page. Each is given once, and rows refer to it by its position.

use std::hash::Hash;
use std::num::NonZeroU32;

use ahash::AHashMap;
use graphpool::snapshot::{PoolIndex, Snapshot, StackId};
use serde::Serialize;

use crate::analysis::{self, Sites};

/// Gives positions to what the rows refer to.
#[derive(Default)]
pub struct Tables {
    pools: Table<Option<PoolIndex>>,
    streams: Table<u64>,
    stacks: Table<StackId>,
    notes: Table<Option<NonZeroU32>>,
}

/// What is at those positions.
#[derive(Serialize)]
pub struct Names {
    pools: Vec<String>,
    streams: Vec<String>,
    notes: Vec<Option<String>>,
    /// Site and frames.
    stacks: Vec<(u64, Vec<u64>)>,
    /// Line and library function.
    sites: Vec<(String, Option<String>)>,
    /// Text, and whether it is the user's code.
    frames: Vec<(String, bool)>,
}

impl Tables {
    pub fn pool(&mut self, pool: Option<PoolIndex>) -> u64 {
        self.pools.index(pool)
    }

    pub fn stream(&mut self, stream: u64) -> u64 {
        self.streams.index(stream)
    }

    pub fn stack(&mut self, stack: StackId) -> u64 {
        self.stacks.index(stack)
    }

    pub fn note(&mut self, note: Option<NonZeroU32>) -> u64 {
        self.notes.index(note)
    }

    pub fn into_names(self, snapshot: &Snapshot) -> Names {
        let mut names = Sites::new(&snapshot.stacks);
        let (mut sites, mut frames) = (Table::default(), Table::default());
        let stacks = self.stacks.map(|stack| {
            let own = names.frames(stack).into_iter().map(|frame| frames.index(frame));
            (sites.index(names.of(stack)), own.collect())
        });
        Names {
            pools: self.pools.map(|pool| pool_title(snapshot, pool)),
            streams: self.streams.map(stream_title),
            notes: self.notes.map(|note| analysis::note(snapshot, note)),
            stacks,
            sites: sites.map(|site| names.describe(site)),
            frames: frames.map(|frame| (names.label(frame), names.is_users(frame))),
        }
    }
}

fn pool_title(snapshot: &Snapshot, pool: Option<PoolIndex>) -> String {
    let kind = if analysis::is_private(snapshot, pool) { "graph pool" } else { "pool" };
    match pool {
        Some(_) => format!("{kind} {}", analysis::pool_name(snapshot, pool)),
        None => "a pool that the file does not name".to_owned(),
    }
}

fn stream_title(stream: u64) -> String {
    if stream == 0 { "the default stream".to_owned() } else { format!("stream {stream:#x}") }
}

/// Numbers keys in the order in which they are first met.
struct Table<K> {
    keys: Vec<K>,
    indices: AHashMap<K, u64>,
}

impl<K> Default for Table<K> {
    fn default() -> Self {
        Self { keys: Vec::new(), indices: AHashMap::new() }
    }
}

impl<K: Copy + Eq + Hash> Table<K> {
    fn index(&mut self, key: K) -> u64 {
        *self.indices.entry(key).or_insert_with(|| {
            self.keys.push(key);
            self.keys.len() as u64 - 1
        })
    }

    fn map<T>(self, describe: impl FnMut(K) -> T) -> Vec<T> {
        self.keys.into_iter().map(describe).collect()
    }
}
