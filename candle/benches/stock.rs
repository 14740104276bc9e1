//! Whole jobs from graphs, beside plain candle with the models of candle-transformers. Prints a table, and exits
//! with 1 if a target is missed or the results differ.
//!
//! The hook is chosen as a process starts, so each way has a process of its own. They take short turns.

#[path = "../tests/common/mod.rs"]
mod common;

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::Instant;

use candle_core::{DType, Device, Error, Result, Tensor};
use candle_nn::Optimizer;
use common::stock::{self, Embedder, VOCABULARY, config, with};
use common::training::{Transformer, rate};
use common::weights::Weights;
use common::{difference, row, tokens, values};
use graphpool_candle::llama::{Config, Engine, EngineOptions, Model, Request};
use graphpool_candle::{AdamW, Tree};
use serde_json::json;

/// Does the work of a numbered turn, and returns its results.
type Turn = Box<dyn FnMut(usize) -> Result<Vec<f32>>>;

#[derive(Clone, Copy)]
struct Job {
    title: &'static str,
    /// Is told whether to use graphs.
    start: fn(bool, &Device) -> Result<Turn>,
    turns: usize,
    /// How many tokens, steps or requests a turn has.
    units: usize,
    /// How many times as fast graphs must be as the faster way without them.
    target: f64,
    /// How far the results may differ.
    tolerance: f32,
}

const NO_SLOWER: f64 = 1.0 / 1.05;

const JOBS: [Job; 6] = [
    Job {
        title: "Decoding, bf16; a token",
        start: |graphs, on| decode(DType::BF16, graphs, on),
        turns: 8,
        units: 96,
        target: 3.0,
        tolerance: f32::INFINITY,
    },
    Job {
        title: "Decoding, f32; a token",
        start: |graphs, on| decode(DType::F32, graphs, on),
        turns: 8,
        units: 96,
        target: 3.0,
        tolerance: 0.0,
    },
    Job {
        title: "Training; a step",
        start: train,
        turns: 20,
        units: 20,
        target: 3.0,
        tolerance: 0.01,
    },
    Job {
        title: "bert, mixed shapes; a request",
        start: embed,
        turns: 200,
        units: 20,
        target: NO_SLOWER,
        tolerance: 1e-5,
    },
    Job {
        title: "Stock llama; a token",
        start: |graphs, on| wrap("llama", graphs, on),
        turns: 30,
        units: 32,
        target: NO_SLOWER,
        tolerance: 0.0,
    },
    Job {
        title: "Stock smollm3; a token",
        start: |graphs, on| wrap("smollm3", graphs, on),
        turns: 30,
        units: 32,
        target: NO_SLOWER,
        tolerance: 0.0,
    },
];

/// Plain candle, plain candle on the hook, and graphs: whether each has the hook, and graphs.
const WAYS: [(&str, bool); 3] = [("off", false), ("on", false), ("on", true)];

fn main() -> Result<ExitCode> {
    if let Ok(order) = std::env::var("STOCK_BENCHMARK_JOB") {
        let (job, graphs): (usize, bool) = serde_json::from_str(&order).map_err(Error::wrap)?;
        return take_turns(&JOBS[job], graphs).map(|()| ExitCode::SUCCESS);
    }
    println!(
        "| ms | Plain | Hooked | Graphs | Times as fast | Equal results | Greatest difference |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|");
    let mut code = ExitCode::SUCCESS;
    for (index, job) in JOBS.iter().enumerate() {
        let [(plain, expected), (hooked, _), (graphs, actual)] = measure(index)?;
        let (speed, difference) = (plain.min(hooked) / graphs, difference(&actual, &expected));
        let equal =
            actual.iter().zip(&expected).filter(|(actual, expected)| actual == expected).count();
        let (title, all) = (job.title, expected.len());
        println!(
            "| {title} | {plain:.2} | {hooked:.2} | {graphs:.2} | {speed:.2} | {equal} of {all} | {difference:.0e} |"
        );
        if speed < job.target || difference > job.tolerance {
            eprintln!("Missed: {title}");
            code = ExitCode::FAILURE;
        }
    }
    Ok(code)
}

/// For each way, the mean milliseconds for a unit, and all the results. Only the first turn is left out of the
/// time, since candle loads its kernels in that.
fn measure(index: usize) -> Result<[(f64, Vec<f32>); 3]> {
    let spawn = |&(hook, graphs): &(&str, bool)| {
        let mut command = Command::new(std::env::current_exe()?);
        command
            .env("STOCK_BENCHMARK_JOB", json!([index, graphs]).to_string())
            .env("GRAPHPOOL_HOOK", hook);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()
    };
    let mut children = WAYS.iter().map(spawn).collect::<std::io::Result<Vec<_>>>()?;
    let (Job { turns, units, .. }, mut figures) = (JOBS[index], [const { (0.0, Vec::new()) }; 3]);
    for turn in 0..=turns {
        for (child, (time, results)) in children.iter_mut().zip(&mut figures) {
            let (seconds, new) = give_turn(child)?;
            *time += if turn == 0 { 0.0 } else { seconds * 1e3 / (turns * units) as f64 };
            results.extend(new);
        }
    }
    children.iter_mut().try_for_each(|child| child.wait().map(drop))?;
    Ok(figures)
}

fn give_turn(child: &mut Child) -> Result<(f64, Vec<f32>)> {
    let mut answer = String::new();
    child.stdin.as_mut().unwrap().write_all(b"\n")?;
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut answer)?;
    serde_json::from_str(&answer).map_err(Error::wrap)
}

fn take_turns(job: &Job, graphs: bool) -> Result<()> {
    let mut work = (job.start)(graphs, &Device::new_cuda(0)?)?;
    for (turn, _) in std::io::stdin().lines().enumerate() {
        let start = Instant::now();
        let results = work(turn)?;
        println!("{}", json!([start.elapsed().as_secs_f64(), results]));
    }
    Ok(())
}

/// Runs `body` in `tree` if there is one, and reads its result.
fn call(
    tree: &mut Option<Tree<usize>>,
    key: usize,
    inputs: &[Tensor],
    body: impl FnOnce(&[Tensor]) -> Result<Tensor>,
) -> Result<Vec<f32>> {
    match tree {
        Some(tree) => values(&tree.run(key, inputs, |inputs| Ok(vec![body(&inputs)?]))?[0].lend()?),
        None => values(&body(inputs)?),
    }
}

/// A turn is a prompt of 32 tokens and its answer, with the dimensions of SmolLM2-135M.
fn decode(dtype: DType, graphs: bool, device: &Device) -> Result<Turn> {
    let dimensions = json!({
        "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30,
        "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64, "max_position_embeddings": 8192,
    });
    let (config, weights) =
        (with(config("llama"), dimensions), Weights::default().builder(dtype, device));
    let (prompt, device) = (|turn| tokens(turn as u64, 32, 49152), device.clone());
    if !graphs {
        let mut decoder = stock::decoder(&config, weights)?;
        return Ok(Box::new(move |turn| {
            let chosen = stock::generate(&mut decoder, &row(&prompt(turn), &device)?, 96)?;
            Ok(chosen.into_iter().map(|token| token as f32).collect())
        }));
    }
    let model = Model::new(Config::from_json(&config.to_string())?, &weights)?;
    let mut engine = Engine::new(model, EngineOptions::default())?;
    Ok(Box::new(move |turn| {
        engine.submit(Request::new(prompt(turn), 96))?;
        let mut chosen = Vec::new();
        while !engine.is_idle() {
            chosen.extend(engine.step()?.iter().map(|event| event.token as f32));
        }
        Ok(chosen)
    }))
}

/// Four layers that are 128 wide, on 16 sequences of 32 tokens, with a rate that changes at each step.
fn train(graphs: bool, device: &Device) -> Result<Turn> {
    fn with(
        mut optimizer: impl Optimizer + 'static,
        model: Transformer,
        mut tree: Option<Tree<usize>>,
    ) -> Turn {
        let mut step = move |step| {
            optimizer.set_learning_rate(rate(1e-3, step, 420));
            call(&mut tree, 0, &[model.batch(step, 16)?], |inputs| {
                let loss = model.loss(&inputs[0])?;
                optimizer.backward_step(&loss).map(|()| loss)
            })
        };
        Box::new(move |turn| (20 * turn..20 * turn + 20).map(|index| Ok(step(index)?[0])).collect())
    }
    let model = Transformer::new(4, 128, 32, device)?;
    Ok(match graphs {
        true => with(AdamW::new_lr(model.variables(), 0.0)?, model, Some(Tree::new(device)?)),
        false => with(candle_nn::AdamW::new_lr(model.variables(), 0.0)?, model, None),
    })
}

/// Each request has from 1 to 32 sentences, padded to the longest, which has from 8 to 128 tokens.
fn embed(graphs: bool, device: &Device) -> Result<Turn> {
    let (model, device) =
        (Embedder::new(Weights::default().builder(DType::F32, device))?, device.clone());
    let (mut tree, mut random) =
        (graphs.then(|| Tree::new(&device)).transpose()?, fastrand::Rng::with_seed(1));
    let mut request = move |_| {
        let shape = (random.usize(1..=32), random.usize(8..=128));
        let tokens = Tensor::from_vec(
            tokens(random.u64(..), shape.0 * shape.1, VOCABULARY),
            shape,
            &device,
        )?;
        let mask = tokens.ones_like()?;
        Ok(call(&mut tree, 0, &[tokens, mask], |inputs| model.embed(&inputs[0], &inputs[1]))?[0])
    };
    Ok(Box::new(move |_| (0..20).map(&mut request).collect()))
}

/// A stock decoder of 8 layers that are 1,024 wide, with each position as a key. None of its graphs can last.
fn wrap(family: &str, graphs: bool, device: &Device) -> Result<Turn> {
    let dimensions = json!({
        "hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 8, "num_attention_heads": 16,
        "num_key_value_heads": 4,
    });
    let weights = Weights::default().builder(DType::BF16, device);
    let (mut decoder, device) =
        (stock::decoder(&with(config(family), dimensions), weights)?, device.clone());
    let mut tree = graphs.then(|| Tree::new(&device)).transpose()?;
    Ok(Box::new(move |turn| {
        let text = tokens(turn as u64, 40, VOCABULARY);
        decoder(&row(&text[..8], &device)?, 0)?;
        let step = |position| {
            let token = [row(&text[position..=position], &device)?];
            Ok(call(&mut tree, position, &token, |inputs| decoder(&inputs[0], position))?[0])
        };
        (8..40).map(step).collect()
    }))
}
