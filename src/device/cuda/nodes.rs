//! Reading the addresses out of a graph's nodes.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use ahash::AHashMap;
use cudarc::driver::sys::{self, CUfunction, CUgraph, CUgraphNode, CUmemorytype, CUresult};

use super::library::{KernelNode, check};
use super::{Cuda, memory};
use crate::device::guards::gp_check;
use crate::device::{Check, Contents, DeviceResult, Operation, Residence};

/// The keys of a launch's `extra` list.
const END: usize = 0;
const BUFFER: usize = 1;
const BUFFER_SIZE: usize = 2;

/// What the driver says about one kernel.
#[derive(Default)]
struct Signature {
    name: Arc<str>,
    /// Where each parameter lies among them all, if the driver says.
    layout: Option<Vec<Range<usize>>>,
}

struct Reader<'a> {
    cuda: &'a Cuda,
    contents: &'a mut Contents,
    signatures: AHashMap<CUfunction, Signature>,
}

impl Cuda {
    /// # Safety
    /// `graph` must be live, and nothing may change it meanwhile.
    pub(super) unsafe fn read_graph(
        &self,
        graph: CUgraph,
        contents: &mut Contents,
    ) -> DeviceResult<()> {
        let mut left = nodes_backwards(graph)?;
        contents.nodes.reserve(left.len());
        contents.words.reserve(4 * left.len());
        // What makes each call of `Reader` sound is this function's contract.
        let mut reader = Reader { cuda: self, contents, signatures: AHashMap::new() };
        while let Some(node) = left.pop() {
            if let Some(child) = reader.read(node)? {
                left.extend(nodes_backwards(child)?);
            }
        }
        Ok(())
    }
}

fn nodes_backwards(graph: CUgraph) -> DeviceResult<Vec<CUgraphNode>> {
    let mut count = 0;
    // SAFETY: the graph is live, and a null array asks only for the count.
    unsafe { driver!(cuGraphGetNodes(graph, null_mut(), &mut count)) }?;
    let mut nodes = vec![null_mut(); count];
    if count > 0 {
        // SAFETY: as above, and the array holds `count` entries.
        unsafe { driver!(cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count)) }?;
    }
    nodes.reverse();
    Ok(nodes)
}

/// Asks a getter about a live node, and gives the memory that it has filled in.
macro_rules! ask {
    ($getter:ident($node:expr)) => {{
        let mut answer = MaybeUninit::zeroed();
        // SAFETY: the node is live, and the answer outlives the call.
        unsafe { driver!($getter($node, answer.as_mut_ptr())) }.map(|()| answer)
    }};
}

impl Reader<'_> {
    /// Adds `node` to the contents, or returns its child graph.
    fn read(&mut self, node: CUgraphNode) -> DeviceResult<Option<CUgraph>> {
        use sys::CUgraphNodeType::*;
        let kind = ask!(cuGraphNodeGetType(node))?;
        // SAFETY: a newer driver may give a kind that the enum lacks, so it is read as its integer.
        let kind = unsafe { kind.as_ptr().cast::<u32>().read() };
        let is = |wanted: sys::CUgraphNodeType| kind == wanted as u32;

        if is(CU_GRAPH_NODE_TYPE_KERNEL) {
            self.read_kernel(node)?;
        } else if is(CU_GRAPH_NODE_TYPE_MEMCPY) {
            let copy = ask!(cuGraphMemcpyNodeGetParams(node))?;
            // SAFETY: the driver has filled it in.
            self.read_copy(unsafe { copy.assume_init() })?;
        } else if is(CU_GRAPH_NODE_TYPE_MEMSET) {
            self.contents.nodes.push(Operation::Fill);
            let fill = ask!(cuGraphMemsetNodeGetParams(node))?;
            // SAFETY: as above.
            self.contents.add_operand(unsafe { fill.assume_init() }.dst);
        } else if is(CU_GRAPH_NODE_TYPE_GRAPH) {
            let child = ask!(cuGraphChildGraphNodeGetGraph(node))?;
            // SAFETY: as above.
            return Ok(Some(unsafe { child.assume_init() }));
        } else if is(CU_GRAPH_NODE_TYPE_MEM_ALLOC) {
            let allocation = ask!(cuGraphMemAllocNodeGetParams(node))?;
            // SAFETY: as above, and this reads only an integer.
            let bytes = unsafe { (*allocation.as_ptr()).bytesize };
            self.contents.nodes.push(Operation::Allocation(bytes as u64));
        } else {
            self.contents.nodes.push(Operation::Other);
            // The later kinds are conditionals and batched memory operations. The others use no memory.
            self.contents.unread += usize::from(kind > CU_GRAPH_NODE_TYPE_MEM_FREE as u32);
        }
        Ok(None)
    }

    fn read_copy(&mut self, copy: sys::CUDA_MEMCPY3D) -> DeviceResult<()> {
        self.contents.nodes.push(Operation::Copy);
        let ends = [
            (
                copy.srcMemoryType,
                copy.srcHost as u64,
                copy.srcDevice,
                [copy.srcXInBytes, copy.srcY, copy.srcZ],
                copy.srcPitch,
                copy.srcHeight,
            ),
            (
                copy.dstMemoryType,
                copy.dstHost as u64,
                copy.dstDevice,
                [copy.dstXInBytes, copy.dstY, copy.dstZ],
                copy.dstPitch,
                copy.dstHeight,
            ),
        ];
        for (kind, host, device, first, pitch, height) in ends {
            let base = if kind == CUmemorytype::CU_MEMORYTYPE_HOST { host } else { device };
            let at = |[x, y, z]: [usize; 3]| base + (x + (y + z * height) * pitch) as u64;
            let residence = match kind {
                CUmemorytype::CU_MEMORYTYPE_ARRAY => continue,
                CUmemorytype::CU_MEMORYTYPE_DEVICE => Residence::Device,
                _ => memory::residence(base)?,
            };
            if residence == Residence::Device {
                self.contents.add_operand(at(first));
            } else {
                let [x, y, z] = first;
                let end =
                    [x + copy.WidthInBytes, y + copy.Height.max(1) - 1, z + copy.Depth.max(1) - 1];
                self.contents.add_host_copy(at(first)..at(end), residence == Residence::PinnedHost);
            }
        }
        Ok(())
    }

    fn read_kernel(&mut self, node: CUgraphNode) -> DeviceResult<()> {
        // SAFETY: null is valid for every field.
        let mut launch: KernelNode = unsafe { std::mem::zeroed() };
        // SAFETY: the node is live, and `launch` outlives the call.
        let code = self.cuda.library.kernel_node.map(|call| unsafe { call(node, &mut launch) });
        code.map(|code| check("cuGraphKernelNodeGetParams", code)).transpose()?;

        let is_kernel = launch.function.is_null();
        let handle = if is_kernel { launch.kernel } else { launch.function };
        if self.cuda.check_kernel.get().is_some_and(|kernel| kernel.0 == handle as u64) {
            // SAFETY: `launch_check` passes this as the one parameter, and the node has a copy.
            self.contents.add_check(Check(unsafe {
                (*launch.parameters).cast::<gp_check>().read_unaligned()
            }));
            return Ok(());
        }
        let Signature { name, layout } =
            self.signatures.entry(handle).or_insert_with(|| self.cuda.signature(handle, is_kernel));
        self.contents.nodes.push(Operation::Kernel(name.clone()));

        // SAFETY: the node owns these arrays and all that they point to.
        match (layout, unsafe { packed_parameters(&launch) }) {
            (Some(layout), Some(packed)) => {
                for (index, place) in layout.iter().enumerate() {
                    self.contents
                        .add_parameter(Some(index), packed.get(place.clone()).unwrap_or_default());
                }
            }
            (None, Some(packed)) => self.contents.add_parameter(None, packed),
            (Some(layout), None) if layout.is_empty() || !launch.parameters.is_null() => {
                for (index, place) in layout.iter().enumerate() {
                    // SAFETY: there is a pointer for each parameter, to as many bytes as it has.
                    let bytes = unsafe {
                        std::slice::from_raw_parts(*launch.parameters.add(index), place.len())
                    };
                    self.contents.add_parameter(Some(index), bytes);
                }
            }
            _ => self.contents.unread += 1,
        }
        Ok(())
    }
}

/// The parameters of a launch that gave them as one buffer.
///
/// # Safety
/// `extra` must be null, or a list of keys and values as `cuLaunchKernel` takes.
unsafe fn packed_parameters(launch: &KernelNode) -> Option<&[u8]> {
    let (mut entry, mut buffer, mut len) = (launch.extra, null(), 0);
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
    fn signature(&self, handle: CUfunction, is_kernel: bool) -> Signature {
        let Some(calls) = &self.library.signatures else { return Signature::default() };
        let (calls, mut name, mut layout) = (&calls[usize::from(is_kernel)], null(), Vec::new());
        // SAFETY: the handle comes from a live node, the results outlive the calls, and the name is
        // terminated. An index past the last parameter is an invalid value, and no worse.
        unsafe {
            if (calls.name)(&mut name, handle) != CUresult::CUDA_SUCCESS {
                return Signature::default();
            }
            let (mut offset, mut len) = (0, 0);
            let end = loop {
                match (calls.parameter)(handle, layout.len(), &mut offset, &mut len) {
                    CUresult::CUDA_SUCCESS => layout.push(offset..offset + len),
                    end => break end,
                }
            };
            let layout = (end == CUresult::CUDA_ERROR_INVALID_VALUE).then_some(layout);
            Signature { name: CStr::from_ptr(name).to_string_lossy().into(), layout }
        }
    }
}
