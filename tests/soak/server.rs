//! A thread that captures graphs into one pool, replays them on either of two streams, and evicts them.

use graphpool::{Buffer, Capture, CaptureMode, CaptureOptions, Graph, Pool, Result, Stream};

use crate::tagged::{self, SCRATCH, Tagged};
use crate::tally::Kind;
use crate::world::{Actor, KIB, MIB, World};

const MOST_GRAPHS: usize = 6;

pub struct Server {
    streams: [Stream; 2],
    pool: Pool,
    models: Vec<Model>,
}

/// Its output is its input plus its weights, which only the graph's pin keeps.
struct Model {
    graph: Graph,
    input: Buffer,
    output: Buffer,
    weights: u8,
}

impl Server {
    pub fn new(world: &World) -> Result<Self> {
        let streams = [world.new_stream()?, world.new_stream()?];
        Ok(Self { streams, pool: world.alloc.private_pool(), models: Vec::new() })
    }

    fn capture(&mut self, world: &World, doing: &mut &'static str) -> Result<()> {
        let [global, forked, planned] = [(); 3].map(|()| fastrand::u32(..3) == 0);
        *doing = if global { "capturing in global mode" } else { "capturing" };
        let [main, side] = &self.streams;
        let (input, weights) = (Tagged::new(world, KIB, main)?, Tagged::new(world, KIB, main)?);
        main.synchronize()?;
        let sizes = [(); 3].map(|()| fastrand::usize(KIB..3 * MIB));
        let body = |_: &Capture| {
            let mut last = world.alloc.allocate(KIB, main)?;
            last.copy_from(main, &input.buffer)?;
            for (layer, bytes) in sizes.into_iter().enumerate() {
                let fork = (forked && layer == 1).then_some(side);
                let (scratch, stream) = (world.alloc.allocate(bytes, main)?, fork.unwrap_or(main));
                fork.map(|fork| fork.wait_for(main)).transpose()?;
                scratch.fill(stream, SCRATCH)?;
                let next = scratch.view(0..KIB)?;
                next.copy_from(stream, &last)?;
                fork.map(|fork| main.wait_for(fork)).transpose()?;
                last = next;
            }
            world.delay(main)?;
            world.add(main, &last, &weights.buffer).map(|()| last)
        };
        let mode = if global { CaptureMode::Global } else { CaptureMode::ThreadLocal };
        let options = CaptureOptions::default().mode(mode).transient(true);
        let (graph, output) = match planned {
            true => self.pool.capture_planned(main, options, body),
            false => self.pool.capture_with(main, options, body),
        }?;
        self.models.push(Model { graph, input: input.buffer, output, weights: weights.tag });
        world.tally.add(Kind::Capture, 1);
        world.tally.add(Kind::GlobalCapture, global.into());
        world.tally.add(Kind::ForkedCapture, forked.into());
        world.tally.add(Kind::PlannedCapture, planned.into());
        Ok(())
    }

    /// An eviction comes while the replay is in flight.
    fn replay(&mut self, world: &World, evict: bool) -> Result<()> {
        let Some(index) = fastrand::choice(0..self.models.len()) else { return Ok(()) };
        let (model, stream) = (&self.models[index], &self.streams[fastrand::usize(..2)]);
        let input = fastrand::u8(..);
        model.input.write(stream, &[input; KIB])?;
        model.graph.replay(stream)?;
        world.tally.add(Kind::Replay, 1);
        let (output, expected) = (model.output.clone(), input.wrapping_add(model.weights));
        if evict {
            self.models.swap_remove(index);
            self.pool.trim()?;
            world.tally.add(Kind::Eviction, 1);
        }
        tagged::check(world, &output, stream, expected)
    }
}

impl Actor for Server {
    fn step(&mut self, world: &World, doing: &mut &'static str) -> Result<()> {
        *doing = "replaying";
        match fastrand::u32(..4) {
            0 if self.models.len() < MOST_GRAPHS => self.capture(world, doing),
            choice => self.replay(world, choice == 0),
        }
    }

    fn give_way(&mut self, world: &World) -> Result<()> {
        self.replay(world, true)
    }
}
