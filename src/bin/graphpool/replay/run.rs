//! Driving the library's public API with a trace.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::time::{Duration, Instant};

use graphpool::history::Level;
use graphpool::snapshot::Snapshot;
use graphpool::trace::{Call, Trace};
use graphpool::{
    Allocator, Buffer, Capture, CaptureOptions, Error, Graph, Pool, PoolOptions, Result, Stats,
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

/// Runs `trace`, and adds to `asked` the line of each request for a block, in a rehearsal or not. An error
/// comes with the line that caused it.
pub fn run(
    alloc: &Allocator,
    trace: &Trace,
    plan: bool,
    asked: &mut Vec<usize>,
) -> Result<Outcome, (usize, Error)> {
    let mut run = Run {
        alloc,
        plan,
        asked,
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
    plan: bool,
    asked: &'a mut Vec<usize>,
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
        let (plan, outer) = (self.plan, self.line);
        let own: HashSet<_> = allocations(calls).map(|(block, _)| block).collect();
        let mut body = |capture: &Capture| {
            forks.iter().try_for_each(|fork| fork.wait_for(&origin))?;
            for calls in calls.split_inclusive(|(_, call)| matches!(call, Call::Alloc { .. })) {
                match capture.is_rehearsal() {
                    true => self.rehearse(capture, calls, &own)?,
                    false => self.timed(calls)?,
                }
                for (block, stream) in allocations(calls) {
                    self.blocks[block].iter().try_for_each(|block| {
                        block.view(0..block.len().min(1))?.fill(&self.streams[stream], 0)
                    })?;
                }
            }
            forks.iter().try_for_each(|fork| origin.wait_for(fork))?;
            self.line = outer;
            let live = allocations(calls)
                .filter_map(|(block, _)| self.blocks[block].take().map(|buffer| (block, buffer)));
            Ok(live.collect::<BTreeMap<_, _>>())
        };
        let (graph, outputs) = match plan {
            // `capture_planned` would make the trace's calls once more, to compare two captures.
            true => pool
                .rehearse(&origin, options, &mut body)
                .and_then(|rehearsal| pool.capture_rehearsed(&origin, &rehearsal, body)),
            false => pool.capture_with(&origin, options, body),
        }?;
        outputs.into_iter().for_each(|(block, buffer)| self.blocks[block] = Some(buffer));
        graph.replay(&origin)?;
        origin.synchronize()?;
        Ok(graph)
    }

    /// Makes `calls`, but frees only the capture's `own` blocks: the others will be needed again.
    fn rehearse(
        &mut self,
        capture: &Capture,
        calls: Calls<'_>,
        own: &HashSet<usize>,
    ) -> Result<()> {
        calls.iter().try_for_each(|&(line, call)| match call {
            Call::Free { block } if !own.contains(&block) => {
                capture.release(&mut self.blocks[block]);
                Ok(())
            }
            _ => self.call(line, call),
        })
    }

    fn timed(&mut self, calls: Calls<'_>) -> Result<()> {
        let start = Instant::now();
        calls.iter().try_for_each(|&(line, call)| self.call(line, call))?;
        self.outcome.time += start.elapsed();
        self.outcome.calls += calls.len() as u64;
        Ok(())
    }

    #[inline]
    fn call(&mut self, line: usize, call: Call) -> Result<()> {
        self.line = line;
        match call {
            Call::Alloc { block, bytes, stream } => {
                self.asked.extend((bytes > 0).then_some(line));
                let buffer = self.alloc.allocate(bytes, &self.streams[stream])?;
                self.outcome.addresses[block] = buffer.address();
                self.blocks[block] = Some(buffer);
            }
            Call::Free { block } => self.blocks[block] = None,
            _ => return Err(Error::other("this version cannot replay the line")),
        }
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

/// The most requested bytes that are live at once. A rehearsal has more, as it cannot free earlier blocks.
pub fn peak_live_bytes(trace: &Trace) -> u64 {
    let (mut sizes, mut live, mut peak) = (vec![0; trace.blocks.len()], 0, 0);
    for &(_, call) in &trace.calls {
        match call {
            Call::Alloc { block, bytes, .. } => {
                (sizes[block], live) = (bytes as u64, live + bytes as u64)
            }
            Call::Free { block } => live -= sizes[block],
            _ => {}
        }
        peak = live.max(peak);
    }
    peak
}
