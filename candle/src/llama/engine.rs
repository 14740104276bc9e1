//! Continuous batching: requests join and leave between steps, and each step runs from a graph.

use std::collections::VecDeque;
use std::fmt;

use candle_core::{Result, Tensor, bail};
use graphpool::{TreeOptions, TreeStats};

use super::{Event, Model, Request, RequestId};
use crate::{Buckets, KvCache, Sampler};

const MAX_BATCH: usize = 1 << 16;

/// The fewest tokens that a piece of a prompt is padded to.
const MIN_PIECE: usize = 16;

/// The most tokens of a prompt that one step reads. The other requests wait for no more than that.
const MAX_PIECE: usize = 128;

/// How to build an [`Engine`].
#[derive(Clone, Debug)]
#[must_use]
pub struct EngineOptions {
    max_batch: usize,
    graphs: TreeOptions,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self { max_batch: 16, graphs: TreeOptions::default() }
    }
}

impl EngineOptions {
    /// The most requests that are served at once; 16 by default. The others wait their turn.
    pub fn max_batch(self, max_batch: usize) -> Self {
        Self { max_batch, ..self }
    }

    /// The options of its graphs.
    pub fn graphs(self, graphs: TreeOptions) -> Self {
        Self { graphs, ..self }
    }
}

/// Serves many requests from one model. Each [`step`](Self::step) gives every request that is under way a token.
pub struct Engine {
    buckets: Buckets<&'static str>,
    model: Model,
    cache: KvCache,
    sampler: Sampler,
    waiting: VecDeque<(RequestId, Request)>,
    /// The request in each row of the cache.
    rows: Vec<Option<(RequestId, Request)>>,
    /// The tokens that have been chosen, and not yet returned.
    events: Vec<Event>,
    next_id: u64,
}

impl Engine {
    /// An engine with no requests. It records its graphs as their shapes come up.
    pub fn new(model: Model, EngineOptions { max_batch, graphs }: EngineOptions) -> Result<Self> {
        if !(1..=MAX_BATCH).contains(&max_batch) {
            bail!("an engine's `max_batch` is {max_batch}, but must be from 1 to {MAX_BATCH}");
        }
        let cache = model.new_cache(max_batch)?;
        let sizes = (0..=max_batch.ilog2()).map(|power| 1 << power).chain([max_batch]);
        Ok(Self {
            buckets: Buckets::with_options(model.device(), sizes, graphs)?,
            sampler: Sampler::new(model.config().vocabulary(), model.device()),
            cache,
            model,
            waiting: VecDeque::new(),
            rows: vec![None; max_batch],
            events: Vec::new(),
            next_id: 0,
        })
    }

    /// Adds a request, which joins the batch as soon as there is room. A bad one is an error here, and not later.
    pub fn submit(&mut self, request: Request) -> Result<RequestId> {
        request.check(self.model.config())?;
        let id = RequestId(self.next_id);
        self.next_id += 1;
        self.waiting.push_back((id, request));
        Ok(id)
    }

    /// Ends a request at once. One that has ended already is left so.
    pub fn cancel(&mut self, id: RequestId) -> Result<()> {
        self.waiting.retain(|waiting| waiting.0 != id);
        self.events.retain(|event| event.request != id);
        let row = self.rows.iter().position(|row| row.as_ref().is_some_and(|row| row.0 == id));
        row.map_or(Ok(()), |row| self.vacate(row))
    }

    /// Whether every request has ended.
    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.events.is_empty() && self.rows.iter().all(Option::is_none)
    }

    /// Reads a piece of the oldest prompt that is not yet read, and then chooses a token for each request whose
    /// prompt is. After an error, such as for want of memory, no token has been lost and the step can be made again.
    pub fn step(&mut self) -> Result<Vec<Event>> {
        for row in self.rows.iter_mut().filter(|row| row.is_none()) {
            *row = self.waiting.pop_front();
        }
        let unread = self.unread()?;
        if let Some(&(row, tokens)) = unread.iter().find(|(_, tokens)| *tokens > 1) {
            let tokens = tokens.min(MAX_PIECE);
            self.run("prefill", &[(row, tokens)], tokens.next_power_of_two().max(MIN_PIECE))?;
        }
        let decoding: Vec<_> = unread.into_iter().filter(|(_, tokens)| *tokens == 1).collect();
        if !decoding.is_empty() {
            self.run("decode", &decoding, 1)?;
        }
        Ok(std::mem::take(&mut self.events))
    }

    /// Each row that has a request, oldest first, with how many of its tokens the cache lacks.
    fn unread(&self) -> Result<Vec<(usize, usize)>> {
        let mut rows: Vec<_> = self
            .rows
            .iter()
            .enumerate()
            .filter_map(|(row, taken)| Some((row, taken.as_ref()?)))
            .collect();
        rows.sort_unstable_by_key(|(_, (id, _))| *id);
        rows.into_iter()
            .map(|(row, (_, request))| Ok((row, request.tokens.len() - self.cache.position(row)?)))
            .collect()
    }

    /// Adds some tokens of some rows to the cache, and gives a new token to each row that then has none unread.
    fn run(&mut self, key: &'static str, additions: &[(usize, usize)], width: usize) -> Result<()> {
        let (mut tokens, mut samplings) = (Vec::new(), Vec::new());
        for &(row, count) in additions {
            let Some((_, request)) = &self.rows[row] else { continue };
            let start = self.cache.position(row)?;
            tokens.extend(&request.tokens[start..start + count]);
            tokens.resize(tokens.len().next_multiple_of(width), 0u32);
            samplings.push((request.sampling, start + count));
        }
        let tokens = Tensor::from_vec(tokens, (additions.len(), width), self.model.device())?;
        let draws = self.sampler.draws(&samplings)?;
        let places = self.cache.advance(additions, width)?;

        let chosen = self.buckets.run(key, [&tokens, &places, &draws], |inputs| {
            let logits = self.model.forward(&inputs[0], &inputs[1], &self.cache)?;
            Ok(vec![self.sampler.sample(&logits, &inputs[2])?])
        });
        match chosen.and_then(|chosen| chosen[0].to_vec1::<u32>()) {
            Ok(chosen) => additions
                .iter()
                .zip(chosen)
                .try_for_each(|(&(row, _), token)| self.accept(row, token)),
            Err(error) => self.cache.retreat(additions).and(Err(error)),
        }
    }

    fn accept(&mut self, row: usize, token: u32) -> Result<()> {
        let Some((id, request)) = &mut self.rows[row] else { return Ok(()) };
        if self.cache.position(row)? < request.tokens.len() {
            return Ok(());
        }
        let finish = request.push(token, self.model.config());
        self.events.push(Event { request: *id, token, finish });
        finish.map_or(Ok(()), |_| self.vacate(row))
    }

    fn vacate(&mut self, row: usize) -> Result<()> {
        self.rows[row] = None;
        self.cache.truncate(row, 0)
    }

    /// What its graphs have done.
    pub fn stats(&self) -> TreeStats {
        self.buckets.stats()
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (running, waiting) = (self.rows.iter().flatten().count(), self.waiting.len());
        write!(f, "Engine({:?}, {running} running, {waiting} waiting)", self.model)
    }
}
