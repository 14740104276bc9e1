//! Captures a small network at several batch sizes in one pool, checks its replays against
//! uncaptured runs, and then catches a workspace that a capture leaves behind.

mod ops;

use graphpool::{Allocator, CaptureOptions, Error, Graph, Pool, PoolOptions, Result, Stream};
use ops::{Matrix, Ops, ensure};

const WIDTH: u64 = 128;
const HIDDEN: u64 = 1024;
const BATCHES: [u64; 4] = [1, 8, 64, 512];

fn main() -> Result<()> {
    let alloc = Allocator::for_device(0)?;
    ops::announce(alloc.device());
    let stream = alloc.device().new_stream()?;
    let pool = alloc.private_pool_with(PoolOptions::default().name("decode"));
    let mut model = Model::new(Ops::new(&alloc, &stream)?)?;

    capture_and_replay(&mut model, &pool, &stream)?;
    catch_a_workspace(&mut model, &pool, &stream)?;

    alloc.verify()?;
    drop((model, pool));
    alloc.trim()?;
    let reserved = alloc.stats().reserved_bytes;
    println!("With everything dropped and trimmed, {reserved} bytes are reserved.");
    ensure(reserved == 0, "memory was left reserved")
}

fn capture(
    model: &mut Model,
    pool: &Pool,
    stream: &Stream,
    input: &Matrix,
) -> Result<(Graph, Matrix)> {
    let options = CaptureOptions::default().name(format!("batch {}", input.rows));
    pool.capture_with(stream, options, |_| model.forward(input))
}

fn capture_and_replay(model: &mut Model, pool: &Pool, stream: &Stream) -> Result<()> {
    let mut graphs = Vec::new();
    for batch in BATCHES {
        // A graph reads its input from a fixed address, so the input is allocated outside it.
        let input = model.ops.empty(batch, WIDTH)?;
        let (graph, output) = capture(model, pool, stream, &input)?;
        graphs.push((graph, input, output));
    }
    let stats = pool.stats();
    let [reserved, live] =
        [stats.reserved_bytes, stats.peak_requested_bytes].map(|bytes| bytes as f64 / 1048576.0);
    println!(
        "{} graphs share {reserved:.1} MiB; at most {live:.1} MiB was live at once.",
        graphs.len()
    );

    for (graph, input, output) in &graphs {
        for seed in 100..103 {
            model.ops.randomize(input, seed)?;
            graph.replay(stream)?;
            let replayed = output.data.read::<f32>(stream)?;
            let uncaptured = model.forward(input)?.data.read::<f32>(stream)?;
            ensure(
                replayed == uncaptured && replayed.iter().any(|&y| y != 0.0),
                "a replay is wrong",
            )?;
        }
        println!("  {}: replays on 3 new inputs equal the uncaptured results", graph.name());
    }
    Ok(())
}

fn catch_a_workspace(model: &mut Model, pool: &Pool, stream: &Stream) -> Result<()> {
    let input = model.ops.empty(8, WIDTH)?;
    model.wants_workspace = true;

    println!("\nNow the model makes a workspace on first use, and that falls inside a capture:\n");
    match capture(model, pool, stream, &input) {
        Err(Error::Leak(report)) => println!("error: {report}\n"),
        other => return other.and(ensure(false, "the workspace was not caught")),
    }

    model.workspace = None;
    pool.capture(stream, |_| {
        pool.allocator().persistent(|| model.make_workspace())?;
        model.forward(&input)
    })?;
    println!("Allocated as persistent, it passes.");
    Ok(())
}

/// Residual blocks of two layers each.
struct Model {
    ops: Ops,
    blocks: Vec<(Matrix, Matrix)>,
    wants_workspace: bool,
    workspace: Option<Matrix>,
}

impl Model {
    fn new(ops: Ops) -> Result<Self> {
        let mut blocks = Vec::new();
        for block in 0..3 {
            let (up, down) = (ops.empty(WIDTH, HIDDEN)?, ops.empty(HIDDEN, WIDTH)?);
            ops.randomize(&up, 2 * block)?;
            ops.randomize(&down, 2 * block + 1)?;
            blocks.push((up, down));
        }
        Ok(Self { ops, blocks, wants_workspace: false, workspace: None })
    }

    fn forward(&mut self, input: &Matrix) -> Result<Matrix> {
        self.make_workspace()?;
        let ops = &self.ops;
        self.blocks.iter().try_fold(ops.relu(input)?, |x, (up, down)| {
            let hidden = ops.relu(&ops.matmul(&x, up)?)?;
            ops.add(&x, 1.0, &ops.matmul(&hidden, down)?)
        })
    }

    fn make_workspace(&mut self) -> Result<()> {
        if self.wants_workspace && self.workspace.is_none() {
            self.workspace = Some(self.ops.empty(8192, 1024)?);
        }
        Ok(())
    }
}
