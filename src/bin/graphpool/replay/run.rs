//! Driving the library's public API with a trace.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use graphpool::history::Level;
use graphpool::snapshot::Snapshot;
use graphpool::trace::{Call, Trace};
use graphpool::{
    Allocator, Buffer, CaptureOptions, Claims, Error, Graph, Pool, PoolOptions, Result, Stats,
    Stream,
};

pub struct Outcome {
    /// By block.
    pub addresses: Vec<u64>,
    /// How many allocations and frees were made, and the time that they took.
    pub calls: u64,
    pub time: Duration,
    /// At the end, with every graph alive.
    pub stats: Stats,
    /// Of the same moment, if the history is on.
    pub snapshot: Option<Snapshot>,
}

/// Runs `trace`. An error comes with the line that caused it.
pub fn run(alloc: &Allocator, trace: &Trace) -> Result<Outcome, (usize, Error)> {
    let mut run = Run {
        alloc,
        streams: Vec::new(),
        blocks: vec![None; trace.blocks.len()],
        line: 1,
        outcome: Outcome {
            addresses: vec![0; trace.blocks.len()],
            calls: 0,
            time: Duration::ZERO,
            stats: Stats::default(),
            snapshot: None,
        },
    };
    match run.all(trace) {
        Ok(()) => Ok(run.outcome),
        Err(error) => Err((run.line, error)),
    }
}

type Calls<'a> = &'a [(usize, Call)];

struct Run<'a> {
    alloc: &'a Allocator,
    streams: Vec<Stream>,
    blocks: Vec<Option<Buffer>>,
    line: usize,
    outcome: Outcome,
}

impl Run<'_> {
    fn all(&mut self, trace: &Trace) -> Result<()> {
        let streams = (0..trace.streams.len().max(1)).map(|_| self.alloc.device().new_stream());
        self.streams = streams.collect::<Result<_>>()?;
        let named = |name: &u64| {
            self.alloc.private_pool_with(PoolOptions::default().name(name.to_string()))
        };
        let pools: Vec<_> = trace.pools.iter().map(named).collect();
        let mut graphs = Vec::new();

        for stretch in trace.calls.split_inclusive(|(_, call)| *call == Call::End) {
            let start = stretch.iter().position(|(_, call)| matches!(call, Call::Capture { .. }));
            let (eager, captured) = stretch.split_at(start.unwrap_or(stretch.len()));
            self.timed(eager)?;
            if let [(line, Call::Capture { pool }), calls @ .., _end] = captured {
                self.line = *line;
                graphs.push(self.capture(&pools[*pool], calls)?);
            }
        }
        self.outcome.stats = self.alloc.stats();
        let is_recorded = self.alloc.history().level != Level::Off;
        self.outcome.snapshot = is_recorded.then(|| self.alloc.snapshot());
        Ok(())
    }

    /// Captures `calls` and replays the graph once.
    ///
    /// A trace says nothing of kernels or events. So each block is written by one node, which gives
    /// the allocator an order to keep to, and other streams fork at the start and join at the end.
    fn capture(&mut self, pool: &Pool, calls: Calls<'_>) -> Result<Graph> {
        let used: BTreeSet<_> = allocations(calls).map(|(_, stream)| stream).collect();
        let forks: Vec<_> =
            used.iter().skip(1).map(|&stream| self.streams[stream].clone()).collect();
        let origin = self.streams[used.first().copied().unwrap_or(0)].clone();
        // Every stack would be this function's.
        let options = CaptureOptions::default().name(format!("line {}", self.line)).stacks(false);
        let (graph, _) = pool.capture_with(&origin, options, |_| {
            forks.iter().try_for_each(|fork| fork.wait_for(&origin))?;
            for calls in calls.split_inclusive(|(_, call)| matches!(call, Call::Alloc { .. })) {
                self.timed(calls)?;
                for (block, stream) in allocations(calls) {
                    self.blocks[block].iter().try_for_each(|block| {
                        block.view(0..block.len().min(1))?.fill(&self.streams[stream], 0)
                    })?;
                }
            }
            forks.iter().try_for_each(|fork| origin.wait_for(fork))?;
            let live = allocations(calls).filter_map(|(block, _)| self.blocks[block].as_ref());
            Ok(live.map(Buffer::address).collect::<Claims>())
        })?;
        graph.replay(&origin)?;
        origin.synchronize()?;
        Ok(graph)
    }

    fn timed(&mut self, calls: Calls<'_>) -> Result<()> {
        let start = Instant::now();
        for &(line, call) in calls {
            self.line = line;
            match call {
                Call::Alloc { block, bytes, stream } => {
                    let buffer = self.alloc.allocate(bytes, &self.streams[stream])?;
                    self.outcome.addresses[block] = buffer.address();
                    self.blocks[block] = Some(buffer);
                }
                Call::Free { block } => self.blocks[block] = None,
                _ => return Err(Error::other("this version cannot replay the line")),
            }
        }
        self.outcome.time += start.elapsed();
        self.outcome.calls += calls.len() as u64;
        Ok(())
    }
}

/// The block and the stream of each allocation in `calls`.
fn allocations(calls: Calls<'_>) -> impl Iterator<Item = (usize, usize)> {
    calls.iter().filter_map(|(_, call)| match *call {
        Call::Alloc { block, stream, .. } => Some((block, stream)),
        _ => None,
    })
}
