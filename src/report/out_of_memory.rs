//! What an allocation reports when it fails for want of memory.

use std::fmt;
use std::panic::Location;

use super::{Bytes, Work, agree, gateway, place};

/// Why a request could not be met. Sizes are in bytes, and cover all pools of the allocator.
///
/// `live + pending + graph_held + cached` is all that the allocator has reserved, plus `sleeping`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OutOfMemory {
    /// The size that was asked for.
    pub request: u64,
    /// The pool that it was asked of.
    pub pool: String,
    /// The allocator's limit.
    pub limit: Option<u64>,
    /// All of the device's memory.
    pub capacity: u64,
    /// What the driver has left, if it would say.
    pub device_free: Option<u64>,
    /// The limit on the process's addresses, as `ulimit -v` sets it, if that leaves too few for the request.
    pub address_limit: Option<u64>,
    /// In blocks that have an owner.
    pub live: u64,
    /// In blocks that were freed, but that a stream or a graph's pin still holds.
    pub pending: u64,
    /// Free, but kept because a graph uses it.
    pub graph_held: u64,
    /// Free, and kept for reuse.
    pub cached: u64,
    /// The part of those four that is asleep, and so takes no device memory.
    pub sleeping: u64,
    /// A capture kept it from waiting for some stream, so memory that may be idle could not be released.
    pub hidden_by_capture: bool,
    /// The largest run of free bytes in any pool, if there is one.
    pub largest_hole: Option<Hole>,
    /// The call sites that hold the most live bytes, largest first.
    pub holders: Vec<Holder>,
    /// For an error from a tree, how much of the call's work has run.
    pub work: Option<Work>,
}

/// Free bytes that could not be released, or joined to others.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Hole {
    /// Its size.
    pub bytes: u64,
    /// The calls that allocated the blocks just below and above it, where there are any.
    pub neighbours: Vec<&'static Location<'static>>,
}

/// The live blocks that one call site has allocated in one pool.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Holder {
    /// The call that allocated them.
    pub site: &'static Location<'static>,
    /// The pool's name.
    pub pool: String,
    /// How many there are.
    pub blocks: usize,
    /// The sum of their requested sizes.
    pub bytes: u64,
}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "out of memory: pool {:?} was asked for {}\n  ", self.pool, Bytes(self.request))?;
        match self.limit {
            Some(limit) => write!(f, "the limit is {}", Bytes(limit))?,
            None => f.write_str("there is no limit")?,
        }
        write!(f, "; the device has {}", Bytes(self.capacity))?;
        if let Some(free) = self.device_free {
            write!(f, ", of which {} is free", Bytes(free))?;
        }
        let [live, pending, graph_held, cached] =
            [self.live, self.pending, self.graph_held, self.cached].map(Bytes);
        write!(
            f,
            "\n  {live} live, {pending} pending, {graph_held} held by graphs, {cached} cached"
        )?;
        if self.sleeping > 0 {
            write!(f, "; {} of that is asleep", Bytes(self.sleeping))?;
        }
        if let Some(hole) = self.largest_hole.as_ref().filter(|_| self.cached >= self.request) {
            write!(f, "\n  the largest hole is {}", Bytes(hole.bytes))?;
            for (index, site) in hole.neighbours.iter().enumerate() {
                let joint = if index == 0 { ", beside a block allocated" } else { " and one" };
                write!(f, "{joint} {}", place(site))?;
            }
        }
        for Holder { site, pool, blocks, bytes } in &self.holders {
            let (bytes, noun) = (Bytes(*bytes), agree(*blocks, "block", "blocks"));
            write!(
                f,
                "\n  {bytes} in {blocks} {noun} of pool {pool:?}, allocated {}",
                place(site)
            )?;
        }
        Work::note(self.work, f)?;
        if self.holders.iter().any(|holder| gateway(holder.site).is_some()) {
            f.write_str(
                "\nhelp: to see who holds those, record a history with stacks and save a snapshot",
            )?;
        }
        if let Some(limit) = self.address_limit {
            let limit = Bytes(limit);
            write!(
                f,
                "\nhelp: the process may have only {limit} of address space, and device memory counts; raise `ulimit -v`"
            )?;
        }
        if self.hidden_by_capture {
            f.write_str("\nhelp: memory used by a capturing stream cannot be released; trim before the capture")?;
        }
        f.write_str("\nhelp: ask for less, or drop buffers or graphs")?;
        f.write_str(if self.limit.is_some() { ", or raise the limit" } else { "" })
    }
}
