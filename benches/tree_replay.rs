//! What a tree's replay of 16 inputs and 16 outputs adds to the driver calls that it must make.
//!
//! The difference is far smaller than the drift in those calls' own cost. So this is not a criterion
//! benchmark: it times the two in turn, call by call, and prints their medians as JSON. It needs a GPU.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use cudarc::driver::CudaContext;
use cudarc::driver::result::module;
use cudarc::driver::sys::{self, CUgraphInstantiate_flags, CUstreamCaptureMode};
use graphpool::{Allocator, Buffer, Device, GraphTree, Input, Result, Stream};

const COUNT: usize = 16;
const BYTES: usize = 1024;
const ROUNDS: usize = 20_000;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = match Device::cuda(0) {
        Ok(device) => device,
        Err(error) => {
            eprintln!("skipped: {error}");
            return Ok(());
        }
    };
    let (alloc, theirs) = (Allocator::new(&device), CudaContext::new(0)?.new_stream()?);
    let stream = Stream::from_cudarc(&theirs)?;
    let allocate =
        || (0..COUNT).map(|_| alloc.allocate(BYTES, &stream)).collect::<Result<Vec<_>>>();
    let fill = |outputs: Vec<Buffer>| {
        outputs.iter().try_for_each(|output| output.fill(&stream, 1)).map(|()| outputs)
    };
    let inputs = allocate()?;
    // In a mapping of their own, as a pool's blocks are.
    let elsewhere = Allocator::new(&device);
    let copies =
        (0..COUNT).map(|_| elsewhere.allocate(BYTES, &stream)).collect::<Result<Vec<_>>>()?;

    // The same graph, with no allocator in the way.
    theirs.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    let copies = fill(copies)?;
    let graph = theirs.end_capture(CUgraphInstantiate_flags(0))?.ok_or("no graph")?;

    // And the kernel that a tree copies its inputs with.
    let mut rows = [[0; 3]; 32];
    for (row, (from, to)) in rows.iter_mut().zip(inputs.iter().zip(&copies)) {
        *row = [to.address(), from.address(), BYTES as u64];
    }
    let ptx = CString::new(include_str!("../cuda/gather.ptx"))?;
    // SAFETY: the text is terminated PTX, and the module is never unloaded.
    let gather =
        unsafe { module::get_function(module::load_data(ptx.as_ptr().cast())?, c"gather".into()) }?;

    for kind in ["fixed", "tree-owned", "read-only", "copied"] {
        let mut tree = GraphTree::new(&alloc);
        let mut times = [const { Vec::new() }; 3];
        for round in 0..2 * ROUNDS {
            tree.step();
            let owned = tree.run("before", &stream, None::<Buffer>, |_| fill(allocate()?))?;
            // Both start on an idle stream, so that neither waits for room in the driver's queue.
            stream.synchronize()?;
            let start = Instant::now();
            if round % 2 == 0 {
                let (queue, parameters) = (theirs.cu_stream(), &mut rows.as_mut_ptr().cast());
                // SAFETY: `rows` is the kernel's parameter, and the handles and the buffers are all alive
                // until the stream is synchronised.
                unsafe {
                    if matches!(kind, "read-only" | "copied") {
                        sys::cuLaunchKernel(
                            gather,
                            1,
                            COUNT as u32,
                            1,
                            256,
                            1,
                            1,
                            0,
                            queue,
                            parameters,
                            null_mut(),
                        )
                        .result()?;
                    }
                    sys::cuGraphLaunch(graph.cu_graph_exec(), theirs.cu_stream()).result()?;
                }
                times[0].push(start.elapsed());
            } else {
                let inputs = inputs.iter().zip(&owned).map(|(outside, owned)| match kind {
                    "fixed" => Input::fixed(outside),
                    "tree-owned" => owned.into(),
                    "read-only" => Input::from(outside).read_only(),
                    _ => outside.into(),
                });
                let outputs = tree.run("timed", &stream, inputs, |_| fill(allocate()?))?;
                times[1].push(start.elapsed());
                let start = Instant::now();
                drop(outputs);
                times[2].push(start.elapsed());
            }
        }
        stream.synchronize()?;
        assert_eq!((tree.stats().graphs, tree.stats().recordings), (2, 2));
        let [driver_ns, tree_ns, drop_ns] = times.map(median_ns);
        println!(
            "{}",
            serde_json::json!({ "inputs": kind, "driver_ns": driver_ns, "tree_ns": tree_ns, "drop_ns": drop_ns })
        );
    }
    Ok(())
}

fn median_ns(mut times: Vec<Duration>) -> u64 {
    times.sort_unstable();
    times[times.len() / 2].as_nanos() as u64
}
