//! What the nodes of a captured graph point at.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::blueprint::{Copying, Launch, Role, Step};
use super::reading::Reading;
use super::{Blueprint, Check, PAGE};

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
    /// With what to call it.
    Other(&'static str),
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
    /// It is the destination of a fill or a copy. What a user's kernel writes is not known.
    pub written: bool,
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
    pub(super) fn of(reading: &Reading) -> Self {
        let blueprint = &reading.blueprint;
        let mut contents = Self {
            nodes: Vec::with_capacity(blueprint.steps.len()),
            words: Vec::with_capacity(4 * blueprint.steps.len()),
            host_copies: Vec::new(),
            checks: reading.checks.clone(),
            unread: blueprint.unread(),
        };
        for step in &blueprint.steps {
            contents.nodes.push(blueprint.operation(step));
            match step {
                Step::Launch(launch) => contents.add_launch(blueprint, launch),
                Step::Copy(copy) => contents.add_copy(copy),
                Step::Fill(fill) => contents.add_operand(fill.address, true),
                _ => {}
            }
        }
        contents
    }

    fn add_launch(&mut self, blueprint: &Blueprint, launch: &Launch) {
        let role = blueprint.signatures[launch.kernel].role;
        for (index, bytes) in blueprint.parameters_of(launch) {
            let words = bytes.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word));
            match (role, index) {
                (Role::Store, Some(0)) => words.for_each(|to| self.add_operand(to, true)),
                (Role::Gather, _) => {
                    for (column, address) in (0..3).cycle().zip(words).filter(|word| word.0 < 2) {
                        self.add_operand(address, column == 0);
                    }
                }
                _ => {
                    let parameter = index.and_then(|index| index.try_into().ok());
                    let certain =
                        role == Role::User && index.is_some() && bytes.len() == size_of::<u64>();
                    words.for_each(|value| self.add_word(value, parameter, certain, false));
                }
            }
        }
    }

    fn add_copy(&mut self, copy: &Copying) {
        for (end, written) in [(&copy.from, false), (&copy.to, true)] {
            let span = end.span(copy.extent);
            match end.residence {
                None => {}
                Some(Residence::Device) => self.add_operand(span.start, written),
                Some(residence) => self.host_copies.push(HostCopy {
                    node: self.nodes.len() - 1,
                    span,
                    pinned: residence == Residence::PinnedHost,
                }),
            }
        }
    }

    /// Adds an address that the latest node is sure to use.
    fn add_operand(&mut self, value: u64, written: bool) {
        self.add_word(value, None, true, written);
    }

    fn add_word(&mut self, value: u64, parameter: Option<u8>, certain: bool, written: bool) {
        if ADDRESSES.contains(&value) {
            let node = self.nodes.len() as u32 - 1;
            self.words.push(Word { value, node, parameter, certain, written });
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
            Self::Other(kind) => f.write_str(kind),
        }
    }
}
