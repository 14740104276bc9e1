//! Trains a small network through a graph tree, with forward and backward graphs and a branch that
//! depends on the data. It fails unless every loss equals that of an uncaptured run.

mod ops;

use graphpool::{Allocator, Buffer, GraphTree, Input, Result, Stream, TreeOptions};
use ops::{Matrix, Ops, ensure};

const BATCH: u64 = 32;
const WIDTH: u64 = 16;
const HIDDEN: u64 = 64;
const STEPS: u64 = 200;
const RATE: f32 = 0.25;

fn main() -> Result<()> {
    let alloc = Allocator::for_device(0)?;
    ops::announce(alloc.device());
    let stream = alloc.device().new_stream()?;
    let ops = Ops::new(&alloc, &stream)?;

    let mut tree = GraphTree::with_options(&alloc, TreeOptions::default().name("train"));
    let captured = train(&ops, &stream, &mut tree)?;
    // A tree with no room for calls runs them all uncaptured.
    let mut no_graphs = GraphTree::with_options(&alloc, TreeOptions::default().max_path(0));
    let uncaptured = train(&ops, &stream, &mut no_graphs)?;

    println!("step  loss from graphs  loss uncaptured");
    for step in (0..captured.len()).step_by(40).chain([captured.len() - 1]) {
        println!("{step:>4}  {:>16.6}  {:>15.6}", captured[step], uncaptured[step]);
    }
    let stats = tree.stats();
    println!(
        "\n{tree}\n\n{} warm-ups, {} recordings, {} replays",
        stats.warm_ups, stats.recordings, stats.replays
    );

    ensure(captured == uncaptured, "the losses differ")?;
    ensure(no_graphs.stats().uncaptured_for_path == 3 * STEPS, "the reference run used graphs")?;
    ensure(captured[captured.len() - 1] < captured[0] / 2.0, "the network did not learn")?;
    ensure(stats.graphs == 5, "both branches should have been recorded, once each")?;

    alloc.verify()?;
    drop((tree, no_graphs));
    alloc.trim().map(drop)
}

/// Learns to reproduce its input, through a shared trunk and one of two heads. Returns the losses.
fn train(ops: &Ops, stream: &Stream, tree: &mut GraphTree<(&str, usize)>) -> Result<Vec<f32>> {
    let (x, trunk) = (ops.empty(BATCH, WIDTH)?, ops.empty(WIDTH, HIDDEN)?);
    let heads = [ops.empty(HIDDEN, WIDTH)?, ops.empty(HIDDEN, WIDTH)?];
    for (seed, weights) in (0..).zip([&trunk, &heads[0], &heads[1]]) {
        ops.randomize(weights, seed)?;
    }

    let mut losses = Vec::new();
    for step in 0..STEPS {
        tree.step();
        ops.randomize(&x, 100 + step)?;

        let inputs = [Input::from(&x.data), Input::fixed(&trunk.data)];
        let [hidden] = fixed_size(tree.run(("trunk", 0), stream, inputs, |inputs| {
            let [x, trunk] = matrices(inputs, [WIDTH, HIDDEN]);
            Ok(vec![ops.relu(&ops.matmul(&x, &trunk)?)?.data])
        })?);

        // The branch: the first activation picks the head.
        let choice = usize::from(hidden.view(0..4)?.read::<f32>(stream)?[0] > 0.0);
        let head = &heads[choice];

        let inputs = [Input::from(&x.data), Input::from(&hidden), Input::fixed(&head.data)];
        let [error] = fixed_size(tree.run(("head", choice), stream, inputs, |inputs| {
            let [x, hidden, head] = matrices(inputs, [WIDTH, HIDDEN, WIDTH]);
            Ok(vec![ops.add(&ops.matmul(&hidden, &head)?, -1.0, &x)?.data])
        })?);
        losses.push(error.read::<f32>(stream)?.iter().map(|error| error * error).sum());

        // The saved outputs go by value, so that the backward graph can reuse their bytes.
        let [to_trunk, to_head] =
            [&trunk, head].map(|weights| Input::fixed(&weights.data).written());
        let inputs = [Input::from(&x.data), hidden.into(), error.into(), to_trunk, to_head];
        tree.run(("backward", choice), stream, inputs, |inputs| {
            let [x, hidden, error, trunk, head] =
                matrices(inputs, [WIDTH, HIDDEN, WIDTH, HIDDEN, WIDTH]);
            let gradient =
                ops.relu_gradient(&ops.matmul(&error, &ops.transpose(&head)?)?, &hidden)?;
            ops.update(&head, -RATE, &ops.matmul(&ops.transpose(&hidden)?, &error)?)?;
            drop((hidden, error));
            ops.update(&trunk, -RATE, &ops.matmul(&ops.transpose(&x)?, &gradient)?)?;
            Ok(vec![])
        })?;
    }
    Ok(losses)
}

fn fixed_size<const N: usize>(buffers: Vec<Buffer>) -> [Buffer; N] {
    buffers.try_into().expect("as many buffers as were passed or returned")
}

fn matrices<const N: usize>(buffers: Vec<Buffer>, columns: [u64; N]) -> [Matrix; N] {
    let mut columns = columns.into_iter();
    fixed_size(buffers)
        .map(|buffer| Matrix::new(buffer, columns.next().expect("both have N items")))
}
