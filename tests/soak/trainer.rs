//! A thread that runs chains of calls through a tree with more paths than its budget has room for.

use graphpool::{Buffer, GraphTree, Result, Stream, TreeOptions};

use crate::tagged::{self, SCRATCH, Tagged};
use crate::tally::Kind;
use crate::world::{Actor, KIB, MIB, World};

pub struct Trainer {
    stream: Stream,
    tree: GraphTree<(u8, u8)>,
}

impl Trainer {
    pub fn new(world: &World) -> Result<Self> {
        let options = TreeOptions::default().max_graphs(6).max_bytes(12 * MIB as u64);
        Ok(Self {
            stream: world.new_stream()?,
            tree: GraphTree::with_options(&world.alloc, options),
        })
    }

    /// Each call adds the number in its key to its input.
    fn iterate(&mut self, world: &World) -> Result<()> {
        let stream = &self.stream;
        self.tree.step();
        let Tagged { buffer: mut state, mut tag, .. } = Tagged::new(world, KIB, stream)?;
        for depth in 0..2 {
            let number = fastrand::u8(1..=4).min(fastrand::u8(1..=4));
            let body = |inputs: Vec<Buffer>| {
                let scratch = world.alloc.allocate(usize::from(number) * MIB + KIB, stream)?;
                scratch.fill(stream, SCRATCH)?;
                let (addend, output) = (scratch.view(0..KIB)?, world.alloc.allocate(KIB, stream)?);
                addend.fill(stream, number)?;
                output.copy_from(stream, &inputs[0])?;
                world.add(stream, &output, &addend).map(|()| vec![output])
            };
            state = self.tree.run((depth, number), stream, [state], body)?.remove(0);
            tag = tag.wrapping_add(number);
        }
        tagged::check(world, &state, stream, tag)
    }
}

impl Actor for Trainer {
    fn step(&mut self, world: &World, doing: &mut &'static str) -> Result<()> {
        *doing = "running a tree";
        let (before, result, after) = (self.tree.stats(), self.iterate(world), self.tree.stats());
        let evicted =
            [before, after].map(|stats| stats.evicted_for_graphs + stats.evicted_for_bytes);
        world.tally.add(Kind::TreeRecording, after.recordings - before.recordings);
        world.tally.add(Kind::TreeReplay, after.replays - before.replays);
        world.tally.add(Kind::TreeEviction, evicted[1] - evicted[0]);
        result
    }

    fn give_way(&mut self, _: &World) -> Result<()> {
        self.tree.step();
        Ok(())
    }
}
