//! The audit of nodes that only the real driver and its libraries make. These need a GPU.

use std::ffi::c_void;
use std::ptr::null_mut;

use cudarc::cublas::{CudaBlas, sys as blas};
use cudarc::driver::sys::{self, CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, result};
use graphpool::report::{Coverage, Problem, Severity};
use graphpool::{Checks, Stream};

use crate::rig::*;

fn handle(rig: &Rig) -> sys::CUstream {
    CudaContext::new(0).unwrap().bind_to_thread().unwrap();
    rig.stream.cu_stream().unwrap()
}

/// Launches `mix` as a copy, with its parameters in one buffer.
fn launch_packed(rig: &Rig, function: sys::CUfunction, to: u64, from: u64) {
    let mut words = [to, from, 256, 256, 0];
    let mut size = size_of_val(&words);
    let mut extra: [*mut c_void; 5] =
        [2 as _, (&raw mut size).cast(), 1 as _, words.as_mut_ptr().cast(), null_mut()];
    // SAFETY: these are the kernel's parameters.
    unsafe {
        sys::cuLaunchKernel(
            function,
            1,
            1,
            1,
            256,
            1,
            1,
            0,
            handle(rig),
            null_mut(),
            extra.as_mut_ptr(),
        )
    }
    .result()
    .unwrap();
}

suite! {
    fn a_kernels_packed_parameters_are_read(rig: &Rig) {
        handle(rig);
        let ptx = std::ffi::CString::new(include_str!("../../cuda/samples.ptx")).unwrap();
        // SAFETY: the text is PTX, and the module is never unloaded.
        let mix = unsafe { result::module::get_function(result::module::load_data(ptx.as_ptr().cast()).unwrap(), c"mix".into()) }.unwrap();
        let capture = |from| rig.pool.capture(&rig.stream, |_| {
            let output = rig.buffer(256);
            launch_packed(rig, mix, output.address(), from);
            Ok(output)
        });
        let input = rig.filled(256, 7);
        let (graph, output) = capture(input.address()).unwrap();
        assert!(graph.is_pinning(&input));
        graph.replay(&rig.stream).unwrap();
        assert_holds(&output, &rig.stream, 7);

        let freed = rig.buffer(KIB).address() + 256;
        let audit = refused(capture(freed));
        assert_eq!((&*audit.findings[0].operation, audit.findings[0].parameter), ("kernel mix", Some(1)));
    }

    fn copies_memsets_and_child_graphs_are_read(rig: &Rig) {
        let [source, target, filled, inner] = [(); 4].map(|()| rig.buffer(KIB));
        let (stream, mut child) = (handle(rig), null_mut());
        // SAFETY: the handles are live, and the buffers are as large as the sizes.
        unsafe {
            sys::cuStreamBeginCapture_v2(stream, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED).result().unwrap();
            rig.launch_idle([inner.address(), 0]);
            sys::cuStreamEndCapture(stream, &mut child).result().unwrap();
        }
        let capture = |filled: u64| rig.pool.capture(&rig.stream, |_| {
            let (mut status, mut graph, mut node) = (sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE, null_mut(), null_mut());
            // SAFETY: as above.
            unsafe {
                sys::cuStreamGetCaptureInfo_v3(stream, &mut status, null_mut(), &mut graph, null_mut(), null_mut(), null_mut()).result().unwrap();
                sys::cuGraphAddChildGraphNode(&mut node, graph, null_mut(), 0, child).result().unwrap();
                sys::cuStreamUpdateCaptureDependencies_v2(stream, &mut node, null_mut(), 1, 0).result().unwrap();
                sys::cuMemcpyAsync(target.address(), source.address() + 8, 8, stream).result().unwrap();
                sys::cuMemsetD32Async(filled, 0, 4, stream).result().unwrap();
            }
            Ok(())
        });
        let (graph, ()) = capture(filled.address()).unwrap();
        assert!([&source, &target, &filled, &inner].into_iter().all(|buffer| graph.is_pinning(buffer)));
        assert!(graph.audit().findings.is_empty() && graph.audit().coverage == Coverage::Complete);

        let freed = rig.buffer(KIB).address() + 4;
        let audit = refused(capture(freed));
        assert_eq!((audit.findings[0].node, &*audit.findings[0].operation), (2, "a memset"));
        // SAFETY: the graphs above have their own copies.
        unsafe { sys::cuGraphDestroy(child) }.result().unwrap();
    }

    fn memory_nodes_and_pinned_host_memory_are_warned_of(rig: &Rig) {
        let stream = handle(rig);
        // SAFETY: the memory is only ever written.
        let pinned = unsafe { result::malloc_host(KIB, 0) }.unwrap();
        let (graph, _output) = rig.pool.capture(&rig.stream, |_| {
            let output = rig.filled(KIB, 1);
            // SAFETY: the handle is live, and the sizes are right.
            unsafe {
                result::free_async(result::malloc_async(stream, 4 * MIB).unwrap(), stream).unwrap();
                sys::cuMemcpyDtoHAsync_v2(pinned, output.address(), KIB, stream).result().unwrap();
            }
            Ok(output)
        }).unwrap();
        let [node, copy] = &graph.audit().findings[..] else { panic!("{}", graph.audit()) };
        assert!(matches!(node.problem, Problem::MemoryNode { bytes, .. } if bytes == 4 * MIB as u64));
        assert!(matches!(copy.problem, Problem::HostMemory { bytes: 1024, pinned: true, .. }));
        assert_eq!([(node.node, node.severity), (copy.node, copy.severity)], [(1, Severity::Warning), (3, Severity::Warning)]);
        // SAFETY: the graph never runs.
        unsafe { result::free_host(pinned) }.unwrap();
    }

    fn a_capture_that_cudarc_has_ended_says_that_it_was_not_audited(rig: &Rig) {
        let theirs = CudaContext::new(0).unwrap().new_stream().unwrap();
        let stream = Stream::from_cudarc(&theirs).unwrap();
        theirs.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED).unwrap();
        let attachment = rig.pool.attach(&stream).unwrap();
        let output = rig.filled_on(&stream, KIB, 1);
        let _graph = theirs.end_capture(CUgraphInstantiate_flags(0)).unwrap();
        assert_eq!(warnings(|| assert_eq!(attachment.finish(&output).unwrap().coverage, Coverage::None)), 1);
    }

    fn a_bf16_product_replays_after_its_weights_are_dropped_and_allocated_over(rig: &Rig) {
        const N: usize = 1024;
        const ONE: u16 = 0x3f80;
        let theirs = CudaContext::new(0).unwrap().new_stream().unwrap();
        let (cublas, stream) = (CudaBlas::new(theirs.clone()).unwrap(), Stream::from_cudarc(&theirs).unwrap());
        let matrix = || rig.alloc.allocate(2 * N * N, &stream).unwrap();
        let product = |a: u64, b: u64| {
            let (c, n, bf16) = (matrix(), N as i32, blas::cudaDataType::CUDA_R_16BF);
            let (plain, alpha, beta) = (blas::cublasOperation_t::CUBLAS_OP_N, 1f32, 0f32);
            // SAFETY: the three matrices are N by N.
            unsafe {
                blas::cublasGemmEx(
                    *cublas.handle(), plain, plain, n, n, n, (&raw const alpha).cast(), a as _, bf16, n, b as _, bf16, n,
                    (&raw const beta).cast(), c.address() as _, bf16, n,
                    blas::cublasComputeType_t::CUBLAS_COMPUTE_32F, blas::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
                )
            }.result().unwrap();
            c
        };
        let workspace = rig.alloc.allocate(32 * MIB, &stream).unwrap();
        // SAFETY: the workspace outlives the handle's last use.
        unsafe { blas::cublasSetWorkspace_v2(*cublas.handle(), workspace.address() as _, workspace.len()) }.result().unwrap();

        for checks in [Checks::Audit, Checks::Full] {
            rig.alloc.set_checks(checks);
            let [weights, input] = [(); 2].map(|()| matrix());
            [&weights, &input].iter().for_each(|matrix| matrix.write(&stream, &vec![ONE; N * N]).unwrap());
            let expected = product(weights.address(), input.address()).read::<u16>(&stream).unwrap();
            assert_eq!(expected, vec![((N as f32).to_bits() >> 16) as u16; N * N]);

            let (graph, output) = rig.pool.capture(&stream, |_| Ok(product(weights.address(), input.address()))).unwrap();
            assert!(graph.audit().is_clean() && graph.audit().coverage == Coverage::Complete, "{}", graph.audit());
            assert!(graph.is_pinning(&weights) && graph.is_pinning(&input));
            drop((weights, input));
            let _over = [(); 4].map(|()| rig.filled_on(&stream, 2 * N * N, 0));
            graph.replay(&stream).unwrap();
            assert!(output.read::<u16>(&stream).unwrap() == expected);
        }
    }
}
