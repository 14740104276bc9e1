//! Streams, captures and graphs that cudarc owns. These need a GPU.

use std::sync::Arc;

use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaStream};
use graphpool::Stream;

use crate::rig::*;

fn streams() -> (Arc<CudaStream>, Stream) {
    let theirs = CudaContext::new(0).unwrap().new_stream().unwrap();
    let ours = Stream::from_cudarc(&theirs).unwrap();
    (theirs, ours)
}

suite! {
    fn a_bare_stream_keeps_its_owner_while_memory_waits_for_it(rig: &Rig) {
        let (theirs, _) = streams();
        let owner = Finaliser::default();
        // SAFETY: the clone keeps the stream.
        let stream = unsafe { Stream::from_cu_stream(&rig.device, theirs.cu_stream(), (theirs.clone(), owner.clone())) }.unwrap();
        let host = graphpool::Device::host(Default::default());
        // SAFETY: as above.
        let foreign = unsafe { Stream::from_cu_stream(&host, theirs.cu_stream(), theirs.clone()) };
        assert!(matches!(foreign, Err(graphpool::Error::ForeignDevice)));
        let (graph, output) = rig.alloc.private_pool().capture(&stream, |_| Ok(rig.filled_on(&stream, KIB, 7))).unwrap();
        graph.replay(&stream).unwrap();
        let copy = rig.copy_on(&stream, &output);
        assert_holds(&copy, &stream, 7);
        drop((theirs, stream, graph, output));
        rig.trimmed();
        assert_eq!(owner.others(), 1);
        drop(copy);
        eventually("the owner is dropped", || rig.trimmed() == 0 && owner.others() == 0);
    }

    fn the_pages_can_be_exported_and_registered(rig: &Rig) {
        use cudarc::driver::sys::{self, CUpointer_attribute::*};
        let context = CudaContext::new(0).unwrap();
        let block = rig.buffer(KIB);
        let ask = |attribute| {
            let mut value = 0u64;
            // SAFETY: both attributes fit in `value`.
            unsafe { sys::cuPointerGetAttribute((&raw mut value).cast(), attribute, block.address()) }.result().unwrap();
            value
        };
        let has_rdma = context.attribute(sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
        assert_eq!(ask(CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE), has_rdma.unwrap() as u64);
        assert_eq!(ask(CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES), 1);
    }

    fn a_pool_attaches_to_cudarcs_capture_and_follows_its_forks(rig: &Rig) {
        let (theirs, stream) = streams();
        assert_eq!(stream.cu_stream(), Some(theirs.cu_stream()));
        theirs.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED).unwrap();
        let attachment = rig.pool.attach(&stream).unwrap();
        let source = rig.filled_on(&stream, 4 * MIB, 1);
        let fork = theirs.fork().unwrap();
        let output = rig.copy_on(&Stream::from_cudarc(&fork).unwrap(), &source);
        let freed = span(&source);
        drop(source);
        theirs.join(&fork).unwrap();
        assert_eq!(span(&rig.filled_on(&stream, 4 * MIB, 2)), freed);
        let graph = theirs.end_capture(CUgraphInstantiate_flags(0)).unwrap().unwrap();
        attachment.finish(&output).unwrap();

        assert_eq!(rig.trimmed(), 8 * MIB);
        graph.launch().unwrap();
        assert_holds(&output, &stream, 1);
    }

    fn cudarcs_stream_is_let_go_once_its_memory_is(rig: &Rig) {
        let (theirs, stream) = streams();
        drop((rig.filled_on(&stream, KIB, 1), stream));
        assert_eq!(Arc::strong_count(&theirs), 2);
        rig.alloc.trim().unwrap();
        assert_eq!(Arc::strong_count(&theirs), 1);
    }

    fn cudarcs_default_stream_is_the_legacy_stream(rig: &Rig) {
        let stream = Stream::from_cudarc(&CudaContext::new(0).unwrap().default_stream()).unwrap();
        assert!(matches!(rig.pool.capture(&stream, |_| Ok(())), Err(graphpool::Error::LegacyStreamCapture)));
    }

    fn a_thread_is_left_with_the_context_that_it_had(rig: &Rig) {
        on_another_thread(|| {
            assert_holds(&rig.filled(KIB, 1), &rig.stream, 1);
            rig.alloc.trim().unwrap();
            assert_eq!(cudarc::driver::result::ctx::get_current().unwrap(), None);
        });
    }
}
