//! What the nodes of a captured graph point at.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use ahash::AHashMap;

use super::blueprint::{Copying, Launch, Role, Step};
use super::reading::Reading;
use super::{Blueprint, Check, Device, DeviceResult, PAGE};

/// No device address lies outside this, and most integers and floats do.
const ADDRESSES: Range<u64> = PAGE..1 << 57;

/// A texture object is an index into a table of the GPU's, which has this many entries.
const TEXTURE_HANDLES: Range<u64> = 1..1 << 20;

/// A graph's nodes in the order that they were captured, with those of child graphs in their place.
#[derive(Default)]
pub(crate) struct Contents {
    /// The user's nodes. Everything else here refers to one by its index.
    pub nodes: Vec<Operation>,
    pub words: Vec<Word>,
    pub host_copies: Vec<HostCopy>,
    /// Our own nodes, each with the index of the user's next.
    pub checks: Vec<(usize, Check)>,
    /// The nodes that may hold addresses that the driver does not show.
    pub unread: Vec<usize>,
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
    /// It is the destination of a fill, a copy or a memory operation. What a user's kernel writes is not known.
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
    pub(super) fn of(reading: &Reading, device: &Device) -> DeviceResult<Self> {
        let blueprint = &reading.blueprint;
        let mut scan = Scan {
            contents: Self {
                nodes: Vec::with_capacity(blueprint.steps.len()),
                words: Vec::with_capacity(4 * blueprint.steps.len()),
                checks: reading.checks.clone(),
                ..Self::default()
            },
            device,
            likely_addresses: device.likely_addresses(),
            textures: AHashMap::new(),
        };
        device.relaxed(|_| {
            blueprint.steps.iter().try_for_each(|step| scan.add_step(blueprint, step))
        })?;
        Ok(scan.contents)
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

/// Finds the words in one graph.
struct Scan<'a> {
    contents: Contents,
    device: &'a Device,
    likely_addresses: Range<u64>,
    /// What is behind each small integer that has been tried as a texture object.
    textures: AHashMap<u64, Option<u64>>,
}

impl Scan<'_> {
    fn add_step(&mut self, blueprint: &Blueprint, step: &Step) -> DeviceResult<()> {
        let contents = &mut self.contents;
        if step.is_unread() {
            contents.unread.push(contents.nodes.len());
        }
        contents.nodes.push(blueprint.operation(step));
        match step {
            Step::Launch(launch) => return self.add_launch(blueprint, launch),
            Step::Copy(copy) => contents.add_copy(copy),
            Step::Fill(fill) => contents.add_operand(fill.address, true),
            Step::HostCall { argument, .. } => contents.add_word(*argument, None, false, false),
            Step::MemoryOperations(batch) => {
                batch.iter().for_each(|entry| contents.add_operand(entry.address, entry.is_write));
            }
            Step::Allocation(_) | Step::Free(_) | Step::Plain(_) | Step::Unread(_) => {}
        }
        Ok(())
    }

    fn add_launch(&mut self, blueprint: &Blueprint, launch: &Launch) -> DeviceResult<()> {
        let role = blueprint.signatures[launch.kernel].role;
        for (index, bytes) in blueprint.parameters_of(launch) {
            match (role, index) {
                (Role::User, _) => self.add_parameter(index, bytes)?,
                (Role::Gather, _) => {
                    for (column, address) in
                        (0..3).cycle().zip(words(bytes)).filter(|word| word.0 < 2)
                    {
                        self.contents.add_operand(address, column == 0);
                    }
                }
                (Role::Store, Some(0)) => {
                    words(bytes).for_each(|to| self.contents.add_operand(to, true))
                }
                // An upload's data may be a table of pointers.
                (Role::Store, _) => {
                    words(bytes).for_each(|value| self.contents.add_word(value, None, false, false))
                }
            }
        }
        Ok(())
    }

    /// Adds one parameter of the latest node, or with no `index`, all of them run together.
    fn add_parameter(&mut self, index: Option<usize>, bytes: &[u8]) -> DeviceResult<()> {
        let parameter = index.and_then(|index| index.try_into().ok());
        let certain = index.is_some() && bytes.len() == size_of::<u64>();
        for value in words(bytes) {
            self.contents.add_word(value, parameter, certain, false);
            // The integer may as well be a count that happens to equal a texture's handle.
            if let Some(address) = self.behind_texture(value)? {
                self.contents.add_word(address, parameter, false, false);
            }
        }
        // A packed struct can have a pointer at any offset. Most of these values are parts of two fields,
        // so they are held to a narrower range.
        for offset in 1..size_of::<u64>() {
            for value in words(bytes.get(offset..).unwrap_or_default()) {
                if self.likely_addresses.contains(&value) {
                    self.contents.add_word(value, parameter, false, false);
                }
            }
        }
        Ok(())
    }

    fn behind_texture(&mut self, value: u64) -> DeviceResult<Option<u64>> {
        if !TEXTURE_HANDLES.contains(&value) {
            return Ok(None);
        }
        if let Some(&known) = self.textures.get(&value) {
            return Ok(known);
        }
        let address = self.device.backend().behind_texture(value)?;
        self.textures.insert(value, address);
        Ok(address)
    }
}

fn words(bytes: &[u8]) -> impl Iterator<Item = u64> {
    bytes.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word))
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
