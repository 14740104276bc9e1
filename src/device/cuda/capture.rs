//! Ending a capture, and looking inside one that is under way.

use std::ffi::c_void;
use std::ptr::{null, null_mut};

use cudarc::driver::sys::{self, CUgraph, CUresult, CUstreamCaptureMode, CUstreamCaptureStatus};
use smallvec::{SmallVec, smallvec};

use super::Cuda;
use super::library::{EdgeCalls, check};
use crate::device::backend::*;
use crate::device::blueprint::EdgeData;
use crate::device::dependencies::{Dependencies, Dependency, Known, Node, Nodes};
use crate::device::{CaptureMode, DeviceError, DeviceErrorKind, DeviceResult};

/// A private stream through which another stream's dependencies are read.
///
/// The driver lends out a stream's dependency array only until the next call on that stream, which
/// another thread may make at any moment. A probe that has waited for the stream has the same
/// dependencies, and nobody else can reach it. It adds no node, but stays in the capture to its end,
/// and the driver no longer insists that the nodes it has read be joined.
#[derive(Clone, Copy)]
pub(super) struct Probe {
    stream: RawStream,
    event: RawEvent,
}

impl Cuda {
    pub(super) fn capture_info(&self, stream: RawStream) -> DeviceResult<(CaptureStatus, CUgraph)> {
        use CUstreamCaptureStatus::*;
        let (mut status, mut id, mut graph) = (CU_STREAM_CAPTURE_STATUS_NONE, 0, null_mut());
        let (call, _steady) = (self.library.capture_info, self.turning.read());
        // SAFETY: the handle is live, the results outlive the call, and the last two are optional.
        let code = unsafe {
            call(stream.cuda(), &mut status, &mut id, &mut graph, null_mut(), null_mut())
        };
        if code == CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT {
            return Ok((CaptureStatus::Implicit, null_mut()));
        }
        check("cuStreamGetCaptureInfo", code)?;
        Ok(match status {
            CU_STREAM_CAPTURE_STATUS_NONE => (CaptureStatus::None, null_mut()),
            CU_STREAM_CAPTURE_STATUS_ACTIVE => (CaptureStatus::Active(CaptureId(id)), graph),
            CU_STREAM_CAPTURE_STATUS_INVALIDATED => (CaptureStatus::Invalidated, null_mut()),
        })
    }

    /// Ends the capture, and gives its graph to the caller.
    pub(super) fn take_graph(&self, stream: RawStream) -> DeviceResult<RawTemplate> {
        let mut graph = null_mut();
        // No probe may be reading the graph as its capture ends.
        let _locks = (self.probes.lock(), self.turning.write());
        // SAFETY: the handle is live, and `graph` outlives the call.
        unsafe { driver!(cuStreamEndCapture(stream.cuda(), &mut graph)) }?;
        Ok(RawTemplate(graph as u64))
    }

    pub(super) fn probe(&self, stream: RawStream, known: Known<'_>) -> DeviceResult<Dependencies> {
        let calls = self.edge_calls()?;
        let mut probes = self.probes.lock();
        let status @ CaptureStatus::Active(_) = self.capture_status(stream)? else {
            let kind = DeviceErrorKind::CaptureViolation;
            return Err(DeviceError::new("reading a capture", kind, "the stream is not capturing"));
        };
        let probe = self.probe_for(status, &mut probes)?;
        self.record_event(probe.event, stream)?;
        self.wait_event(probe.stream, probe.event)?;

        let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut nodes = null::<sys::CUgraphNode>();
        let mut edges = null::<EdgeData>();
        let mut count = 0;
        let replace =
            sys::CUstreamUpdateCaptureDependencies_flags::CU_STREAM_SET_CAPTURE_DEPENDENCIES;
        let probe = probe.stream.cuda();
        // SAFETY: the results outlive the call, which leaves `count` entries in each array until the next
        // call on the probe. Only the holder of `probes` makes such calls.
        let frontier = unsafe {
            let (id, graph) = (null_mut(), null_mut());
            let code = (calls.capture_info)(
                probe,
                &mut status,
                id,
                graph,
                &mut nodes,
                &mut edges,
                &mut count,
            );
            let entry = |index| Dependency {
                node: Node(*nodes.add(index) as u64),
                data: if edges.is_null() { EdgeData::default() } else { *edges.add(index) },
            };
            let frontier =
                check("cuStreamGetCaptureInfo", code).map(|()| (0..count).map(entry).collect());
            let code = (calls.update_dependencies)(probe, null_mut(), null(), 0, replace as u32);
            check("cuStreamUpdateCaptureDependencies", code).and(frontier)?
        };
        Dependencies::walk(frontier, known, |node| self.dependencies(node))
    }

    /// The probe that is in this capture already, or else one that is in none.
    fn probe_for(&self, capture: CaptureStatus, probes: &mut Vec<Probe>) -> DeviceResult<Probe> {
        for wanted in [capture, CaptureStatus::None] {
            let fits = |probe: &&Probe| self.capture_status(probe.stream) == Ok(wanted);
            if let Some(&probe) = probes.iter().find(fits) {
                return Ok(probe);
            }
        }
        let _relaxed = Relaxed::enter(self)?;
        let probe = Probe { event: self.create_event()?, stream: self.create_stream()? };
        probes.push(probe);
        Ok(probe)
    }

    fn dependencies(&self, node: Node) -> DeviceResult<Nodes> {
        let call = self.edge_calls()?.node_dependencies;
        let mut count = 0;
        // SAFETY: the node's capture is under way, and null arrays ask only for the count.
        check("cuGraphNodeGetDependencies", unsafe {
            call(node.0 as _, null_mut(), null_mut(), &mut count)
        })?;
        let mut nodes: SmallVec<[_; 2]> = smallvec![null_mut(); count];
        let mut edges: SmallVec<[EdgeData; 2]> = smallvec![EdgeData::default(); count];
        if count > 0 {
            // SAFETY: as above, and both arrays hold `count` entries.
            let code =
                unsafe { call(node.0 as _, nodes.as_mut_ptr(), edges.as_mut_ptr(), &mut count) };
            check("cuGraphNodeGetDependencies", code)?;
        }
        let entries = nodes.into_iter().zip(edges).take(count);
        Ok(entries.map(|(node, data)| Dependency { node: Node(node as u64), data }).collect())
    }

    fn edge_calls(&self) -> DeviceResult<&EdgeCalls> {
        self.library.edges.as_ref().ok_or_else(|| {
            DeviceError::new("reading a capture", DeviceErrorKind::Unsupported, "needs CUDA 12.3")
        })
    }
}

/// `CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY`. Without it, every kernel has the priority of the stream
/// that the graph is launched on, and not of the one that it was captured on.
const USE_NODE_PRIORITY: u64 = 8;

/// The first driver that knows that flag.
const NODE_PRIORITY_VERSION: i32 = 11_070;

pub(super) fn instantiate(graph: CUgraph) -> DeviceResult<(RawExecutable, usize)> {
    let mut executable = null_mut();
    let mut nodes = 0;
    let mut version = 0;
    // SAFETY: the graph is live, the results outlive the calls, and a null array asks for a count.
    unsafe {
        driver!(cuGraphGetNodes(graph, null_mut(), &mut nodes))?;
        driver!(cuDriverGetVersion(&mut version))?;
        let flags = if version >= NODE_PRIORITY_VERSION { USE_NODE_PRIORITY } else { 0 };
        driver!(cuGraphInstantiateWithFlags(&mut executable, graph, flags))?;
    }
    Ok((RawExecutable(executable as u64), nodes))
}

/// Hands `value` to `graph` as a user object.
pub(super) fn retain(graph: CUgraph, value: Box<dyn Send>) -> DeviceResult<()> {
    unsafe extern "C" fn destroy(value: *mut c_void) {
        // SAFETY: `retain` made this pointer from a box, and it is given up only once.
        drop(unsafe { Box::from_raw(value.cast::<Box<dyn Send>>()) });
    }

    let value = Box::into_raw(Box::new(value)).cast();
    let flags = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
    let give = sys::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32;
    let mut object = null_mut();
    // SAFETY: `value` has one owner at each step: this function, the object, then the graph. The
    // driver rejects a null graph.
    unsafe {
        driver!(cuUserObjectCreate(&mut object, value, Some(destroy), 1, flags))
            .inspect_err(|_| destroy(value))?;
        driver!(cuGraphRetainUserObject(graph, object, 1, give))
            .inspect_err(|_| _ = sys::cuUserObjectRelease(object, 1))
    }
}

pub(super) fn to_cuda(mode: CaptureMode) -> CUstreamCaptureMode {
    match mode {
        CaptureMode::Global => CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL,
        CaptureMode::ThreadLocal => CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
        CaptureMode::Relaxed => CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED,
    }
}

pub(super) fn from_cuda(mode: CUstreamCaptureMode) -> CaptureMode {
    match mode {
        CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL => CaptureMode::Global,
        CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL => CaptureMode::ThreadLocal,
        CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED => CaptureMode::Relaxed,
    }
}
