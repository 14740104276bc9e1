//! Any three operations at once, for the races and the deadlocks that nobody has thought of.

use graphpool::history::{Level, SnapshotOptions};
use graphpool::{Buffer, Checks, Error, Graph, GraphTree, Pool, Result, Stream, TreeOptions, raw};

use crate::rig::*;

/// What the threads share.
struct Stage {
    rig: Rig,
    pool: Pool,
    /// It copies `weights` to `result`, by way of the pool's scratch.
    graph: Graph,
    weights: Buffer,
    result: Buffer,
}

/// Each has a stream to itself.
type Operation = fn(&Stage, &Stream) -> Result<()>;

const WEIGHT: u8 = 1;

fn expect(buffer: &Buffer, stream: &Stream, tag: u8) -> Result<()> {
    buffer.read::<u8>(stream).map(|bytes| assert_eq!(bytes, [tag; BYTES]))
}

impl Stage {
    fn copy(&self, source: &Buffer, stream: &Stream) -> Result<Buffer> {
        let copy = self.rig.alloc.allocate(BYTES, stream)?;
        copy.copy_from(stream, source).map(|()| copy)
    }

    fn relay(&self, stream: &Stream) -> Result<Buffer> {
        self.copy(&self.copy(&self.weights, stream)?, stream)
    }
}

const OPERATIONS: &[(&str, Operation)] = &[
    ("allocate", |stage, own| expect(&stage.relay(own)?, own, WEIGHT)),
    ("use another stream's block", |stage, own| {
        let block = stage.rig.alloc.allocate(BYTES, &stage.rig.main)?;
        own.wait_for(&stage.rig.main)?;
        block.fill(own, 2)?;
        expect(&stage.copy(&{ block }, own)?, own, 2)
    }),
    ("free an address", |stage, own| {
        raw::free_on(raw::allocate(&stage.rig.alloc, BYTES, &stage.rig.main)?, own)
    }),
    ("run out", |stage, own| {
        let mut held = Vec::new();
        loop {
            held.push(stage.rig.alloc.allocate(6 << 20, own)?);
        }
    }),
    ("replay", |stage, own| {
        stage.graph.replay(own)?;
        expect(&stage.result, own, WEIGHT)
    }),
    ("capture", |stage, own| {
        let (graph, output) = stage.pool.capture_with(own, options(), |_| stage.relay(own))?;
        graph.replay(own)?;
        output.address_on(own).map(drop)
    }),
    ("warm up", |stage, own| {
        stage.pool.warm_up_with(own, options(), |_| expect(&stage.relay(own)?, own, WEIGHT))
    }),
    ("plan in a new pool", |stage, own| {
        let pool = stage.rig.alloc.private_pool();
        let (graph, output) = pool.capture_planned(own, options(), |_| stage.relay(own))?;
        graph.replay(own)?;
        drop((graph, pool));
        expect(&output, own, WEIGHT)
    }),
    ("run a tree", |stage, own| {
        let mut tree =
            GraphTree::with_options(&stage.rig.alloc, TreeOptions::default().stacks(false));
        (0..3).try_for_each(|_| {
            let body = |inputs: Vec<Buffer>| Ok(vec![stage.copy(&inputs[0], own)?]);
            expect(&tree.run(0, own, [&stage.weights], body)?[0], own, WEIGHT)
        })
    }),
    ("open a scope", |stage, own| {
        let (pool, thread) = (stage.rig.alloc.private_pool(), shuttle::thread::current().id());
        let scope = raw::Scope::open(&pool, move |_| shuttle::thread::current().id() == thread)?;
        let output = stage.relay(own)?;
        drop((scope, pool));
        expect(&output, own, WEIGHT)
    }),
    ("restore", |stage, _| stage.pool.restore(&stage.pool.checkpoint()?)),
    ("trim", |stage, _| stage.rig.alloc.trim().map(drop)),
    ("verify", |stage, _| stage.rig.alloc.verify()),
    ("sleep a pool", |stage, _| stage.pool.sleep().and_then(|_| stage.pool.wake())),
    ("sleep", |stage, _| stage.rig.alloc.sleep().and_then(|_| stage.rig.alloc.wake())),
    ("take a snapshot", |stage, _| {
        stage.rig.alloc.set_history(Level::CallSite);
        let snapshot = stage.rig.alloc.snapshot_with(SnapshotOptions::default().symbols(false));
        for segment in snapshot.segments {
            assert_eq!(segment.blocks.iter().map(|block| block.size).sum::<u64>(), segment.size);
        }
        Ok(())
    }),
];

#[test]
fn any_three_operations_at_once() {
    race(&["all ran", "some were refused"], |rig, number| {
        let mut random = fastrand::Rng::with_seed(number);
        let checks = [Checks::Off, Checks::Audit, Checks::Audit, Checks::Full][random.usize(..4)];
        let chosen = [(); 3].map(|()| OPERATIONS[random.usize(..OPERATIONS.len())]);
        // The last of these lines is the one that has failed.
        println!("trying {:?} at {checks:?}", chosen.map(|(name, _)| name));
        rig.alloc.set_checks(checks);
        rig.alloc.set_limit(Some(20 << 20));
        let (pool, main) = (rig.alloc.private_pool(), &rig.main);
        let (weights, result) = (rig.filled(main, WEIGHT), rig.filled(main, 0));
        let body = |_: &_| {
            let scratch = rig.alloc.allocate(BYTES, main)?;
            scratch.copy_from(main, &weights)?;
            result.copy_from(main, &scratch)
        };
        let (graph, ()) = pool.capture_with(main, options(), body).unwrap();
        main.synchronize().unwrap();

        let stage = std::sync::Arc::new(Stage { rig, pool, graph, weights, result });
        let threads = chosen.map(|(_, operation)| {
            let (stage, own) = (stage.clone(), stage.rig.alloc.device().new_stream().unwrap());
            shuttle::thread::spawn(move || operation(&stage, &own))
        });
        let mut outcome = "all ran";
        for error in threads.into_iter().filter_map(|thread| thread.join().unwrap().err()) {
            use Error::*;
            let is_fair =
                matches!(error, Asleep { .. } | PoolBusy { .. } | OutOfMemory(_) | Overwritten(_));
            assert!(is_fair, "{error}");
            outcome = "some were refused";
        }

        let Stage { rig: Rig { alloc, main, .. }, graph, result, .. } = &*stage;
        alloc.wake().and_then(|()| alloc.verify()).unwrap();
        result.fill(main, 0).and_then(|()| graph.replay(main)).unwrap();
        assert_holds(result, main, WEIGHT);
        outcome
    });
}
