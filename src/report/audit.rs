//! What the audit of a captured graph reports.

use std::fmt;

use super::{BlockInfo, Bytes, Frame, Quoted, Work, agree, list};

/// What a graph's nodes were found to point at that they should not.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Audit {
    /// The graph's name.
    pub graph: String,
    /// How much of the graph was read.
    pub coverage: Coverage,
    /// The gravest first, and then in the order of their nodes. An address appears once.
    pub findings: Vec<Finding>,
    /// The nodes that make the coverage partial, in the order of capture.
    pub unread: Vec<UnreadNode>,
    /// For an error from a tree, how much of the call's work has run.
    pub work: Option<Work>,
}

/// A node that may use memory that an [`Audit`] could not see.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct UnreadNode {
    /// The node's place in the order of capture, from 0.
    pub node: usize,
    /// What the node does, such as `a conditional node`.
    pub operation: String,
}

/// How much of a graph an [`Audit`] has read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Coverage {
    /// Every node. A pointer that is stored in device memory is in no node, so no audit sees it.
    Complete,
    /// All but the nodes in [`Audit::unread`], such as conditionals, and before CUDA 12.4, kernels.
    #[non_exhaustive]
    Partial {
        /// How many.
        unread: usize,
    },
    /// Nothing: checks are off, or an attached capture had been ended by someone else.
    None,
}

/// One node's use of one address.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// How sure, and how grave, it is.
    pub severity: Severity,
    /// What is wrong.
    pub problem: Problem,
    /// The node's place in the order of capture, from 0.
    pub node: usize,
    /// What the node does, such as `kernel gemm` or `a copy`.
    pub operation: String,
    /// Which of a kernel's parameters holds the address, from 0.
    pub parameter: Option<usize>,
    /// The address, or 0 for a memory node.
    pub address: u64,
}

/// What becomes of a [`Finding`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Severity {
    /// It is only listed. The word lies inside a struct, and may be padding or an unused field.
    Possible,
    /// It is logged. The graph may be right, but graphpool cannot vouch for it.
    Warning,
    /// It fails the capture, unless that is [lenient](crate::CaptureOptions::lenient). Nothing excuses
    /// pageable host memory.
    Error,
}

/// What is wrong with the address in a [`Finding`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Problem {
    /// It had been freed before the node was captured.
    #[non_exhaustive]
    Freed {
        /// The last block that is known to have been there.
        block: Option<BlockInfo>,
    },
    /// It is in the scratch memory of another private pool.
    #[non_exhaustive]
    OtherPool {
        /// That pool's name.
        pool: String,
        /// The last block that is known to have been there.
        block: Option<BlockInfo>,
    },
    /// It is in host memory that the graph does not own.
    #[non_exhaustive]
    HostMemory {
        /// The size of the copy, or 0 for any other use.
        bytes: u64,
        /// Whether the memory is page-locked, and so was probably meant for this.
        pinned: bool,
    },
    /// The node allocates from the driver, out of sight of every pool and limit.
    #[non_exhaustive]
    MemoryNode {
        /// How much.
        bytes: u64,
    },
}

/// A block outside a graph's pool that stays for as long as the graph does.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pinned {
    /// The block.
    pub block: BlockInfo,
    /// The name of its pool.
    pub pool: String,
    /// Its owners have all gone, so only graphs are keeping it.
    pub dropped: bool,
}

/// Host data that was uploaded during a capture. The graph has a copy, and writes that at every replay.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Upload {
    /// Where it is written.
    pub address: u64,
    /// Its size.
    pub bytes: u64,
    /// The calls that led to it, innermost first, unless the capture took no stacks.
    pub stack: Vec<Frame>,
}

impl fmt::Display for Upload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} to {:#x}", Bytes(self.bytes), self.address)?;
        Frame::of_user(&self.stack).map_or(Ok(()), |frame| write!(f, ", uploaded in {frame}"))
    }
}

impl Audit {
    /// Whether it has no warning and no error.
    pub fn is_clean(&self) -> bool {
        self.severity() < Some(Severity::Warning)
    }

    /// Whether the capture fails. A copy uses its host memory for certain, however `lenient` the capture is.
    pub(crate) fn fails(&self, lenient: bool) -> bool {
        let mut errors = self.findings.iter().filter(|finding| finding.severity == Severity::Error);
        errors.any(|error| !lenient || matches!(error.problem, Problem::HostMemory { .. }))
    }

    fn severity(&self) -> Option<Severity> {
        self.findings.first().map(|finding| finding.severity)
    }
}

impl fmt::Display for Audit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { graph, coverage, findings, unread, work } = self;
        let graph = Quoted(graph);
        if *coverage == Coverage::None {
            return write!(f, "graph {graph} has not been audited");
        }
        let (count, noun) = (findings.len(), agree(findings.len(), "finding", "findings"));
        write!(f, "the audit of graph {graph} has {count} {noun}")?;
        if !unread.is_empty() {
            let count = unread.len();
            let nodes = agree(count, "node", "nodes");
            write!(f, ", and is partial: it cannot follow the addresses in {count} {nodes}")?;
        }
        list(f, findings)?;
        list(f, unread)?;
        Work::note(*work, f)?;
        let mut help: Vec<_> = findings.iter().map(|finding| finding.problem.help()).collect();
        if !unread.is_empty() {
            help.push("call `address_on` in the capture for each buffer that such a node uses");
        }
        help.sort_unstable();
        help.dedup();
        help.into_iter().try_for_each(|help| write!(f, "\nhelp: {help}"))
    }
}

impl fmt::Display for UnreadNode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "node {} ({}) may use memory that the audit cannot see",
            self.node, self.operation
        )
    }
}

impl Problem {
    fn help(&self) -> &'static str {
        match self {
            Self::Freed { .. } => "keep a buffer until all the work that uses it has been captured",
            Self::OtherPool { .. } => "return that block from its own capture, and keep it",
            Self::HostMemory { .. } => {
                "every replay uses that host memory again; give it to `Capture::keep_host`"
            }
            Self::MemoryNode { .. } => {
                "allocate from graphpool, and give libraries such as cuBLAS a workspace"
            }
        }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { severity, problem, node, operation, parameter, address } = self;
        write!(f, "node {node} ({operation}")?;
        parameter.iter().try_for_each(|parameter| write!(f, ", parameter {parameter}"))?;
        let uses = if *severity == Severity::Possible { "may use" } else { "uses" };
        let block = match problem {
            Problem::Freed { block } => {
                write!(f, ") {uses} {address:#x}, which had been freed")?;
                block
            }
            Problem::OtherPool { pool, block } => {
                write!(f, ") {uses} {address:#x}, which is scratch memory of pool {pool:?}")?;
                block
            }
            Problem::HostMemory { bytes, pinned } => {
                write!(f, ") {uses} ")?;
                if *bytes > 0 {
                    write!(f, "{} of ", Bytes(*bytes))?;
                }
                let kind = if *pinned { "pinned" } else { "pageable" };
                return write!(
                    f,
                    "{kind} host memory at {address:#x}, which the graph does not own"
                );
            }
            Problem::MemoryNode { bytes } => {
                return write!(f, ") takes {} from the driver", Bytes(*bytes));
            }
        };
        block.iter().try_for_each(|block| write!(f, "\n    it was {block}"))
    }
}
