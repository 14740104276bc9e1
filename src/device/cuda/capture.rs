//! Ending a capture, and looking inside one that is under way.

use std::ffi::c_void;
use std::ptr::{null, null_mut};

use cudarc::driver::sys::{self, CUgraph};
use smallvec::{SmallVec, smallvec};

use super::code::Code;
use super::{Cuda, calls};
use crate::device::backend::*;
use crate::device::blueprint::EdgeData;
use crate::device::dependencies::{Dependencies, Dependency, Known, Node, Nodes};
use crate::device::{CaptureMode, DeviceError, DeviceErrorKind, DeviceResult};

/// The values of `CUstreamCaptureStatus`.
pub(super) const NOT_CAPTURING: u32 = 0;
const ACTIVE: u32 = 1;
const INVALIDATED: u32 = 2;

/// The values of `CUstreamCaptureMode`.
const GLOBAL: u32 = 0;
const THREAD_LOCAL: u32 = 1;
const RELAXED: u32 = 2;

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
        let call = "cuStreamGetCaptureInfo";
        let mut status = NOT_CAPTURING;
        let mut id = 0;
        let mut graph = null_mut();
        let _steady = self.turning.read();
        // SAFETY: the handle is live, the results outlive the call, and the last two are optional.
        let code = unsafe {
            calls::cuStreamGetCaptureInfo_v2(
                stream.cuda(),
                &mut status,
                &mut id,
                &mut graph,
                null_mut(),
                null_mut(),
            )
        };
        if code == Code::STREAM_CAPTURE_IMPLICIT {
            return Ok((CaptureStatus::Implicit, null_mut()));
        }
        code.check(call)?;
        match status {
            NOT_CAPTURING => Ok((CaptureStatus::None, null_mut())),
            ACTIVE => Ok((CaptureStatus::Active(CaptureId(id)), graph)),
            INVALIDATED => Ok((CaptureStatus::Invalidated, null_mut())),
            other => Err(unknown(call, "capture status", other)),
        }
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
        if !calls::has_edge_data() {
            let kind = DeviceErrorKind::Unsupported;
            return Err(DeviceError::new("reading a capture", kind, "needs CUDA 12.3"));
        }
        let mut probes = self.probes.lock();
        let status @ CaptureStatus::Active(_) = self.capture_status(stream)? else {
            let kind = DeviceErrorKind::CaptureViolation;
            return Err(DeviceError::new("reading a capture", kind, "the stream is not capturing"));
        };
        let probe = self.probe_for(status, &mut probes)?;
        self.record_event(probe.event, stream)?;
        self.wait_event(probe.stream, probe.event)?;

        let mut status = NOT_CAPTURING;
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
            let code = calls::cuStreamGetCaptureInfo_v3(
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
                code.check("cuStreamGetCaptureInfo").map(|()| (0..count).map(entry).collect());
            let code = calls::cuStreamUpdateCaptureDependencies_v2(
                probe,
                null_mut(),
                null(),
                0,
                replace as u32,
            );
            code.check("cuStreamUpdateCaptureDependencies").and(frontier)?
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
        let mut count = 0;
        // SAFETY: the node's capture is under way, and null arrays ask only for the count.
        unsafe {
            driver!(cuGraphNodeGetDependencies_v2(node.0 as _, null_mut(), null_mut(), &mut count))
        }?;
        let mut nodes: SmallVec<[_; 2]> = smallvec![null_mut(); count];
        let mut edges: SmallVec<[EdgeData; 2]> = smallvec![EdgeData::default(); count];
        if count > 0 {
            // SAFETY: as above, and both arrays hold `count` entries.
            unsafe {
                driver!(cuGraphNodeGetDependencies_v2(
                    node.0 as _,
                    nodes.as_mut_ptr(),
                    edges.as_mut_ptr(),
                    &mut count
                ))
            }?;
        }
        let entries = nodes.into_iter().zip(edges).take(count);
        Ok(entries.map(|(node, data)| Dependency { node: Node(node as u64), data }).collect())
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
            .inspect_err(|_| _ = calls::cuUserObjectRelease(object, 1))
    }
}

pub(super) fn to_cuda(mode: CaptureMode) -> u32 {
    match mode {
        CaptureMode::Global => GLOBAL,
        CaptureMode::ThreadLocal => THREAD_LOCAL,
        CaptureMode::Relaxed => RELAXED,
    }
}

pub(super) fn from_cuda(mode: u32) -> DeviceResult<CaptureMode> {
    match mode {
        GLOBAL => Ok(CaptureMode::Global),
        THREAD_LOCAL => Ok(CaptureMode::ThreadLocal),
        RELAXED => Ok(CaptureMode::Relaxed),
        other => Err(unknown("cuThreadExchangeStreamCaptureMode", "capture mode", other)),
    }
}

/// The error for a value of an enum that only a newer driver has.
#[cold]
fn unknown(call: &'static str, what: &str, value: u32) -> DeviceError {
    let detail = format!("the driver gave {what} {value}, which graphpool does not know");
    DeviceError::new(call, DeviceErrorKind::Other, detail)
}
