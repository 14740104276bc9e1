//! What the nodes of a captured graph point at.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::{Check, PAGE};

/// No device address lies outside this, and most integers and floats do.
const ADDRESSES: Range<u64> = PAGE..1 << 57;

/// A graph's nodes in the order that they were captured, with those of child graphs in their place.
#[derive(Default)]
pub(crate) struct Contents {
    /// The user's nodes. Everything else here refers to one by its index.
    pub nodes: Vec<Operation>,
    pub words: Vec<Word>,
    pub host_copies: Vec<HostCopy>,
    /// Our own nodes, each with the index of the user's next.
    pub checks: Vec<(usize, Check)>,
    /// How many nodes may hold addresses that the driver does not show.
    pub unread: usize,
}

/// Receives a capture's contents when it ends.
pub(crate) type Watch = Arc<OnceLock<Contents>>;

#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Operation {
    Kernel(Arc<str>),
    Copy,
    Fill,
    /// Of the driver's own graph memory, with its size.
    Allocation(u64),
    Other,
}

/// Eight bytes of a node that could be a device address. A graph has many, so this is kept small.
#[derive(Clone, Copy)]
pub(crate) struct Word {
    pub value: u64,
    node: u32,
    /// For a kernel whose layout is known.
    pub parameter: Option<u8>,
    /// It is a whole operand. Inside a struct it may as well be padding, or a field that is not in use.
    pub certain: bool,
}

/// A copy with one end in host memory.
pub(crate) struct HostCopy {
    pub node: usize,
    pub span: Range<u64>,
    pub pinned: bool,
}

/// What the driver knows about an address.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Residence {
    Device,
    PinnedHost,
    /// Pageable host memory, or nothing at all.
    Unknown,
}

impl Word {
    pub(crate) fn node(&self) -> usize {
        self.node as usize
    }
}

impl Contents {
    /// Adds an address that the latest node is sure to use.
    pub(super) fn add_operand(&mut self, value: u64) {
        self.add_word(value, None, true);
    }

    /// Adds one parameter of the latest node, or with no `index`, all of them run together.
    pub(super) fn add_parameter(&mut self, index: Option<usize>, bytes: &[u8]) {
        let certain = index.is_some() && bytes.len() == size_of::<u64>();
        for &word in bytes.as_chunks().0 {
            self.add_word(
                u64::from_ne_bytes(word),
                index.and_then(|index| index.try_into().ok()),
                certain,
            );
        }
    }

    pub(super) fn add_host_copy(&mut self, span: Range<u64>, pinned: bool) {
        self.host_copies.push(HostCopy { node: self.nodes.len() - 1, span, pinned });
    }

    pub(super) fn add_check(&mut self, check: Check) {
        self.checks.push((self.nodes.len(), check));
    }

    fn add_word(&mut self, value: u64, parameter: Option<u8>, certain: bool) {
        if ADDRESSES.contains(&value) {
            self.words.push(Word { value, node: self.nodes.len() as u32 - 1, parameter, certain });
        }
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Kernel(name) if name.is_empty() => f.write_str("a kernel"),
            Self::Kernel(name) => write!(f, "kernel {name}"),
            Self::Copy => f.write_str("a copy"),
            Self::Fill => f.write_str("a memset"),
            Self::Allocation(_) => f.write_str("an allocation"),
            Self::Other => f.write_str("another kind of node"),
        }
    }
}
