//! Plants five bugs that graphs invite, and prints what graphpool says about each.

mod ops;

use graphpool::{
    Allocator, CaptureOptions, Checks, Error, GraphSet, GraphTree, Pool, PoolOptions, Result,
    Stream,
};
use ops::{Matrix, Ops, ensure};

const WIDTH: u64 = 256;

struct Lab {
    alloc: Allocator,
    stream: Stream,
    pool: Pool,
    ops: Ops,
}

fn main() -> Result<()> {
    let alloc = Allocator::for_device(0)?;
    ops::announce(alloc.device());
    // A debug build starts at this level. So does any build with GRAPHPOOL_CHECKS=full.
    alloc.set_checks(Checks::Full);
    let stream = alloc.device().new_stream()?;
    let pool = alloc.private_pool_with(PoolOptions::default().name("decode"));
    let lab = Lab { ops: Ops::new(&alloc, &stream)?, alloc, stream, pool };

    lab.a_dropped_input()?;
    lab.an_overrun()?;
    lab.a_stale_read()?;
    lab.a_retained_model()?;
    lab.a_frozen_counter()?;

    drop((lab.ops, lab.pool));
    lab.alloc.trim()?;
    ensure(lab.alloc.stats().reserved_bytes == 0, "memory was left reserved")
}

/// Prints the error that a planted bug has caused, which must be of the `expected` kind.
fn show<T>(result: Result<T>, expected: fn(&Error) -> bool) -> Result<()> {
    match result {
        Err(error) if expected(&error) => println!("error: {error}\n"),
        other => return other.and(ensure(false, "the bug was not caught")),
    }
    Ok(())
}

impl Lab {
    #[track_caller]
    fn random(&self, rows: u64) -> Result<Matrix> {
        let matrix = self.ops.empty(rows, WIDTH)?;
        self.ops.randomize(&matrix, rows).map(|()| matrix)
    }

    /// `relu` of whatever is at `address`, as a framework with bare pointers would launch it.
    fn relu_at(&self, address: u64) -> Result<Matrix> {
        let output = self.ops.empty(1, WIDTH)?;
        self.ops.relu_unchecked(output.data.address(), address, WIDTH).map(|()| output)
    }

    fn a_dropped_input(&self) -> Result<()> {
        println!("1. An input is dropped after its capture. The graph has pinned it:\n");
        let input = self.random(1)?;
        let (address, expected) = (input.data.address(), self.ops.relu(&input)?);
        let (graph, output) = self.pool.capture(&self.stream, |_| self.relu_at(address))?;
        drop(input);
        let _over = self.random(1)?;
        graph.replay(&self.stream)?;
        let [output, expected] = [output, expected].map(|x| x.data.read::<f32>(&self.stream));
        ensure(output? == expected?, "the replay is wrong")?;
        graph.pins().iter().for_each(|pin| println!("{}\n", pin.block));

        println!("Dropped before a capture, it is too late to pin:\n");
        let address = self.random(1)?.data.address();
        let captured = self.pool.capture(&self.stream, |_| self.relu_at(address));
        show(captured, |error| matches!(error, Error::Audit(_)))
    }

    fn an_overrun(&self) -> Result<()> {
        println!("2. A kernel writes one value too many:\n");
        let input = self.random(2)?;
        let (graph, _output) = self.pool.capture(&self.stream, |_| {
            let output = self.ops.empty(1, WIDTH)?;
            self.ops.relu_unchecked(output.data.address(), input.data.address(), WIDTH + 1)?;
            Ok(output)
        })?;
        graph.replay(&self.stream)?;
        show(self.alloc.verify(), |error| matches!(error, Error::Corruption(_)))
    }

    fn a_stale_read(&self) -> Result<()> {
        println!(
            "3. Scratch memory is read after it has been dropped. The audit sees the pointer:\n"
        );
        let input = self.random(1)?;
        let capture = |options| {
            self.pool.capture_with(&self.stream, options, |_| {
                let stale = self.ops.relu(&input)?.data.address();
                let output = self.ops.empty(WIDTH, 1)?;
                self.ops.transpose_unchecked(output.data.address(), stale, 1, WIDTH)?;
                Ok(output)
            })
        };
        show(capture(CaptureOptions::default()), |error| matches!(error, Error::Audit(_)))?;

        println!("Had it not, the replay would have carried poison into the output:\n");
        let (graph, output) = capture(CaptureOptions::default().lenient(true))?;
        graph.replay(&self.stream)?;
        show(output.data.read::<f32>(&self.stream), |error| matches!(error, Error::Corruption(_)))
    }

    fn a_retained_model(&self) -> Result<()> {
        println!("4. A model is dropped, but a cache of its graphs is not:\n");
        let mut cache =
            GraphSet::new(self.alloc.private_pool_with(PoolOptions::default().name("compiled")));
        let input = self.random(1)?;
        let scope = self.alloc.leak_scope(|| {
            let model: Vec<_> = (0..8).map(|_| self.random(WIDTH)).collect::<Result<_>>()?;
            cache.capture("forward", &self.stream, |_| {
                model.iter().try_fold(input.clone(), |x, weights| self.ops.matmul(&x, weights))
            })
        });
        show(scope, |error| matches!(error, Error::Retained(_)))
    }

    fn a_frozen_counter(&self) -> Result<()> {
        println!("5. A closure scales by its step number, which a graph would freeze:\n");
        let (mut tree, input) = (GraphTree::new(&self.alloc), self.random(1)?);
        for step in 1..=3u8 {
            // A tree that is not frozen would warn, and carry on with no graph.
            tree.set_frozen(step == 3);
            tree.step();
            let result = tree.run("decay", &self.stream, [&input.data], |mut x| {
                let x = Matrix::new(x.remove(0), WIDTH);
                Ok(vec![self.ops.add(&x, 1.0 / f32::from(step), &x)?.data])
            });
            match step {
                3 => show(result, |error| matches!(error, Error::Diverged(_)))?,
                _ => drop(result?),
            }
        }
        Ok(())
    }
}
