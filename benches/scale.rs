//! What a unit of work costs beside 1, 10 and 100 times the usual number of things that it does not touch,
//! and how much memory many streams and threads take. Each line of JSON is one case.
//!
//! This runs on a GPU if there is one. An argument picks cases by a part of their name.

use std::sync::{Barrier, mpsc};
use std::time::Instant;

use graphpool::{
    Allocator, Buffer, Capture, CaptureOptions, Device, GraphTree, Input, Result, Stream,
};

const MIB: usize = 1 << 20;

struct Rig {
    alloc: Allocator,
    stream: Stream,
}

/// The nanoseconds of one unit of work, beside some number of things.
type Case = fn(&Rig, usize) -> Result<f64>;

/// Each case, with its usual size.
const CASES: &[(&str, usize, Case)] = &[
    ("streams: a cached allocation", 20, Rig::allocation_on_each_stream),
    ("streams: a request on a new one", 20, Rig::request_beside_streams),
    ("threads: a request on a new one", 8, Rig::request_beside_threads),
    ("pools: a new one with a graph", 30, Rig::pool_beside_pools),
    ("plain graphs: a capture and replay", 30, |rig, n| rig.graph_beside_graphs(n, false)),
    ("planned graphs: a capture and replay", 30, |rig, n| rig.graph_beside_graphs(n, true)),
    ("tree inputs: one input of a replay", 30, Rig::tree_input),
    ("open forks: an allocation in a capture", 4, Rig::allocation_beside_forks),
    ("live blocks: a capture", 10_000, Rig::capture_beside_blocks),
    ("holes: a growth", 30, Rig::growth_beside_holes),
];

/// The median nanoseconds of a `unit`, over several batches of `count`.
fn time(count: usize, mut unit: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..7 {
        let start = Instant::now();
        (0..count).try_for_each(|_| unit())?;
        times.push(start.elapsed().as_nanos() as f64 / count as f64);
    }
    times.sort_by(f64::total_cmp);
    Ok(times[times.len() / 2])
}

fn repeat<T>(count: usize, make: impl FnMut() -> Result<T>) -> Result<Vec<T>> {
    std::iter::repeat_with(make).take(count).collect()
}

impl Rig {
    fn new() -> Result<Self> {
        let device = Device::open(0)?;
        Ok(Self { alloc: Allocator::new(&device), stream: device.new_stream()? })
    }

    fn filled(&self, bytes: usize, stream: &Stream) -> Result<Buffer> {
        let buffer = self.alloc.allocate(bytes, stream)?;
        buffer.view(0..512)?.fill(stream, 1).map(|()| buffer)
    }

    fn serve(&self, bytes: usize, stream: &Stream) -> Result<()> {
        self.filled(bytes, stream).and_then(|_| stream.synchronize())
    }

    fn serve_on_new_thread(&self, bytes: usize) -> Result<()> {
        let serve = || self.serve(bytes, &self.alloc.device().per_thread_stream());
        std::thread::scope(|scope| scope.spawn(serve).join().unwrap())
    }

    /// Streams that each have a live block.
    fn streams(&self, count: usize) -> Result<Vec<(Buffer, Stream)>> {
        repeat(count, || {
            let stream = self.alloc.device().new_stream()?;
            Ok((self.alloc.allocate(4096, &stream)?, stream))
        })
    }

    fn allocation_on_each_stream(&self, count: usize) -> Result<f64> {
        let streams = self.streams(count)?;
        let mut turns = streams.iter().cycle();
        time(20_000, || self.alloc.allocate(4096, &turns.next().unwrap().1).map(drop))
    }

    fn request_beside_streams(&self, count: usize) -> Result<f64> {
        let _streams = self.streams(count)?;
        time(100, || self.serve(4096, &self.alloc.device().new_stream()?))
    }

    fn request_beside_threads(&self, count: usize) -> Result<f64> {
        let (end, (send, blocks)) = (Barrier::new(count + 1), mpsc::channel());
        let park = || {
            send.send(self.alloc.allocate(4096, &self.alloc.device().per_thread_stream())).unwrap();
            end.wait();
        };
        std::thread::scope(|scope| {
            (0..count).for_each(|_| drop(scope.spawn(park)));
            let blocks: Result<Vec<_>> = blocks.iter().take(count).collect();
            let time = blocks.and_then(|_blocks| time(30, || self.serve_on_new_thread(4096)));
            end.wait();
            time
        })
    }

    fn pool_beside_pools(&self, count: usize) -> Result<f64> {
        let body = |_: &Capture| self.filled(4096, &self.stream).map(drop);
        let new_pool = || self.alloc.private_pool().capture(&self.stream, body);
        let mut graphs = repeat(count, new_pool)?;
        time(4, || new_pool().map(|graph| graphs.push(graph)))
    }

    fn graph_beside_graphs(&self, count: usize, is_planned: bool) -> Result<f64> {
        let pool = self.alloc.private_pool();
        let body = |_: &Capture| {
            let _scratch = self.filled(64 << 10, &self.stream)?;
            self.filled(4096, &self.stream)
        };
        let new_graph = || {
            let (graph, output) = match is_planned {
                true => pool.capture_planned(&self.stream, CaptureOptions::default(), body)?,
                false => pool.capture(&self.stream, body)?,
            };
            graph.replay(&self.stream).map(|()| (graph, output))
        };
        let mut graphs = repeat(count, new_graph)?;
        time(4, || new_graph().map(|graph| graphs.push(graph)))
    }

    fn tree_input(&self, count: usize) -> Result<f64> {
        let weights = repeat(count, || self.filled(512, &self.stream))?;
        let mut tree = GraphTree::new(&self.alloc);
        let call = time(50, || {
            tree.step();
            let inputs = weights.iter().map(|weight| Input::fixed(weight).written());
            tree.run(0, &self.stream, inputs, |inputs| {
                inputs[0].fill(&self.stream, 1).map(|()| vec![])
            })
            .map(drop)
        });
        Ok(call? / count as f64)
    }

    fn allocation_beside_forks(&self, count: usize) -> Result<f64> {
        let forks = repeat(count, || self.alloc.device().new_stream())?;
        let mut cost = 0.0;
        self.alloc.private_pool().capture(&self.stream, |_| {
            forks.iter().try_for_each(|fork| fork.wait_for(&self.stream))?;
            forks.iter().try_for_each(|fork| self.filled(4096, fork).map(drop))?;
            let mut turns = forks.iter().cycle();
            cost = time(400, || self.filled(4096, turns.next().unwrap()).map(drop))?;
            forks.iter().try_for_each(|fork| self.stream.wait_for(fork))
        })?;
        Ok(cost)
    }

    fn capture_beside_blocks(&self, count: usize) -> Result<f64> {
        let blocks = repeat(count, || self.alloc.allocate(512, &self.stream))?;
        let (pool, mut random) = (self.alloc.private_pool(), fastrand::Rng::with_seed(1));
        time(20, || {
            let block = &blocks[random.usize(..count)];
            pool.capture(&self.stream, |_| block.fill(&self.stream, 1)).map(drop)
        })
    }

    /// The holes are both free spans and unmapped gaps, all too small for the new blocks.
    fn growth_beside_holes(&self, count: usize) -> Result<f64> {
        let mut blocks = Vec::new();
        let holes = repeat(count, || {
            blocks.push(self.alloc.allocate(3 * MIB / 2, &self.stream)?);
            self.alloc.allocate(9 * MIB / 2, &self.stream)
        })?;
        drop(holes);
        self.alloc.trim()?;
        time(4, || self.alloc.allocate(32 * MIB, &self.stream).map(|block| blocks.push(block)))
    }

    /// The peak of the reserved bytes, as a multiple of the peak of the live ones.
    fn footprint(&self) -> f64 {
        let stats = self.alloc.stats();
        stats.peak_reserved_bytes as f64 / stats.peak_allocated_bytes as f64
    }

    fn streams_taking_turns(&self) -> Result<f64> {
        let streams = repeat(16, || self.alloc.device().new_stream())?;
        streams.iter().cycle().take(160).try_for_each(|stream| self.serve(256 * MIB, stream))?;
        Ok(self.footprint())
    }

    fn generations_of_threads(&self) -> Result<f64> {
        let serve = || self.serve(256 * MIB, &self.alloc.device().per_thread_stream());
        for _ in 0..20 {
            let turn = std::sync::Mutex::new(());
            let work = || (0..3).try_for_each(|_| turn.lock().map(|_turn| serve()).unwrap());
            std::thread::scope(|scope| {
                [(); 4]
                    .map(|()| scope.spawn(work))
                    .into_iter()
                    .try_for_each(|worker| worker.join().unwrap())
            })?;
        }
        Ok(self.footprint())
    }

    /// The median nanoseconds to allocate `count` blocks in an empty allocator, free them and trim.
    fn grow_and_release(&self, count: usize, bytes: usize) -> Result<f64> {
        time(1, || {
            drop(repeat(count, || self.alloc.allocate(bytes, &self.stream))?);
            self.alloc.trim().map(drop)
        })
    }
}

fn main() -> Result<()> {
    let filter = std::env::args().skip(1).find(|argument| !argument.starts_with("--"));
    let is_picked = |name: &str| filter.as_ref().is_none_or(|part| name.contains(part));
    for &(name, usual, case) in CASES.iter().filter(|(name, ..)| is_picked(name)) {
        let costs = [1, 10, 100].map(|times| case(&Rig::new()?, usual * times));
        let costs = costs.into_iter().collect::<Result<Vec<_>>>()?;
        println!(r#"{{"case": "{name}", "usual": {usual}, "ns": {costs:.0?}}}"#);
    }
    type Measure = fn(&Rig) -> Result<f64>;
    let measures: [(&str, Measure); 4] = [
        ("footprint of streams", Rig::streams_taking_turns),
        ("footprint of threads", Rig::generations_of_threads),
        ("2000 blocks of 3 MiB", |rig| rig.grow_and_release(2000, 3 * MIB)),
        ("1 block of 8 GiB", |rig| rig.grow_and_release(1, 8 << 30)),
    ];
    for (name, measure) in measures.into_iter().filter(|(name, _)| is_picked(name)) {
        println!(r#"{{"measure": "{name}", "value": {:.2}}}"#, measure(&Rig::new()?)?);
    }
    Ok(())
}
