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
