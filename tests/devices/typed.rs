//! Typed buffers in cudarc's copies, launches and cuBLAS calls. These need a GPU.

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaFunction, CudaStream, LaunchConfig, PushKernelArg};
use graphpool::typed::{Slice, StreamAllocator};
use graphpool::{CaptureOptions, Error, Result};

use crate::rig::*;

fn set_up(rig: &Rig, tracking: bool) -> (Arc<CudaStream>, StreamAllocator) {
    let context = CudaContext::new(0).unwrap();
    if !tracking {
        // SAFETY: each such test uses one stream.
        unsafe { context.disable_event_tracking() };
    }
    let stream = context.new_stream().unwrap();
    (stream.clone(), StreamAllocator::new(&rig.alloc, &stream).unwrap())
}

fn kernel(stream: &CudaStream, name: &str) -> CudaFunction {
    let module = stream.context().load_module(include_str!("../../cuda/samples.ptx").into());
    module.unwrap().load_function(name).unwrap()
}

fn relu(
    stream: &CudaStream,
    alloc: &StreamAllocator,
    kernel: &CudaFunction,
    x: &Slice<f32>,
) -> Result<Slice<f32>> {
    let (mut y, count) = (alloc.alloc_zeros(x.len())?, x.len() as u64);
    // SAFETY: these are the kernel's parameters.
    unsafe {
        stream
            .launch_builder(kernel)
            .arg(&mut y)
            .arg(x)
            .arg(&count)
            .launch(LaunchConfig::for_num_elems(count as u32))
    }
    .map_err(Error::other)?;
    Ok(y)
}

suite! {
    fn a_growable_slice_keeps_its_values_and_zeroes_the_new_ones(rig: &Rig) {
        for tracking in [false, true] {
            let (stream, alloc) = set_up(rig, tracking);
            let (mut cache, kernel) = (alloc.alloc_growable::<f32>(2, 1 << 30).unwrap(), kernel(&stream, "relu"));
            stream.memcpy_htod(&[-1.0, 2.0], cache.slice_mut()).unwrap();
            cache.resize(MIB).unwrap();
            let y = stream.clone_dtoh(&relu(&stream, &alloc, &kernel, cache.slice()).unwrap()).unwrap();
            assert_eq!((y.len(), y[1], y.iter().sum::<f32>()), (MIB, 2.0, 2.0));

            let reader = if tracking { stream.fork().unwrap() } else { stream.clone() };
            rig.stall(&graphpool::Stream::from_cudarc(&reader).unwrap());
            let copy = reader.clone_dtod(cache.slice()).unwrap();
            cache.resize(1).and_then(|()| cache.resize(3)).unwrap();
            assert_eq!(reader.clone_dtoh(&copy).unwrap()[..2], [-1.0, 2.0]);
            assert_eq!(stream.clone_dtoh(cache.slice()).unwrap(), [-1.0, 0.0, 0.0]);
            assert!(matches!(cache.slice().view(..4), Err(Error::OutOfBounds { .. })));
        }
    }

    fn slices_and_views_are_copied_and_launched_like_cudarcs_own(rig: &Rig) {
        let (stream, alloc) = set_up(rig, true);
        let x = alloc.clone_htod(&[-1.0f32, 2.0, -3.0, 4.0]).unwrap();
        let mut y = relu(&stream, &alloc, &kernel(&stream, "relu"), &x).unwrap();
        assert_eq!(stream.clone_dtoh(&y).unwrap(), [0.0, 2.0, 0.0, 4.0]);
        stream.memcpy_dtod(&x.view(..=1).unwrap(), &mut y.view_mut(2..).unwrap()).unwrap();
        assert_eq!(stream.clone_dtoh(&stream.clone_dtod(&y).unwrap()).unwrap(), [0.0, 2.0, -1.0, 2.0]);
        assert_eq!(rig.alloc.stats().requested_bytes, 32);

        assert!(matches!(x.view(2..5), Err(Error::OutOfBounds { .. })));
        assert!(matches!(alloc.wrap::<u32>(x.buffer().view(0..6).unwrap()), Err(Error::SizeMismatch { .. })));
        assert!(matches!(alloc.wrap::<u32>(x.buffer().view(2..6).unwrap()), Err(Error::Misaligned { .. })));
        assert!(matches!(alloc.alloc_zeros::<u64>(usize::MAX / 2), Err(Error::AbsurdSize { .. })));
        assert!(alloc.clone_htod::<f32>(&[]).unwrap().is_empty());
        assert_eq!(stream.clone_dtoh(&alloc.wrap::<u32>(x.buffer().view(4..8).unwrap()).unwrap()).unwrap(), [2f32.to_bits()]);
    }

    fn a_slice_is_not_reused_before_another_stream_has_read_it(rig: &Rig) {
        let (stream, alloc) = set_up(rig, true);
        let other = stream.context().new_stream().unwrap();
        let (x, mut copy) = (alloc.clone_htod(&[7u8; KIB]).unwrap(), alloc.alloc_zeros::<u8>(KIB).unwrap());
        rig.stall(&graphpool::Stream::from_cudarc(&other).unwrap());
        other.memcpy_dtod(&x, &mut copy).unwrap();
        let address = x.buffer().address();
        drop(x);
        assert_eq!(alloc.alloc_zeros::<u8>(KIB).unwrap().buffer().address(), address);
        assert_eq!(stream.clone_dtoh(&copy).unwrap(), [7; KIB]);
    }

    fn a_captured_slice_is_a_checked_output(rig: &Rig) {
        let (stream, alloc) = set_up(rig, false);
        let kernel = kernel(&stream, "relu");
        let [(first, a), (second, _b)] = [1.0, 2.0].map(|value| {
            let body = |_: &graphpool::Capture| relu(&stream, &alloc, &kernel, &alloc.clone_htod(&[value, -value])?);
            rig.pool.capture_with(alloc.stream(), CaptureOptions::default().transient(true), body).unwrap()
        });
        assert!(matches!(a.view(..), Err(Error::Unwritten { .. })));
        first.replay(alloc.stream()).unwrap();
        assert_eq!((stream.clone_dtoh(&a).unwrap(), first.uploads().len()), (vec![1.0, 0.0], 1));
        second.replay(alloc.stream()).unwrap();
        overwritten(a.check());
        assert!(relu(&stream, &alloc, &kernel, &a).unwrap_err().to_string().contains("ILLEGAL_STATE"));
    }

    fn event_tracking_is_named_as_what_broke_a_capture(rig: &Rig) {
        let (stream, alloc) = set_up(rig, true);
        let (source, mut target) = (stream.clone_htod(&[1u8]).unwrap(), stream.clone_htod(&[2u8]).unwrap());
        let broken = rig.pool.capture(alloc.stream(), |_| stream.memcpy_dtod(&source, &mut target).map_err(Error::other));
        assert!(matches!(broken, Err(Error::EventTracking)), "{broken:?}");
        _ = stream.context().check_err();
        assert!(matches!(rig.pool.capture(alloc.stream(), |_| alloc.alloc_zeros::<u8>(1)), Err(Error::EventTracking)));

        // A drop alone must not break one.
        let earlier = alloc.alloc_zeros::<u8>(KIB).unwrap();
        let captured = rig.pool.capture(alloc.stream(), |_| {
            drop(earlier);
            Ok(rig.filled_on(alloc.stream(), KIB, 1))
        });
        captured.unwrap();
    }

    #[cfg(feature = "cublas")]
    fn cublas_adds_no_memory_node_once_it_has_a_workspace(rig: &Rig) {
        use cudarc::cublas::{CudaBlas, Gemm, GemmConfig, sys::cublasOperation_t::CUBLAS_OP_N};

        let (stream, alloc) = set_up(rig, false);
        let (blas, k) = (Arc::new(CudaBlas::new(stream.clone()).unwrap()), 1 << 16);
        let ones = alloc.clone_htod(&vec![1f32; 8 * k as usize]).unwrap();
        // So long a sum is split, and its parts are gathered in the workspace.
        let shape = GemmConfig { transa: CUBLAS_OP_N, transb: CUBLAS_OP_N, m: 8, n: 8, k, alpha: 1.0, lda: 8, ldb: k, beta: 0.0, ldc: 8 };
        let product = |_: &graphpool::Capture| {
            let mut c = alloc.alloc_zeros::<f32>(64)?;
            // SAFETY: the sizes are right.
            unsafe { blas.gemm(shape, &ones, &ones.view(..)?, &mut c) }.map_err(Error::other).map(|()| c)
        };
        rig.pool.warm_up(alloc.stream(), product).unwrap();
        assert!(!rig.pool.capture(alloc.stream(), product).unwrap().0.audit().is_clean());

        let workspace = alloc.cublas_workspace(&blas).unwrap();
        let (graph, c) = rig.pool.capture(alloc.stream(), product).unwrap();
        assert!(graph.audit().is_clean() && graph.is_pinning(workspace.buffer()), "{}", graph.audit());
        drop(workspace);
        graph.replay(alloc.stream()).unwrap();
        assert_eq!(stream.clone_dtoh(&c).unwrap(), [k as f32; 64]);
        assert!(!rig.pool.capture(alloc.stream(), product).unwrap().0.audit().is_clean());
    }
}
