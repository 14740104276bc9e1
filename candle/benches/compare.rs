//! A decode step of an 8-layer, 1,024-wide model, in each way that candle can run it. Prints a table, and
//! exits with 1 if a target is missed.
//!
//! The hook is chosen as a process starts, so this runs itself once for each way and round.

#[path = "../tests/common/mod.rs"]
mod common;

use std::process::{Command, ExitCode};
use std::time::Instant;

use candle_core::cuda::cudarc::driver::{result, sys};
use candle_core::{DType, Device, Error, Result};
use common::median;
use common::steps::Steps;
use common::stock::{config, with};
use common::weights::Weights;
use graphpool::CaptureOptions;
use graphpool_candle::Graphs;
use graphpool_candle::llama::{Config, Model};

/// How much faster than plain candle it must be with the hook, and with our graphs.
const TARGETS: [(&str, f64); 2] = [("hooked", 1.08), ("graphs", 3.0)];

/// Each way's name, whether it has the hook, and its row's title.
const WAYS: [(&str, &str, &str); 5] = [
    ("plain", "off", "Plain candle"),
    ("threshold", "off", "Plain, with the driver pool's release threshold raised"),
    ("hooked", "on", "Hooked"),
    ("nodes", "off", "Graphs with the driver's memory nodes"),
    ("graphs", "on", "graphpool's graphs"),
];

const BATCHES: [usize; 3] = [1, 8, 32];
const STEPS: usize = 120;
const ROUNDS: usize = 5;

/// Milliseconds a step for each batch size, milliseconds to capture all three, and MiB.
type Figures = [f64; 5];

fn main() -> Result<ExitCode> {
    if let Some(way) =
        std::env::args().find_map(|argument| argument.strip_prefix("--way=").map(str::to_owned))
    {
        println!("{:?}", measure(&way)?);
        return Ok(ExitCode::SUCCESS);
    }
    let mut rounds = vec![Vec::<Figures>::new(); WAYS.len()];
    for _ in 0..ROUNDS {
        for ((way, hook, _), rounds) in WAYS.iter().zip(&mut rounds) {
            let mut child = Command::new(std::env::current_exe()?);
            let output = child
                .arg(format!("--way={way}"))
                .env("GRAPHPOOL_HOOK", hook)
                .stderr(std::process::Stdio::inherit())
                .output()?;
            rounds.push(serde_json::from_slice(&output.stdout).map_err(Error::wrap)?);
        }
    }
    let medians: Vec<Figures> = rounds
        .iter()
        .map(|rounds| {
            std::array::from_fn(|column| {
                median(rounds.iter().map(|figures| figures[column]).collect())
            })
        })
        .collect();

    println!(
        "| ms a step | Batch 1 | Batch 8 | Batch 32 | Times plain, batch 1 | ms to capture | MiB |\n|---|--:|--:|--:|--:|--:|--:|"
    );
    let mut code = ExitCode::SUCCESS;
    for ((way, _, title), &[one, eight, many, capture, memory]) in WAYS.iter().zip(&medians) {
        let speed = medians[0][0] / one;
        let capture = if matches!(*way, "nodes" | "graphs") {
            format!("{capture:.0}")
        } else {
            String::new()
        };
        println!(
            "| {title} | {one:.2} | {eight:.2} | {many:.2} | {speed:.2} | {capture} | {memory:.0} |"
        );
        if TARGETS.iter().any(|(name, target)| name == way && speed < *target) {
            eprintln!("Missed: {title}");
            code = ExitCode::FAILURE;
        }
    }
    Ok(code)
}

type Step = Box<dyn Fn(&Steps) -> Result<()>>;

fn measure(way: &str) -> Result<Figures> {
    let device = Device::new_cuda(0)?;
    let (alloc, stream) =
        (graphpool_candle::install(&device)?, device.as_cuda_device()?.cuda_stream());
    let used = || {
        stream
            .context()
            .mem_get_info()
            .map(|(free, total)| (total - free) as f64 / 1048576.0)
            .map_err(Error::wrap)
    };
    let empty = used()?;
    let pool = driver_pool(stream.context().cu_device(), matches!(way, "threshold" | "nodes"))
        .map_err(Error::wrap)?;
    let dimensions = serde_json::json!({
        "vocab_size": 8192, "hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 8,
        "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 64,
    });
    let config = Config::from_json(&with(config("llama"), dimensions).to_string())?;
    let model = Model::new(config, &Weights::default().builder(DType::BF16, &device))?;
    let mut states: Vec<_> =
        BATCHES.iter().map(|&batch| Steps::new(&model, batch)).collect::<Result<_>>()?;
    // Without the hook a cache moves as it grows, which no graph could follow.
    for state in &mut states {
        (0..STEPS).try_for_each(|_| state.advance())?;
        state.restart()?;
    }
    // Kernels are loaded by now, so that no way's capture is charged for that.
    states.iter().try_for_each(|state| state.step().map(drop))?;
    device.synchronize()?;
    // Loading has left its temporaries in whichever pool served it.
    alloc.trim().map_err(Error::wrap)?;
    // SAFETY: the pool is the device's own.
    unsafe { sys::cuMemPoolTrimTo(pool, 0) }.result().map_err(Error::wrap)?;

    let start = Instant::now();
    let options = CaptureOptions::default().transient(true);
    let graphs = (way == "graphs").then(|| Graphs::with_options(&device, options)).transpose()?;
    let mut steps: Vec<Step> = Vec::new();
    for state in &states {
        steps.push(match &graphs {
            Some(graphs) => {
                let (graph, logits) = graphs.capture("step", || state.step())?;
                Box::new(move |_| graph.replay().and_then(|()| logits.lend().map(drop)))
            }
            None if way == "nodes" => capture_with_memory_nodes(state, &device)?,
            None => Box::new(|state| state.step().map(drop)),
        });
    }
    // A graph is uploaded, and given its memory nodes' memory, at its first launch.
    steps.iter().zip(&states).try_for_each(|(step, state)| step(state))?;
    device.synchronize()?;
    let mut figures = [0.0, 0.0, 0.0, start.elapsed().as_secs_f64() * 1e3, 0.0];

    for (index, (state, step)) in states.iter_mut().zip(&steps).enumerate() {
        let time = |_| {
            let start = Instant::now();
            state.advance()?;
            step(state)?;
            // A server has to see each token.
            state.tokens.to_vec2::<u32>().map(|_| start.elapsed().as_secs_f64() * 1e3)
        };
        figures[index] = median((0..STEPS).map(time).collect::<Result<_>>()?);
        step(state)?;
        figures[4] = figures[4].max(used()? - empty);
    }
    Ok(figures)
}

/// What engines on candle do today.
fn capture_with_memory_nodes(state: &Steps, device: &Device) -> Result<Step> {
    let device = device.as_cuda_device()?;
    let (stream, _cached_uploads) = (device.cuda_stream(), device.enable_cuda_graph_htod_cache());
    let logits = state.step()?;
    stream
        .begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)
        .map_err(Error::wrap)?;
    logits.slice_set(&state.step()?, 0, 0)?;
    let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream
        .end_capture(flags)
        .map_err(Error::wrap)?
        .ok_or_else(|| Error::msg("the graph is empty"))?;
    Ok(Box::new(move |_| {
        let _written = &logits;
        graph.launch().map_err(Error::wrap)
    }))
}

/// The driver's own pool, with its release threshold raised if it is to `keep` its memory.
fn driver_pool(
    device: sys::CUdevice,
    keep: bool,
) -> std::result::Result<sys::CUmemoryPool, result::DriverError> {
    let (mut pool, mut threshold) = (std::ptr::null_mut(), if keep { u64::MAX } else { 0 });
    let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    // SAFETY: all that is pointed to outlives the calls.
    unsafe {
        sys::cuDeviceGetDefaultMemPool(&mut pool, device).result()?;
        sys::cuMemPoolSetAttribute(pool, attribute, (&raw mut threshold).cast()).result()?;
    }
    Ok(pool)
}
