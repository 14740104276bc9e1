//! Answers prompts with a model of the Llama family. Requests join and leave one batch, which runs from graphs.
#![forbid(unsafe_code)]

mod hub;
mod printer;

use std::io::ErrorKind;
use std::process::ExitCode;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use candle_core::{DType, Device, Error, Result};
use clap::Parser;
use graphpool_candle::Sampling;
use graphpool_candle::llama::{Engine, EngineOptions, Model, Request, Tokenizer};
use printer::Printer;

const SAMPLE_PROMPTS: [&str; 3] = [
    "What is the capital of France?",
    "Name three colours.",
    "What does a GPU do, in one sentence?",
];

/// Answers prompts with a Llama, Qwen or SmolLM2 model, from CUDA graphs if there is a GPU.
#[derive(Parser)]
struct Args {
    /// A checkpoint's folder, or its name on the Hugging Face hub
    #[arg(default_value = hub::DEFAULT_MODEL)]
    model: String,
    /// A prompt; give this once for each [default: three samples]
    #[arg(short, long, allow_hyphen_values = true)]
    prompt: Vec<String>,
    /// Also take a prompt from each line of standard input, as it arrives
    #[arg(long)]
    stdin: bool,
    /// Continue each prompt as it is, without the model's chat template
    #[arg(long)]
    raw: bool,
    /// The most tokens in each answer
    #[arg(long, default_value_t = 128)]
    tokens: usize,
    /// The most prompts to answer at once
    #[arg(long, default_value_t = 16)]
    batch: usize,
    /// How freely to choose tokens; 0 always takes the likeliest
    #[arg(long, default_value_t = 0.0)]
    temperature: f64,
    /// Choose only among this many of the likeliest tokens
    #[arg(long)]
    top_k: Option<usize>,
    /// Makes the choices the same in each run
    #[arg(long)]
    seed: Option<u64>,
    /// The type to compute in: bf16, f16 or f32 [default: bf16 on a GPU, and f32 otherwise]
    #[arg(long)]
    dtype: Option<DType>,
}

impl Args {
    fn sampling(&self, request: u64) -> Sampling {
        let sampling = Sampling::temperature(self.temperature);
        let sampling = self.top_k.map_or(sampling, |k| sampling.top_k(k));
        self.seed.map_or(sampling, |seed| sampling.seed(seed.wrapping_add(request)))
    }

    /// The prompts, as they arrive.
    fn prompts(&self) -> Receiver<std::io::Result<String>> {
        let (sender, receiver) = channel();
        let (mut given, reads_lines) = (self.prompt.clone(), self.stdin);
        if given.is_empty() && !reads_lines {
            given = SAMPLE_PROMPTS.map(str::to_owned).into();
        }
        given.into_iter().for_each(|prompt| _ = sender.send(Ok(prompt)));
        if reads_lines {
            let is_prompt = |line: &std::io::Result<String>| {
                !line.as_ref().is_ok_and(|line| line.trim().is_empty())
            };
            std::thread::spawn(move || {
                std::io::stdin().lines().filter(is_prompt).try_for_each(|line| sender.send(line))
            });
        }
        receiver
    }
}

fn main() -> ExitCode {
    match run(&Args::parse()) {
        Ok(code) => code,
        // The reader has had enough.
        Err(Error::Io(error)) if error.kind() == ErrorKind::BrokenPipe => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(args: &Args) -> Result<ExitCode> {
    args.sampling(0).check()?;
    let device = Device::cuda_if_available(0)?;
    let folder = hub::folder_of(&args.model)?;
    let model = Model::open(&folder, args.dtype.unwrap_or(device.bf16_default_to_f32()), &device)?;
    let tokenizer = Tokenizer::open(&folder)?;
    let mut engine = Engine::new(model, EngineOptions::default().max_batch(args.batch))?;

    let (prompts, mut printer) = (args.prompts(), Printer::new(&tokenizer));
    let (mut requests, mut tokens, mut busy, mut code) = (0, 0, Duration::ZERO, ExitCode::SUCCESS);
    loop {
        // With nothing to do, wait for a prompt. Otherwise take only those that have come.
        let prompt = if engine.is_idle() { prompts.recv().ok() } else { prompts.try_recv().ok() };
        if let Some(prompt) = prompt {
            requests += 1;
            let submitted = prompt.map_err(Into::into).and_then(|prompt| {
                let is_chat = tokenizer.has_chat_template() && !args.raw;
                let tokens = if is_chat {
                    tokenizer.encode_chat(&prompt)
                } else {
                    tokenizer.encode(&prompt)
                }?;
                let id = engine
                    .submit(Request::new(tokens, args.tokens).sampling(args.sampling(requests)))?;
                printer.begin(id, &prompt)
            });
            // One bad prompt is no reason to drop the others.
            if let Err(error) = submitted {
                eprintln!("error: prompt {requests}: {error}");
                code = ExitCode::FAILURE;
            }
        } else if engine.is_idle() {
            break;
        } else {
            let start = Instant::now();
            let events = engine.step()?;
            busy += start.elapsed();
            tokens += events.len();
            events.into_iter().try_for_each(|event| printer.add(event))?;
        }
    }
    let stats = engine.stats();
    eprintln!(
        "{tokens} tokens in {busy:.2?} on {device:?}, with {} replays of {} graphs",
        stats.replays, stats.graphs
    );
    Ok(code)
}
