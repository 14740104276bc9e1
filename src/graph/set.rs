//! A flat, keyed set of graphs.

use std::fmt::{self, Debug};
use std::hash::Hash;

use ahash::AHashMap;

use super::{Capture, CaptureOptions, Graph, Outputs};
use crate::{Error, Pool, Result, Stream};

/// Alternative graphs in one pool, such as one for each batch size, each with its outputs.
///
/// Unlike a [`GraphTree`](crate::GraphTree) it decides nothing: graphs are captured and removed only
/// on request, so every rank of a server does the same. Outputs are transient, so the pool is as large
/// as the largest graph, and one graph's outputs last until another replays.
///
/// ```
/// # let alloc = graphpool::Allocator::for_device(0)?;
/// # let stream = alloc.device().new_stream()?;
/// let mut graphs = graphpool::GraphSet::new(alloc.private_pool());
/// for batch in [8, 4, 2, 1] {
///     graphs.capture(batch, &stream, |_| {
///         let logits = alloc.allocate(batch * 1024, &stream)?;
///         logits.fill(&stream, 1).map(|()| logits)
///     })?;
/// }
/// assert_eq!(graphs.replay(&2, &stream)?.read::<u8>(&stream)?, [1; 2048]);
/// # Ok::<(), graphpool::Error>(())
/// ```
pub struct GraphSet<K, T> {
    graphs: AHashMap<K, (Graph, T)>,
    options: CaptureOptions,
    pool: Pool,
}

impl<K: Hash + Eq + Debug, T: Outputs> GraphSet<K, T> {
    /// An empty set, whose graphs will go into `pool`.
    pub fn new(pool: Pool) -> Self {
        Self::with_options(pool, CaptureOptions::default())
    }

    /// Like [`new`](Self::new), with `options` for every capture. Each graph is named after its key.
    pub fn with_options(pool: Pool, mut options: CaptureOptions) -> Self {
        options.transient.get_or_insert(true);
        Self { graphs: AHashMap::new(), options, pool }
    }

    /// Captures `body` as [`Pool::capture`] does. Only success replaces an earlier graph for `key`.
    pub fn capture(
        &mut self,
        key: K,
        stream: &Stream,
        body: impl FnOnce(&Capture) -> Result<T>,
    ) -> Result<()> {
        let captured =
            self.pool.capture_with(stream, self.options.clone().name(format!("{key:?}")), body)?;
        self.graphs.insert(key, captured);
        Ok(())
    }

    /// Like [`capture`](Self::capture), as [`Pool::capture_planned`] does it.
    #[track_caller]
    pub fn capture_planned(
        &mut self,
        key: K,
        stream: &Stream,
        body: impl FnMut(&Capture) -> Result<T>,
    ) -> Result<()> {
        let captured = self.pool.capture_planned(
            stream,
            self.options.clone().name(format!("{key:?}")),
            body,
        )?;
        self.graphs.insert(key, captured);
        Ok(())
    }

    /// Replays the graph for `key`, and lends its outputs. Those follow every replay of that graph, while a
    /// clone of one belongs to this replay.
    pub fn replay(&self, key: &K, stream: &Stream) -> Result<&T> {
        let missing = || Error::NoGraph { key: format!("{key:?}"), reason: "it is not in the set" };
        let (graph, outputs) = self.graphs.get(key).ok_or_else(missing)?;
        graph.replay(stream).map(|()| outputs)
    }

    /// Whether there is a graph for `key`.
    pub fn contains(&self, key: &K) -> bool {
        self.graphs.contains_key(key)
    }

    /// Takes out the graph for `key`. Once it is dropped, a trim releases what only it was using.
    pub fn remove(&mut self, key: &K) -> Option<(Graph, T)> {
        self.graphs.remove(key)
    }

    /// The keys, in no particular order.
    pub fn keys(&self) -> impl ExactSizeIterator<Item = &K> {
        self.graphs.keys()
    }

    /// The pool, for warm-ups, statistics and trimming.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }
}

impl<K: Debug, T> Debug for GraphSet<K, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GraphSet")
            .field("pool", &self.pool)
            .field("keys", &self.graphs.keys())
            .finish()
    }
}
