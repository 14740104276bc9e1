//! All that a captured graph has frozen, as plain data that outlasts the driver's graph.

use std::ops::Range;
use std::sync::Arc;

use super::{Operation, Residence};

/// A graph's nodes and edges. Our own guard checks are left out, and child graphs are in their place.
#[derive(Default)]
pub(crate) struct Blueprint {
    /// The user's nodes, with the same indices as in [`Contents`](super::Contents).
    pub(super) steps: Vec<Step>,
    /// Each kernel that a step launches.
    pub(super) signatures: Vec<Signature>,
    /// The parameters of all the launches, end to end.
    pub(super) parameters: Vec<u8>,
    /// In ascending order.
    pub(super) edges: Vec<Edge>,
}

/// What one node does.
pub(super) enum Step {
    Launch(Launch),
    Copy(Box<Copying>),
    Fill(Fill),
    HostCall {
        function: u64,
        /// It is not compared, because it is nearly always a new host address.
        argument: u64,
    },
    /// A batch of writes and waits.
    MemoryOperations(Box<[MemoryOperation]>),
    /// Of the driver's own graph memory.
    Allocation(Range<u64>),
    /// Of the driver's own graph memory, at this address.
    Free(u64),
    /// A node of this kind that has nothing to compare, such as the record of an event.
    Plain(&'static str),
    /// A node of this kind whose parameters the driver does not show.
    Unread(&'static str),
}

pub(super) struct Launch {
    /// An index into the blueprint's signatures.
    pub kernel: usize,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    /// Where the parameters are among the blueprint's, if the driver shows them.
    pub parameters: Option<Range<usize>>,
}

/// What the driver says about one kernel.
pub(super) struct Signature {
    pub handle: u64,
    pub name: Arc<str>,
    /// Where each parameter lies among them all, if the driver says.
    pub layout: Option<Vec<Range<usize>>>,
    pub role: Role,
}

/// Whether a kernel is one of `cuda/gather.cu`, whose parameters we know the meaning of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    User,
    /// Takes rows of a destination, a source and a length.
    Gather,
    /// Takes a destination, a length and the data.
    Store,
}

pub(super) struct Copying {
    pub from: CopyEnd,
    pub to: CopyEnd,
    /// The bytes in a row, the rows in a layer, and the layers.
    pub extent: [u64; 3],
}

pub(super) struct CopyEnd {
    /// `None` for a CUDA array.
    pub residence: Option<Residence>,
    /// An address, or an array's handle.
    pub base: u64,
    /// The byte, row and layer at which the copy starts.
    pub origin: [u64; 3],
    /// The bytes from one row to the next, and the rows from one layer to the next.
    pub strides: [u64; 2],
}

pub(super) struct Fill {
    pub address: u64,
    pub value: u32,
    pub element_bytes: u32,
    /// The elements in a row, and the rows.
    pub extent: [u64; 2],
    /// The bytes from one row to the next.
    pub pitch: u64,
}

/// A write of one value, a wait for one, or a barrier.
#[derive(Clone, Copy)]
pub(super) struct MemoryOperation {
    /// The `CUstreamBatchMemOpType`, and its flags.
    pub kind: [u32; 2],
    /// 0 for a barrier.
    pub address: u64,
    pub value: u64,
    pub is_write: bool,
}

/// The step `to` waits for the step `from`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Edge {
    pub to: u32,
    pub from: u32,
    pub data: EdgeData,
}

/// A `CUgraphEdgeData`: the port at each end, the kind of dependency, and five reserved bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub(super) struct EdgeData(pub [u8; 8]);

impl Blueprint {
    /// How many of the nodes are the user's.
    pub(crate) fn nodes(&self) -> usize {
        self.steps.len()
    }

    /// The host memory that this takes.
    pub(crate) fn host_bytes(&self) -> u64 {
        let behind_steps = self.steps.iter().map(|step| match step {
            Step::Copy(_) => size_of::<Copying>(),
            Step::MemoryOperations(batch) => size_of_val(&**batch),
            _ => 0,
        });
        let behind_signatures = self.signatures.iter().map(|signature| {
            signature.name.len() + signature.layout.as_deref().map_or(0, size_of_val)
        });
        let bytes = size_of::<Self>()
            + self.steps.capacity() * size_of::<Step>()
            + behind_steps.sum::<usize>()
            + self.signatures.capacity() * size_of::<Signature>()
            + behind_signatures.sum::<usize>()
            + self.parameters.capacity()
            + self.edges.capacity() * size_of::<Edge>();
        bytes as u64
    }

    pub(super) fn operation(&self, step: &Step) -> Operation {
        match step {
            Step::Launch(launch) => Operation::Kernel(self.signatures[launch.kernel].name.clone()),
            Step::Copy(_) => Operation::Copy,
            Step::Fill(_) => Operation::Fill,
            Step::Allocation(span) => Operation::Allocation(span.end - span.start),
            Step::HostCall { .. } => Operation::Other("a host function"),
            Step::MemoryOperations(_) => Operation::Other("a batch of memory operations"),
            Step::Free(_) => Operation::Other("a free"),
            Step::Plain(kind) | Step::Unread(kind) => Operation::Other(kind),
        }
    }

    /// All the parameters of `launch`, or no bytes if they could not be read.
    pub(super) fn bytes(&self, launch: &Launch) -> &[u8] {
        &self.parameters[launch.parameters.clone().unwrap_or_default()]
    }

    /// Each parameter of `launch` with its index. If the layout is unknown they come as one, with no index.
    pub(super) fn parameters_of(
        &self,
        launch: &Launch,
    ) -> impl Iterator<Item = (Option<usize>, &[u8])> {
        let bytes = self.bytes(launch);
        let layout = self.signatures[launch.kernel].layout.as_ref();
        let apart =
            layout.into_iter().flatten().enumerate().map(move |(index, place)| {
                (Some(index), bytes.get(place.clone()).unwrap_or_default())
            });
        apart.chain(layout.is_none().then_some((None, bytes)))
    }

    /// Gives back the room that was left for more nodes.
    pub(super) fn shrink_to_fit(&mut self) {
        self.steps.shrink_to_fit();
        self.signatures.shrink_to_fit();
        self.parameters.shrink_to_fit();
        self.edges.shrink_to_fit();
    }
}

impl Step {
    pub(super) fn is_unread(&self) -> bool {
        matches!(self, Self::Unread(_) | Self::Launch(Launch { parameters: None, .. }))
    }
}

impl CopyEnd {
    /// One end of a copy of a single row.
    pub(super) fn linear(residence: Residence, address: u64) -> Self {
        Self { residence: Some(residence), base: address, origin: [0; 3], strides: [0; 2] }
    }

    /// The addresses from the first byte of a copy of `extent` to its last.
    pub(super) fn span(&self, [width, height, depth]: [u64; 3]) -> Range<u64> {
        let [pitch, rows] = self.strides;
        let at = |x: u64, y: u64, z: u64| self.base + x + (y + z * rows) * pitch;
        let [x, y, z] = self.origin;
        at(x, y, z)..at(x + width, y + height.max(1) - 1, z + depth.max(1) - 1)
    }

    pub(super) fn is_on_host(&self) -> bool {
        matches!(self.residence, Some(Residence::PinnedHost | Residence::Unknown))
    }
}
