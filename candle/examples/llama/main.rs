//! Generates tokens at several batch sizes from graphs in one pool, and checks them against uncaptured runs.
#![forbid(unsafe_code)]

mod model;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use candle_core::{DType, Device, Result, Tensor, bail};
use clap::Parser;
use graphpool::CaptureOptions;
use graphpool_candle::Graphs;
use model::{Config, Llama, Precision, State};

/// Decodes greedily with a Llama-style model, from CUDA graphs.
#[derive(Parser)]
struct Args {
    /// A folder with config.json and .safetensors files [default: random weights, 8 layers of 1,024]
    folder: Option<PathBuf>,
    /// The batch sizes to capture
    #[arg(long, value_delimiter = ',', default_value = "1,4,16", value_parser = clap::value_parser!(u16).range(1..))]
    batches: Vec<u16>,
    /// The prompt, as token ids
    #[arg(long, value_delimiter = ',', default_value = "1,2,3,4")]
    prompt: Vec<u32>,
    /// How many tokens to generate
    #[arg(long, default_value_t = 128, value_parser = clap::value_parser!(u16).range(1..))]
    tokens: u16,
    /// The type to compute in: bf16, f16 or f32
    #[arg(long, default_value = "bf16")]
    dtype: DType,
    /// Hold the weights in 8 bits, and compute in f32
    #[arg(long, conflicts_with = "dtype")]
    quantize: bool,
}

fn main() -> ExitCode {
    run(&Args::parse()).map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run(args: &Args) -> Result<()> {
    let device = Device::new_cuda(0)?;
    let alloc = graphpool_candle::install(&device)?;
    generate(args, &device)?;

    alloc.verify().and_then(|()| alloc.trim()).map_err(candle_core::Error::wrap)?;
    println!(
        "With the model and its graphs dropped, {} bytes are reserved.",
        alloc.stats().reserved_bytes
    );
    Ok(())
}

fn generate(args: &Args, device: &Device) -> Result<()> {
    let precision = if args.quantize { Precision::Quantized } else { Precision::Dense(args.dtype) };
    let capacity = (args.prompt.len() + usize::from(args.tokens)).next_multiple_of(64);
    let model = match &args.folder {
        Some(folder) => Llama::load(folder, precision, capacity, device)?,
        None => Llama::random(Config::new(8, 1024), precision, capacity, device)?,
    };
    if let Some(token) =
        args.prompt.iter().find(|&&token| token as usize >= model.config.vocab_size)
    {
        bail!(
            "the prompt has token {token}, but the vocabulary has only {}",
            model.config.vocab_size
        );
    }

    let graphs = Graphs::with_options(device, CaptureOptions::default().transient(true))?;
    let mut captured = Vec::new();
    for &batch in &args.batches {
        let state = model.new_state(batch.into())?;
        let (graph, logits) = graphs.capture(format!("batch {batch}"), || model.step(&state))?;
        if !graph.audit().is_clean() {
            bail!("{}", graph.audit());
        }
        captured.push((state, graph, logits));
    }
    let mebibytes = graphs.pool().stats().reserved_bytes >> 20;
    println!("{} graphs share a pool of {mebibytes} MiB.", captured.len());

    for (state, graph, logits) in &captured {
        let uncaptured = decode(args, &model, state, || model.step(state))?;
        let replayed = decode(args, &model, state, || graph.replay().and_then(|()| logits.copy()))?;
        if (&replayed.tokens, &replayed.logits) != (&uncaptured.tokens, &uncaptured.logits) {
            bail!("{}: the replays differ from the uncaptured run", graph.name());
        }
        println!(
            "{}: {:.2} ms a step, and {:.2} uncaptured, with equal tokens and logits\n  {:?}",
            graph.name(),
            replayed.milliseconds,
            uncaptured.milliseconds,
            replayed.tokens[0]
        );
    }
    Ok(())
}

struct Decoded {
    /// By sequence.
    tokens: Vec<Vec<u32>>,
    logits: Vec<f32>,
    milliseconds: f64,
}

/// Runs the prompt uncaptured, and then has `step` generate the rest.
fn decode(
    args: &Args,
    model: &Llama,
    state: &State,
    step: impl Fn() -> Result<Tensor>,
) -> Result<Decoded> {
    let prompts = model::prompts(model, &args.prompt, state.tokens.dim(0)?)?;
    let mut logits = vec![model.prefill(state, &prompts)?];
    let mut tokens = vec![state.tokens.copy()?];
    prompts.device().synchronize()?;

    let start = Instant::now();
    for _ in 1..args.tokens {
        logits.push(step()?);
        tokens.push(state.tokens.copy()?);
    }
    let tokens = Tensor::cat(&tokens, 1)?.to_vec2()?;
    let milliseconds = start.elapsed().as_secs_f64() * 1e3 / f64::from((args.tokens - 1).max(1));
    Ok(Decoded { tokens, logits: Tensor::cat(&logits, 0)?.flatten_all()?.to_vec1()?, milliseconds })
}
