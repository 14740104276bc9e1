//! Random programs against a shadow model, on real bytes.
//!
//! Each block is filled with a tag, and copied to a witness on the streams that use it. Work runs
//! late, so bytes that are reused or unmapped too soon show as a wrong witness or a device fault.
//! `fuzz/targets/model.rs` runs the same model on programs of its own.

use std::cell::Cell;
use std::os::unix::net::UnixStream;
use std::rc::Rc;

use graphpool::{
    Allocator, Buffer, CaptureOptions, Checkpoint, Error, Graph, GrowableBuffer, Pool, Result,
    Stats, Stream,
};
use proptest::prelude::*;

use crate::registry::Registry;
use crate::rig::*;

pub const STREAMS: usize = 3;
pub const POOLS: usize = 2;
const LIMIT: u64 = 40 << 20;

/// One of however many there are when the step is reached.
#[derive(Clone, Copy, Debug)]
pub struct Pick(pub u8);

impl Pick {
    fn among<T>(self, all: &[T]) -> usize {
        usize::from(self.0) % all.len()
    }

    fn get<T>(self, all: &[T]) -> &T {
        &all[self.among(all)]
    }
}

#[derive(Clone, Debug)]
pub enum Step {
    Allocate {
        bytes: usize,
        stream: usize,
    },
    Use {
        block: Pick,
        stream: usize,
    },
    Free(Pick),
    Synchronize(usize),
    Trim,
    Capture {
        pool: usize,
        stream: usize,
        steps: Vec<Captured>,
    },
    Replay {
        graph: Pick,
        stream: usize,
    },
    DropGraph(Pick),
    UseOutput {
        output: Pick,
        stream: usize,
    },
    Checkpoint {
        pool: usize,
    },
    Restore(Pick),
    AllocateGrowable {
        bytes: usize,
        stream: usize,
    },
    Resize {
        block: Pick,
        bytes: usize,
    },
    /// The block goes to a receiver, and its sender drops it.
    Send(Pick),
    DropReceived(Pick),
    SleepAndWake {
        keeps_copy: bool,
    },
}

#[derive(Clone, Debug)]
pub enum Captured {
    Allocate { bytes: usize, stream: usize },
    Use { block: Pick, stream: usize },
    Free(Pick),
    Wait { stream: usize, other: usize },
    UseOutside { block: Pick, stream: usize },
}

fn programs() -> impl Strategy<Value = Vec<Step>> {
    let bytes = || prop_oneof![1..4 * KIB, 1..MIB, MIB..7 * MIB];
    let (stream, index) = (|| 0..STREAMS, || any::<u8>().prop_map(Pick));
    let captured = prop_oneof![
        4 => (bytes(), stream()).prop_map(|(bytes, stream)| Captured::Allocate { bytes, stream }),
        2 => (index(), stream()).prop_map(|(block, stream)| Captured::Use { block, stream }),
        4 => index().prop_map(Captured::Free),
        1 => (index(), stream()).prop_map(|(block, stream)| Captured::UseOutside { block, stream }),
        1 => (stream(), stream()).prop_map(|(stream, other)| Captured::Wait { stream, other }),
    ];
    let capture = (0..POOLS, stream(), prop::collection::vec(captured, 0..20));
    let step = prop_oneof![
        8 => (bytes(), stream()).prop_map(|(bytes, stream)| Step::Allocate { bytes, stream }),
        4 => (index(), stream()).prop_map(|(block, stream)| Step::Use { block, stream }),
        7 => index().prop_map(Step::Free),
        1 => stream().prop_map(Step::Synchronize),
        1 => Just(Step::Trim),
        2 => capture.prop_map(|(pool, stream, steps)| Step::Capture { pool, stream, steps }),
        3 => (index(), stream()).prop_map(|(graph, stream)| Step::Replay { graph, stream }),
        1 => index().prop_map(Step::DropGraph),
        2 => (index(), stream()).prop_map(|(output, stream)| Step::UseOutput { output, stream }),
        1 => (0..POOLS).prop_map(|pool| Step::Checkpoint { pool }),
        2 => index().prop_map(Step::Restore),
        2 => (bytes(), stream()).prop_map(|(bytes, stream)| Step::AllocateGrowable { bytes, stream }),
        4 => (index(), bytes()).prop_map(|(block, bytes)| Step::Resize { block, bytes }),
        1 => index().prop_map(Step::Send),
        1 => index().prop_map(Step::DropReceived),
        1 => any::<bool>().prop_map(|keeps_copy| Step::SleepAndWake { keeps_copy }),
    ];
    prop::collection::vec(step, 0..100)
}

struct Tagged {
    buffer: Buffer,
    serial: u64,
    tag: u8,
    stream: usize,
    /// A restore has left it out, so it is not live and later captures may overlay it.
    transient: bool,
    /// Only if the block is growable. Its graphs follow its length even when it has been freed.
    growable: Option<(GrowableBuffer, Rc<Cell<usize>>)>,
}

/// A copy of a block, made whenever its stream gets round to it.
struct Witness {
    copy: Buffer,
    tag: u8,
}

struct Recorded {
    graph: Graph,
    pool: usize,
    outputs: Vec<Tagged>,
    witnesses: Vec<Witness>,
    /// The present length of each growable block that it reads, and the length that it was captured with.
    needs: Vec<(Rc<Cell<usize>>, usize)>,
    reads_outside: bool,
    /// The number of its latest replay, or 0.
    replayed: u64,
}

struct Saved {
    checkpoint: Checkpoint,
    pool: usize,
    serials: Vec<u64>,
}

pub struct Model<'a> {
    rig: &'a Rig,
    /// The witnesses' own allocator, so that they stay out of the statistics.
    court: Allocator,
    streams: [Stream; STREAMS],
    pools: [Pool; POOLS],
    live: Vec<Tagged>,
    /// Each as its receiver has it.
    sent: Vec<Tagged>,
    registry: Registry,
    graphs: Vec<Recorded>,
    witnesses: Vec<Witness>,
    checkpoints: Vec<Saved>,
    /// How many replays each pool has had.
    replays: [u64; POOLS],
    expected: Stats,
}

impl Model<'_> {
    fn step(&mut self, step: &Step) -> Result<()> {
        match *step {
            Step::Allocate { bytes, stream } => {
                let block = self.allocate(bytes, stream, &[])?;
                self.live.extend(block);
            }
            Step::Use { block, stream } if !self.live.is_empty() => {
                let witness = self.witness(block.get(&self.live), stream)?;
                self.witnesses.push(witness);
            }
            Step::Free(block) if !self.live.is_empty() => {
                let block = self.live.swap_remove(block.among(&self.live));
                let witness = self.witness(&block, block.stream)?;
                self.witnesses.push(witness);
                self.free(block);
            }
            Step::Synchronize(stream) => self.streams[stream].synchronize()?,
            Step::Trim => _ = self.rig.alloc.trim()?,
            Step::Capture { pool, stream, ref steps } => self.capture(pool, stream, steps)?,
            Step::Replay { graph, stream } if !self.graphs.is_empty() => {
                self.replay(graph.among(&self.graphs), stream)?
            }
            Step::DropGraph(graph) if !self.graphs.is_empty() => {
                self.drop_graph(graph.among(&self.graphs))
            }
            Step::UseOutput { output, stream } => self.use_output(output, stream)?,
            Step::Checkpoint { pool } => {
                let serials = self.held(pool).map(|block| block.serial).collect();
                let checkpoint = self.pools[pool].checkpoint()?;
                self.checkpoints.push(Saved { checkpoint, pool, serials });
            }
            Step::Restore(saved) if !self.checkpoints.is_empty() => self.restore(saved)?,
            Step::AllocateGrowable { bytes, stream } => self.allocate_growable(bytes, stream)?,
            Step::Resize { block, bytes } => self.resize(block, bytes)?,
            Step::Send(block) if !self.live.is_empty() => self.send(block)?,
            Step::DropReceived(block) if !self.sent.is_empty() => self.drop_received(block)?,
            Step::SleepAndWake { keeps_copy } => {
                self.rig.alloc.keep_host_copies(keeps_copy);
                self.rig.alloc.sleep()?;
                assert!(self.rig.reserved() == 0 || !self.sent.is_empty());
                self.rig.alloc.wake()?;
            }
            _ => {}
        }
        Ok(())
    }

    /// A graph is refused exactly while some block is shorter than it was in the capture.
    fn replay(&mut self, index: usize, stream: usize) -> Result<()> {
        let (recorded, on) = (&mut self.graphs[index], &self.streams[stream]);
        if recorded.reads_outside {
            self.streams.iter().try_for_each(|other| on.wait_for(other))?;
        }
        let replayed = recorded.graph.replay(on);
        if recorded.needs.iter().any(|(len, needed)| len.get() < *needed) {
            assert!(matches!(replayed, Err(Error::Shrunk { .. })), "{replayed:?}");
            return Ok(());
        }
        self.replays[recorded.pool] += 1;
        recorded.replayed = self.replays[recorded.pool];
        replayed
    }

    fn allocate_growable(&mut self, bytes: usize, stream: usize) -> Result<()> {
        let growable = match self.rig.alloc.allocate_growable(bytes, 8 * MIB, &self.streams[stream])
        {
            Err(Error::OutOfMemory(_)) => return Ok(()),
            result => result?,
        };
        let block = self.tag(growable.clone(), stream)?;
        self.live.push(Tagged { growable: Some((growable, Rc::new(bytes.into()))), ..block });
        Ok(())
    }

    fn resize(&mut self, block: Pick, bytes: usize) -> Result<()> {
        let mut growables: Vec<_> =
            self.live.iter_mut().filter(|block| block.growable.is_some()).collect();
        if growables.is_empty() {
            return Ok(());
        }
        let index = block.among(&growables);
        let Tagged { buffer, tag, stream, growable: Some((growable, len)), .. } =
            growables.swap_remove(index)
        else {
            unreachable!()
        };
        let (before, stream) = (growable.len(), &self.streams[*stream]);
        match growable.resize(bytes, stream) {
            Err(Error::OutOfMemory(_)) => return Ok(()),
            result => result?,
        }
        growable.view(before.min(bytes)..bytes)?.fill(stream, *tag)?;
        *buffer = growable.clone();
        len.set(bytes);
        if bytes != before {
            self.count_free(before);
            self.count_allocation(bytes);
        }
        Ok(())
    }

    fn send(&mut self, block: Pick) -> Result<()> {
        let block = self.live.swap_remove(block.among(&self.live));
        let ((here, there), stream) = (UnixStream::pair().unwrap(), &self.streams[block.stream]);
        block.buffer.send(stream, &here)?;
        self.sent.push(Tagged {
            buffer: Buffer::receive(stream, &there)?,
            growable: None,
            ..block
        });
        Ok(())
    }

    fn drop_received(&mut self, block: Pick) -> Result<()> {
        let block = self.sent.swap_remove(block.among(&self.sent));
        let witness = self.witness(&block, block.stream)?;
        self.witnesses.push(witness);
        self.free(block);
        // Making a stream is one of the calls that notice. Another test's child may have the socket for a moment.
        eventually("the share ends", || {
            self.rig.new_stream();
            self.rig.alloc.stats().frees == self.expected.frees
        });
        Ok(())
    }

    /// An output gives the right bytes or an error, and no error while its graph is the last to have run.
    fn use_output(&mut self, output: Pick, stream: usize) -> Result<()> {
        let outputs: Vec<_> = (self.graphs.iter())
            .flat_map(|recorded| recorded.outputs.iter().map(move |block| (recorded, block)))
            .collect();
        if outputs.is_empty() {
            return Ok(());
        }
        let (recorded, block) = *output.get(&outputs);
        // The replay may have been on any of them.
        self.streams.iter().try_for_each(|other| self.streams[stream].wait_for(other))?;
        match self.witness(block, stream) {
            Err(Error::Unwritten { .. }) => assert_eq!(recorded.replayed, 0),
            Err(Error::Overwritten(_)) => assert!(recorded.replayed < self.replays[recorded.pool]),
            witness => self.witnesses.push(witness?),
        }
        Ok(())
    }

    /// To the statistics, an output is freed when it turns transient, and allocated when it turns back.
    fn restore(&mut self, saved: Pick) -> Result<()> {
        let Saved { checkpoint, pool, serials } = saved.get(&self.checkpoints);
        self.pools[*pool].restore(checkpoint)?;
        let (mut freed, mut allocated) = (Vec::new(), Vec::new());
        let graphs = self.graphs.iter_mut().filter(|recorded| recorded.pool == *pool);
        for block in graphs.flat_map(|recorded| &mut recorded.outputs) {
            let transient = !serials.contains(&block.serial);
            if std::mem::replace(&mut block.transient, transient) != transient {
                if transient { &mut freed } else { &mut allocated }.push(block.buffer.len());
            }
        }
        freed.into_iter().for_each(|bytes| self.count_free(bytes));
        allocated.into_iter().for_each(|bytes| self.count_allocation(bytes));
        Ok(())
    }

    /// The outputs that have their bytes to themselves.
    fn held(&self, pool: usize) -> impl Iterator<Item = &Tagged> {
        let graphs = self.graphs.iter().filter(move |recorded| recorded.pool == pool);
        graphs.flat_map(|recorded| &recorded.outputs).filter(|block| !block.transient)
    }

    fn capture(&mut self, pool: usize, origin: usize, steps: &[Captured]) -> Result<()> {
        let (target, streams) = (self.pools[pool].clone(), self.streams.clone());
        let (mut blocks, mut witnesses) = (Vec::<Tagged>::new(), Vec::new());
        let (mut needs, mut reads_outside) = (Vec::new(), false);
        let options = CaptureOptions::default().stacks(false);
        let (graph, ()) = target.capture_with(&streams[origin], options, |capture| {
            streams.iter().try_for_each(|fork| fork.wait_for(capture.stream()))?;
            for step in steps {
                match *step {
                    Captured::Allocate { bytes, stream } => {
                        let block = self.allocate(bytes, stream, &blocks)?;
                        blocks.extend(block);
                    }
                    Captured::Use { block, stream } if !blocks.is_empty() => {
                        witnesses.push(self.witness(block.get(&blocks), stream)?);
                    }
                    Captured::Free(block) if !blocks.is_empty() => {
                        let block = blocks.swap_remove(block.among(&blocks));
                        witnesses.push(self.witness(&block, block.stream)?);
                        self.free(block);
                    }
                    Captured::UseOutside { block, stream } if !self.live.is_empty() => {
                        let block = block.get(&self.live);
                        witnesses.push(self.witness(block, stream)?);
                        needs.extend(
                            block.growable.iter().map(|(buffer, len)| (len.clone(), buffer.len())),
                        );
                        reads_outside = true;
                    }
                    Captured::Wait { stream, other } => {
                        streams[stream].wait_for(&streams[other])?
                    }
                    _ => {}
                }
                self.rig.alloc.validate().unwrap();
            }
            blocks.iter().for_each(|block| capture.claim(&block.buffer));
            streams.iter().try_for_each(|fork| capture.stream().wait_for(fork))
        })?;
        self.graphs.push(Recorded {
            graph,
            pool,
            outputs: blocks,
            witnesses,
            needs,
            reads_outside,
            replayed: 0,
        });
        Ok(())
    }

    /// `None` if the limit is in the way.
    fn allocate(
        &mut self,
        bytes: usize,
        stream: usize,
        in_capture: &[Tagged],
    ) -> Result<Option<Tagged>> {
        let buffer = match self.rig.alloc.allocate(bytes, &self.streams[stream]) {
            Err(Error::OutOfMemory(_)) => return Ok(None),
            result => result?,
        };
        let outputs = (0..POOLS).flat_map(|pool| self.held(pool));
        let others = self.live.iter().chain(in_capture).chain(outputs);
        assert!(
            others.map(|other| span(&other.buffer)).all(|other| !overlap(&other, &span(&buffer))),
            "live blocks overlap"
        );
        self.tag(buffer, stream).map(Some)
    }

    /// Counts a new block, and fills it.
    fn tag(&mut self, buffer: Buffer, stream: usize) -> Result<Tagged> {
        self.count_allocation(buffer.len());
        let serial = self.expected.allocations;
        let tag = (serial % 255) as u8 + 1;
        buffer.fill(&self.streams[stream], tag)?;
        Ok(Tagged { buffer, serial, tag, stream, transient: false, growable: None })
    }

    fn free(&mut self, block: Tagged) {
        if !block.transient {
            self.count_free(block.buffer.len());
        }
    }

    fn count_allocation(&mut self, bytes: usize) {
        let expected = &mut self.expected;
        expected.allocations += 1;
        expected.requested_bytes += bytes as u64;
        expected.allocated_bytes += rounded(self.rig, bytes);
        expected.peak_requested_bytes = expected.peak_requested_bytes.max(expected.requested_bytes);
        expected.peak_allocated_bytes = expected.peak_allocated_bytes.max(expected.allocated_bytes);
    }

    fn count_free(&mut self, bytes: usize) {
        self.expected.frees += 1;
        self.expected.requested_bytes -= bytes as u64;
        self.expected.allocated_bytes -= rounded(self.rig, bytes);
    }

    fn witness(&self, block: &Tagged, stream: usize) -> Result<Witness> {
        let on = &self.streams[stream];
        if stream != block.stream {
            on.wait_for(&self.streams[block.stream])?;
        }
        // A GPU would otherwise keep up with the host.
        self.rig.spin(on, 200_000);
        let copy = self.court.persistent(|| self.court.allocate(block.buffer.len(), on))?;
        copy.copy_from(on, &block.buffer)?;
        Ok(Witness { copy, tag: block.tag })
    }

    fn drop_graph(&mut self, index: usize) {
        let Recorded { outputs, witnesses, replayed, .. } = self.graphs.swap_remove(index);
        outputs.into_iter().for_each(|block| self.free(block));
        self.witnesses.extend(witnesses.into_iter().filter(|_| replayed > 0));
    }

    fn check_statistics(&self) {
        let stats = self.rig.alloc.stats();
        let exact = |s: Stats| {
            [
                s.allocations,
                s.frees,
                s.requested_bytes,
                s.allocated_bytes,
                s.peak_requested_bytes,
                s.peak_allocated_bytes,
            ]
        };
        assert_eq!(exact(stats), exact(self.expected));
        assert!(stats.allocated_bytes + stats.pending_bytes <= stats.reserved_bytes);
        assert!(
            stats.reserved_bytes <= stats.peak_reserved_bytes && stats.peak_reserved_bytes <= LIMIT
        );

        let pools =
            [self.rig.alloc.default_pool_stats(), self.pools[0].stats(), self.pools[1].stats()];
        let summed =
            |s: Stats| [s.requested_bytes, s.pending_bytes, s.reserved_bytes, s.live_blocks];
        let total = std::array::from_fn(|i| pools.iter().map(|&pool| summed(pool)[i]).sum::<u64>());
        assert_eq!(total, summed(stats));

        if let Some(host) = self.rig.device.host_control() {
            assert!(self.live.iter().all(|block| host.is_mapped(span(&block.buffer))));
            assert_eq!(
                host.mapped_bytes(),
                stats.reserved_bytes + self.court.stats().reserved_bytes
            );
        }
    }

    fn check_live_blocks(&self) {
        for (index, pool) in self.pools.iter().enumerate() {
            pool.check_live(self.held(index).map(|block| block.buffer.address())).unwrap();
        }
    }

    pub fn run(rig: &Rig, program: &[Step]) {
        rig.alloc.set_limit(Some(LIMIT));
        let mut model = Model {
            rig,
            court: Allocator::new(&rig.device),
            streams: [(); STREAMS].map(|()| rig.new_stream()),
            pools: [rig.pool.clone(), rig.alloc.private_pool()],
            live: Vec::new(),
            sent: Vec::new(),
            registry: Registry::of(&rig.alloc),
            graphs: Vec::new(),
            witnesses: Vec::new(),
            checkpoints: Vec::new(),
            replays: [0; POOLS],
            expected: Stats::default(),
        };
        for step in program {
            model.step(step).unwrap();
            rig.alloc.validate().unwrap();
            model.registry.assert_agrees_with(&rig.alloc);
            model.check_statistics();
            model.check_live_blocks();
        }
        while !model.graphs.is_empty() {
            model.drop_graph(0);
        }
        model.streams.iter().for_each(|stream| stream.synchronize().unwrap());
        model
            .witnesses
            .iter()
            .for_each(|witness| assert_holds(&witness.copy, &rig.stream, witness.tag));
        model
            .live
            .iter()
            .chain(&model.sent)
            .for_each(|block| assert_holds(&block.buffer, &rig.stream, block.tag));
    }
}

fn rounded(rig: &Rig, bytes: usize) -> u64 {
    let guard = if rig.alloc.checks() == graphpool::Checks::Full { 256 } else { 0 };
    (bytes + guard).next_multiple_of(512) as u64
}

suite! {
    fn random_programs_keep_their_bytes_and_their_statistics(rig: &Rig) {
        rig.for_each_case(96, programs(), |rig, program| Model::run(rig, &program));
    }

    /// Even asking what is behind the legacy stream would invalidate the capture.
    fn a_free_on_the_legacy_stream_spares_a_capture_of_a_blocking_one(rig: &Rig) {
        let (legacy, blocking) = (rig.device.legacy_stream(), rig.device.per_thread_stream());
        let _scope = graphpool::raw::Scope::open(&rig.alloc.private_pool(), |_| true).unwrap();
        let (block, _other) = (rig.alloc.allocate(KIB, &legacy).unwrap(), rig.buffer(KIB));
        blocking.begin_capture(graphpool::CaptureMode::ThreadLocal).unwrap();
        drop(block);
        blocking.end_capture().unwrap();
    }

    /// The legacy stream must not be made to wait for the work of the earlier scope.
    fn an_allocation_on_the_legacy_stream_spares_a_capture_of_a_blocking_one(rig: &Rig) {
        let (legacy, blocking) = (rig.device.legacy_stream(), rig.device.per_thread_stream());
        let pool = rig.alloc.private_pool();
        let open = || graphpool::raw::Scope::open(&pool, |_| true).unwrap();
        let earlier = open();
        rig.stall(&rig.stream);
        rig.scratch(KIB).unwrap();
        drop(earlier);

        let _scope = open();
        blocking.begin_capture(graphpool::CaptureMode::ThreadLocal).unwrap();
        // It may be refused, but the capture must survive.
        drop(rig.alloc.allocate(KIB, &legacy));
        blocking.end_capture().unwrap();
    }
}
