//! Work that comes and goes: threads that end, per-thread streams, and a stream for each request.

use graphpool::{Buffer, Error, Graph, Result, Stream};

use crate::tagged::{SCRATCH, Tagged, check};
use crate::tally::Kind;
use crate::world::{Actor, KIB, MIB, World};

const MOST_RESULTS: usize = 8;

pub struct Visitor {
    /// Reads the results, long after their own streams have gone.
    reader: Stream,
    weights: Tagged,
    /// Copies the weights to its output. Every visit replays it on another stream.
    graph: (Graph, Buffer),
    results: Vec<(Buffer, u8)>,
}

impl Visitor {
    pub fn new(world: &World) -> Result<Self> {
        let reader = world.new_stream()?;
        let weights = Tagged::new(world, 16 * KIB, &reader)?;
        let graph = world.alloc.private_pool().capture(&reader, |_| {
            let output = world.alloc.allocate(weights.buffer.len(), &reader)?;
            output.copy_from(&reader, &weights.buffer).map(|()| output)
        })?;
        reader.synchronize()?;
        Ok(Self { reader, weights, graph, results: Vec::new() })
    }

    /// Leaves `stream` with work still to do, as a server would.
    fn serve(&mut self, world: &World, stream: &Stream) -> Result<()> {
        let (graph, output) = &self.graph;
        let result = world.alloc.allocate(output.len(), stream)?;
        // One job in four is large enough for its cache to be passed on.
        let job =
            Tagged::new(world, if fastrand::u8(..4) == 0 { 9 * MIB } else { 64 * KIB }, stream)?;
        check(world, &job.buffer.view(0..64 * KIB)?, stream, job.tag)?;
        world.delay(stream)?;
        graph.replay(stream)?;
        result.copy_from(stream, if fastrand::bool() { output } else { &self.weights.buffer })?;
        self.reader.wait_for(stream)?;
        self.results.push((result, self.weights.tag));
        Ok(())
    }

    fn capture_on_own_stream(world: &World) -> Result<()> {
        let stream = world.alloc.device().per_thread_stream();
        let fill = |_: &_| world.alloc.allocate(4 * KIB, &stream)?.fill(&stream, SCRATCH);
        world.alloc.private_pool().capture(&stream, fill)?.0.replay(&stream)?;
        world.tally.add(Kind::PerThreadCapture, 1);
        Ok(())
    }
}

impl Actor for Visitor {
    fn step(&mut self, world: &World, doing: &mut &'static str) -> Result<()> {
        let per_thread = world.alloc.device().per_thread_stream();
        let kind = match fastrand::u8(..5) {
            _ if self.results.len() >= MOST_RESULTS => {
                *doing = "checking a result whose stream has gone";
                return self.give_way(world);
            }
            0 => {
                *doing = "capturing on a per-thread stream";
                return Self::capture_on_own_stream(world);
            }
            1 => {
                *doing = "serving on a per-thread stream";
                self.serve(world, &per_thread).map(|()| Kind::PerThreadRequest)
            }
            2 => {
                *doing = "serving on a short-lived thread";
                let thread = || self.serve(world, &per_thread).map(|()| Kind::ShortLivedThread);
                std::thread::scope(|scope| scope.spawn(thread).join())
                    .unwrap_or_else(|_| Err(Error::other("a panic")))
            }
            _ => {
                *doing = "serving on a stream of the request's own";
                self.serve(world, &world.new_stream()?).map(|()| Kind::StreamForOneRequest)
            }
        };
        kind.map(|kind| world.tally.add(kind, 1))
    }

    fn give_way(&mut self, world: &World) -> Result<()> {
        let Some(index) = fastrand::choice(0..self.results.len()) else { return Ok(()) };
        let (result, tag) = self.results.swap_remove(index);
        check(world, &result, &self.reader, tag)
    }
}
