//! What verification adds to 10,000 calls of steady cuBLAS work, and whether it raises a false alarm.
//!
//! A tree with the default options and one that never verifies take turns. Each line of JSON has the median
//! of their total times. This needs a GPU.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::cublas::{CudaBlas, result, sys};
use cudarc::driver::CudaContext;
use graphpool::typed::StreamAllocator;
use graphpool::{Allocator, Buffer, Device, Error, GraphTree, Result, Stream, TreeOptions};

const CALLS: usize = 10_000;
const ROUNDS: usize = 3;
const LAYERS: usize = 8;

/// A few products of a `rows` by `k` input with `k` by `columns` weights.
struct Model<'a> {
    alloc: &'a Allocator,
    stream: &'a Stream,
    blas: &'a CudaBlas,
    element: (sys::cudaDataType, usize),
    shape: [usize; 3],
}

impl Model<'_> {
    fn matrix(&self, count: usize) -> Result<Buffer> {
        self.alloc.allocate(count * self.element.1, self.stream)
    }

    fn product(&self, x: &Buffer, weights: &Buffer) -> Result<Buffer> {
        let y = self.matrix(self.shape[0] * self.shape[1])?;
        let pointer = |buffer: &Buffer| buffer.address_on(self.stream).map(|at| at as *mut _);
        let ([rows, columns, k], kind) = (self.shape.map(|size| size as i32), self.element.0);
        let (plain, alpha, beta) = (sys::cublasOperation_t::CUBLAS_OP_N, 1f32, 0f32);
        // SAFETY: the three matrices have these sizes and this type.
        let done = unsafe {
            result::gemm_ex(
                *self.blas.handle(),
                plain,
                plain,
                columns,
                rows,
                k,
                (&raw const alpha).cast(),
                pointer(weights)?,
                kind,
                columns,
                pointer(x)?,
                kind,
                k,
                (&raw const beta).cast(),
                pointer(&y)?,
                kind,
                columns,
                sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
                sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        };
        done.map(|()| y).map_err(Error::other)
    }

    /// How long all the calls take in a new tree, and how many of them are verified.
    fn time(&self, options: TreeOptions) -> Result<(Duration, u64)> {
        let [rows, columns, k] = self.shape;
        let (x, weights) = (self.matrix(rows * k)?, self.matrix(k * columns)?);
        x.fill(self.stream, 0x3C)?;
        weights.fill(self.stream, 0x3C)?;
        let mut tree = GraphTree::with_options(self.alloc, options);
        let start = Instant::now();
        for _ in 0..CALLS {
            tree.step();
            let body =
                |x: Vec<Buffer>| (0..LAYERS).map(|_| self.product(&x[0], &weights)).collect();
            tree.run((), self.stream, [&x], body)?;
        }
        self.stream.synchronize()?;
        let elapsed = start.elapsed();
        match tree.divergence(&()) {
            Some(divergence) => Err(Error::other(format!("a false alarm: {divergence}"))),
            None if tree.stats().replays != CALLS as u64 - 2 => {
                Err(Error::other(format!("some calls did not replay: {:?}", tree.stats())))
            }
            None => Ok((elapsed, tree.stats().verifications)),
        }
    }

    fn report(&self, has_workspace: bool) -> Result<()> {
        let (mut with, mut without) = (Vec::new(), Vec::new());
        for _ in 0..ROUNDS {
            with.push(self.time(TreeOptions::default())?);
            without.push(self.time(TreeOptions::default().verify_every(0))?);
        }
        let [(with, verifications), (without, _)] = [with, without].map(|mut times| {
            times.sort_unstable();
            times[ROUNDS / 2]
        });
        let line = serde_json::json!({
            "type": format!("{:?}", self.element.0),
            "shape": self.shape,
            "workspace": has_workspace,
            "verifications": verifications,
            "unverified_ms": without.as_millis(),
            "ratio": with.div_duration_f64(without),
        });
        println!("{line}");
        Ok(())
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = match Device::cuda(0) {
        Ok(device) => device,
        Err(error) => {
            eprintln!("skipped: {error}");
            return Ok(());
        }
    };
    let (alloc, theirs) = (Allocator::new(&device), CudaContext::new(0)?.new_stream()?);
    let typed = StreamAllocator::new(&alloc, &theirs)?;
    let blas = Arc::new(CudaBlas::new(theirs)?);
    for has_workspace in [true, false] {
        let _workspace = has_workspace.then(|| typed.cublas_workspace(&blas)).transpose()?;
        for element in [(sys::cudaDataType::CUDA_R_16BF, 2), (sys::cudaDataType::CUDA_R_32F, 4)] {
            for shape in [[16, 1024, 1024], [8, 64, 65_536]] {
                Model { alloc: &alloc, stream: typed.stream(), blas: &blas, element, shape }
                    .report(has_workspace)?;
            }
        }
    }
    Ok(())
}
