//! Reading a graph's nodes and edges from the driver.

use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::ptr::{null, null_mut};

use ahash::AHashMap;
use cudarc::driver::sys::{self, CUfunction, CUgraph, CUgraphNode, CUmemorytype};

use super::code::Code;
use super::{Cuda, calls, memory};
use crate::device::blueprint::{
    CopyEnd, Copying, EdgeData, Fill, Launch, MemoryOperation, Role, Signature, Step,
};
use crate::device::guards::gp_check;
use crate::device::reading::{Reading, Vertex};
use crate::device::{Check, DeviceResult, Residence};

/// The keys of a launch's `extra` list.
const END: usize = 0;
const BUFFER: usize = 1;
const BUFFER_SIZE: usize = 2;

/// The values of `CUgraphNodeType`. A newer driver may give others.
mod kind {
    pub const KERNEL: u32 = 0;
    pub const COPY: u32 = 1;
    pub const FILL: u32 = 2;
    pub const HOST: u32 = 3;
    pub const CHILD: u32 = 4;
    pub const EMPTY: u32 = 5;
    pub const WAIT_EVENT: u32 = 6;
    pub const RECORD_EVENT: u32 = 7;
    pub const SIGNAL_SEMAPHORE: u32 = 8;
    pub const WAIT_SEMAPHORE: u32 = 9;
    pub const ALLOCATE: u32 = 10;
    pub const FREE: u32 = 11;
    pub const MEMORY_OPERATIONS: u32 = 12;
    pub const CONDITIONAL: u32 = 13;
}

/// A `CUDA_KERNEL_NODE_PARAMS_v2`. The first version ends after `extra`.
#[repr(C)]
pub(super) struct KernelNode {
    function: CUfunction,
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    parameters: *const *const u8,
    extra: *const *const c_void,
    /// A `CUkernel`, which counts only if there is no `function`.
    kernel: CUfunction,
    _context: *mut c_void,
}

/// A `CUDA_MEMCPY3D`, with integers for its enums.
#[repr(C)]
struct CopyNode {
    from: CopyNodeEnd,
    to: CopyNodeEnd,
    extent: [u64; 3],
}

#[repr(C)]
struct CopyNodeEnd {
    origin: [u64; 3],
    _level_of_detail: u64,
    memory_type: u32,
    host: u64,
    device: u64,
    array: u64,
    _reserved: u64,
    strides: [u64; 2],
}

/// A `CUDA_BATCH_MEM_OP_NODE_PARAMS`.
#[repr(C)]
struct BatchNode {
    _context: u64,
    count: u32,
    entries: *const BatchEntry,
    _flags: u32,
}

/// A `CUstreamBatchMemOpParams`. A write or a wait has the last three fields, and a barrier has its flags
/// in the second.
#[repr(C)]
struct BatchEntry {
    kind: u32,
    barrier_flags: u32,
    address: u64,
    value: u64,
    flags: u32,
    _rest: [u32; 5],
}

/// The values of `CUstreamBatchMemOpType`. A newer driver may give others.
mod operation {
    pub const WAIT_32: u32 = 1;
    pub const WRITE_32: u32 = 2;
    pub const FLUSH: u32 = 3;
    pub const WAIT_64: u32 = 4;
    pub const WRITE_64: u32 = 5;
    pub const BARRIER: u32 = 6;
}

const _: () = {
    use std::mem::offset_of;
    assert!(size_of::<BatchEntry>() == size_of::<sys::CUstreamBatchMemOpParams>());
    assert!(size_of::<CopyNode>() == size_of::<sys::CUDA_MEMCPY3D>());
    assert!(offset_of!(CopyNode, from.host) == offset_of!(sys::CUDA_MEMCPY3D, srcHost));
    assert!(offset_of!(CopyNode, to.strides) == offset_of!(sys::CUDA_MEMCPY3D, dstPitch));
};

/// Asks a getter about a live node, and gives the memory that it has filled in.
macro_rules! ask {
    ($getter:ident($node:expr) as $answer:ty) => {{
        let mut answer = MaybeUninit::<$answer>::zeroed();
        // SAFETY: the node is live, and the answer has the layout that the getter writes.
        unsafe { driver!($getter($node, answer.as_mut_ptr().cast())) }.map(|()| answer)
    }};
}

/// Like [`ask`], for an answer that any bytes are a valid value of.
macro_rules! get {
    ($getter:ident($node:expr) as $answer:ty) => {
        // SAFETY: every byte has been zeroed or written, and the type has no enum in it.
        ask!($getter($node) as $answer).map(|answer| unsafe { answer.assume_init() })
    };
}

/// What makes each of its calls sound is the contract of [`Cuda::read_nodes`].
struct Reader<'a> {
    cuda: &'a Cuda,
    reading: &'a mut Reading,
}

impl Cuda {
    /// # Safety
    /// `graph` must be live, and nothing may change it meanwhile.
    pub(super) unsafe fn read_nodes(
        &self,
        graph: CUgraph,
        reading: &mut Reading,
    ) -> DeviceResult<()> {
        Reader { cuda: self, reading }.read_graph(graph, None)
    }
}

fn nodes_of(graph: CUgraph) -> DeviceResult<Vec<CUgraphNode>> {
    let mut count = 0;
    // SAFETY: the graph is live, and a null array asks only for the count.
    unsafe { driver!(cuGraphGetNodes(graph, null_mut(), &mut count)) }?;
    let mut nodes = vec![null_mut(); count];
    if count > 0 {
        // SAFETY: as above, and the array holds `count` entries.
        unsafe { driver!(cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count)) }?;
    }
    Ok(nodes)
}

/// Each edge as the node that it leaves, the one that it leads to, and its data.
fn edges_of(
    graph: CUgraph,
) -> DeviceResult<impl Iterator<Item = (CUgraphNode, CUgraphNode, EdgeData)>> {
    let fill = |from, to, data, count: &mut usize| {
        // SAFETY: the graph is live. The arrays are all null, which asks for the count, or all that long.
        let code = unsafe {
            match calls::cuGraphGetEdges_v2(graph, from, to, data, count) {
                Code::MISSING => calls::cuGraphGetEdges(graph, from, to, count),
                code => code,
            }
        };
        code.check("cuGraphGetEdges")
    };
    let mut count = 0;
    fill(null_mut(), null_mut(), null_mut(), &mut count)?;
    let mut from = vec![null_mut(); count];
    let mut to = vec![null_mut(); count];
    let mut data = vec![EdgeData::default(); count];
    if count > 0 {
        fill(from.as_mut_ptr(), to.as_mut_ptr(), data.as_mut_ptr(), &mut count)?;
    }
    Ok(from.into_iter().zip(to).zip(data).map(|((from, to), data)| (from, to, data)))
}

impl Reader<'_> {
    /// A child graph has `bounds`: the vertex that all its nodes follow, and the one that follows them all.
    fn read_graph(&mut self, graph: CUgraph, bounds: Option<[Vertex; 2]>) -> DeviceResult<()> {
        let nodes = nodes_of(graph)?;
        self.reading.blueprint.steps.reserve(nodes.len());
        if !self.reading.wants_edges() {
            return nodes.into_iter().try_for_each(|node| self.read_node(node).map(drop));
        }
        if let Some([start, end]) = bounds.filter(|_| nodes.is_empty()) {
            self.reading.add_edge(start, end, EdgeData::default());
        }
        let mut vertices = AHashMap::with_capacity(nodes.len());
        for node in nodes {
            let [first, last] = self.read_node(node)?;
            vertices.insert(node, [first, last]);
            if let Some([start, end]) = bounds {
                self.reading.add_edge(start, first, EdgeData::default());
                self.reading.add_edge(last, end, EdgeData::default());
            }
        }
        for (from, to, data) in edges_of(graph)? {
            if let (Some(&[_, from]), Some(&[to, _])) = (vertices.get(&from), vertices.get(&to)) {
                self.reading.add_edge(from, to, data);
            }
        }
        Ok(())
    }

    /// Gives the vertex that the edges to `node` lead to, and the one that the edges from it leave.
    fn read_node(&mut self, node: CUgraphNode) -> DeviceResult<[Vertex; 2]> {
        let step = match get!(cuGraphNodeGetType(node) as u32)? {
            kind::KERNEL => return Ok([self.read_kernel(node)?; 2]),
            kind::CHILD => {
                let child = get!(cuGraphChildGraphNodeGetGraph(node) as CUgraph)?;
                let bounds = [self.reading.add_hidden(), self.reading.add_hidden()];
                return self.read_graph(child, Some(bounds)).map(|()| bounds);
            }
            kind::COPY => {
                let CopyNode { from, to, extent } =
                    get!(cuGraphMemcpyNodeGetParams(node) as CopyNode)?;
                Step::Copy(Box::new(Copying { from: from.read()?, to: to.read()?, extent }))
            }
            kind::FILL => {
                let fill = get!(cuGraphMemsetNodeGetParams(node) as sys::CUDA_MEMSET_NODE_PARAMS)?;
                Step::Fill(Fill {
                    address: fill.dst,
                    value: fill.value,
                    element_bytes: fill.elementSize,
                    extent: [fill.width as u64, fill.height as u64],
                    pitch: fill.pitch as u64,
                })
            }
            kind::HOST => {
                let [function, argument] = get!(cuGraphHostNodeGetParams(node) as [u64; 2])?;
                Step::HostCall { function, argument }
            }
            kind::ALLOCATE => {
                let answer =
                    ask!(cuGraphMemAllocNodeGetParams(node) as sys::CUDA_MEM_ALLOC_NODE_PARAMS)?;
                // SAFETY: the driver has filled it in, and this reads only integers.
                let (start, bytes) =
                    unsafe { ((*answer.as_ptr()).dptr, (*answer.as_ptr()).bytesize) };
                Step::Allocation(start..start + bytes as u64)
            }
            kind::FREE => Step::Free(get!(cuGraphMemFreeNodeGetParams(node) as u64)?),
            kind::EMPTY => Step::Plain("an empty node"),
            kind::WAIT_EVENT => Step::Plain("a wait for an event"),
            kind::RECORD_EVENT => Step::Plain("a record of an event"),
            kind::SIGNAL_SEMAPHORE => Step::Plain("a signal to a semaphore"),
            kind::WAIT_SEMAPHORE => Step::Plain("a wait for a semaphore"),
            kind::MEMORY_OPERATIONS => match memory_operations_of(node) {
                Some(batch) => Step::MemoryOperations(batch),
                None => Step::Unread("a batch of memory operations"),
            },
            kind::CONDITIONAL => Step::Unread("a conditional node"),
            _ => Step::Unread("an unknown kind of node"),
        };
        Ok([self.reading.add_step(step); 2])
    }

    fn read_kernel(&mut self, node: CUgraphNode) -> DeviceResult<Vertex> {
        // SAFETY: null is valid for every field.
        let mut launch: KernelNode = unsafe { std::mem::zeroed() };
        // SAFETY: the node is live, and `launch` outlives the call.
        let code = unsafe {
            match calls::cuGraphKernelNodeGetParams_v2(node, &mut launch) {
                Code::MISSING => calls::cuGraphKernelNodeGetParams(node, &mut launch),
                code => code,
            }
        };
        code.check("cuGraphKernelNodeGetParams")?;

        let is_kernel = launch.function.is_null();
        let handle = if is_kernel { launch.kernel } else { launch.function };
        if self.cuda.check_kernel.get().is_some_and(|kernel| kernel.0 == handle as u64) {
            // SAFETY: `launch_check` passes this as the one parameter, and the node has a copy.
            let check = unsafe { (*launch.parameters).cast::<gp_check>().read_unaligned() };
            return Ok(self.reading.add_check(Check(check)));
        }
        let kernel = self.reading.kernel(handle as u64, || self.cuda.signature(handle, is_kernel));
        let blueprint = &mut self.reading.blueprint;
        let all = &mut blueprint.parameters;
        let start = all.len();
        // SAFETY: the node owns these arrays and all that they point to.
        let is_read = match (&blueprint.signatures[kernel].layout, unsafe { packed(&launch) }) {
            (_, Some(packed)) => {
                all.extend_from_slice(packed);
                true
            }
            (Some(layout), None) if layout.is_empty() || !launch.parameters.is_null() => {
                for (index, place) in layout.iter().enumerate() {
                    all.resize(start + place.start, 0);
                    // SAFETY: there is a pointer for each parameter, to as many bytes as it has.
                    all.extend_from_slice(unsafe {
                        std::slice::from_raw_parts(*launch.parameters.add(index), place.len())
                    });
                }
                true
            }
            _ => false,
        };
        let parameters = is_read.then_some(start..all.len());
        let KernelNode { grid, block, shared_bytes, .. } = launch;
        let launch = Launch { kernel, grid, block, shared_bytes, parameters };
        Ok(self.reading.add_step(Step::Launch(launch)))
    }
}

/// `None` if the driver does not show them, or one is of a kind that we do not know.
fn memory_operations_of(node: CUgraphNode) -> Option<Box<[MemoryOperation]>> {
    let batch = get!(cuGraphBatchMemOpNodeGetParams(node) as BatchNode).ok()?;
    if batch.entries.is_null() {
        return None;
    }
    // SAFETY: the node owns an array of `count` entries.
    let entries = unsafe { std::slice::from_raw_parts(batch.entries, batch.count as usize) };
    entries.iter().map(BatchEntry::read).collect()
}

impl BatchEntry {
    fn read(&self) -> Option<MemoryOperation> {
        use operation::*;
        let (flags, address, value) = match self.kind {
            WAIT_32 | WRITE_32 => (self.flags, self.address, u64::from(self.value as u32)),
            WAIT_64 | WRITE_64 => (self.flags, self.address, self.value),
            FLUSH | BARRIER => (self.barrier_flags, 0, 0),
            _ => return None,
        };
        let is_write = matches!(self.kind, WRITE_32 | WRITE_64);
        Some(MemoryOperation { kind: [self.kind, flags], address, value, is_write })
    }
}

impl CopyNodeEnd {
    fn read(&self) -> DeviceResult<CopyEnd> {
        let is = |wanted: CUmemorytype| self.memory_type == wanted as u32;
        let (base, residence) = if is(CUmemorytype::CU_MEMORYTYPE_ARRAY) {
            (self.array, None)
        } else if is(CUmemorytype::CU_MEMORYTYPE_DEVICE) {
            (self.device, Some(Residence::Device))
        } else {
            let base = if is(CUmemorytype::CU_MEMORYTYPE_HOST) { self.host } else { self.device };
            (base, Some(memory::residence(base)?))
        };
        Ok(CopyEnd { residence, base, origin: self.origin, strides: self.strides })
    }
}

/// The parameters of a launch that gave them as one buffer.
///
/// # Safety
/// `extra` must be null, or a list of keys and values as `cuLaunchKernel` takes.
unsafe fn packed(launch: &KernelNode) -> Option<&[u8]> {
    let mut entry = launch.extra;
    let mut buffer = null::<c_void>();
    let mut len = 0;
    // SAFETY: the list is read no further than its end, and it vouches for the buffer.
    unsafe {
        while !entry.is_null() && *entry as usize != END {
            match *entry as usize {
                BUFFER => buffer = *entry.add(1),
                BUFFER_SIZE => len = *(*entry.add(1)).cast::<usize>(),
                _ => {}
            }
            entry = entry.add(2);
        }
        (!buffer.is_null()).then(|| std::slice::from_raw_parts(buffer.cast(), len))
    }
}

impl Cuda {
    fn signature(&self, function: CUfunction, is_kernel: bool) -> Signature {
        let handle = function as u64;
        if let Some(ours) = self.copy_kernel_signature(handle) {
            return ours;
        }
        let mut signature = Signature { handle, name: "".into(), layout: None, role: Role::User };
        let get_name = if is_kernel { calls::cuKernelGetName } else { calls::cuFuncGetName };
        let get_parameter =
            if is_kernel { calls::cuKernelGetParamInfo } else { calls::cuFuncGetParamInfo };
        let mut name = null();
        // SAFETY: the handle comes from a live node, and `name` outlives the call.
        if unsafe { get_name(&mut name, function) } != Code::SUCCESS {
            return signature;
        }
        // SAFETY: the driver has given a terminated string.
        signature.name = unsafe { CStr::from_ptr(name) }.to_string_lossy().into();
        let mut layout = Vec::new();
        let mut offset = 0;
        let mut len = 0;
        let end = loop {
            // SAFETY: as above. An index past the last parameter is an invalid value, and no worse.
            match unsafe { get_parameter(function, layout.len(), &mut offset, &mut len) } {
                Code::SUCCESS => layout.push(offset..offset + len),
                end => break end,
            }
        };
        signature.layout = (end == Code::INVALID_VALUE).then_some(layout);
        signature
    }
}
