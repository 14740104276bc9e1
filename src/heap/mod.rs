//! A two-level segregated-fit heap of addresses. No CUDA and no locks.
//!
//! The memory itself is on a device, so the bookkeeping lives in a side array of nodes that are
//! linked by index. Every operation but a failing search takes constant time.

mod bins;
mod placeholders;
mod signposts;
#[cfg(test)]
mod tests;

use std::ops::{Index, IndexMut, Range};

use bins::{Bins, LAST, bin_of};
use signposts::Signposts;

/// Every span starts on, and is a multiple of, this many bytes.
pub(crate) const ALIGN: u64 = 512;

/// The longest span: more than a 64-bit machine can address.
pub(crate) const MAX_LEN: u64 = 1 << 48;

/// How many spans of a request's own bin are tried before a larger span is split.
const PROBES: usize = 8;

/// Names one span of a [`Heap`] until that span is freed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct NodeId(u32);

impl NodeId {
    /// The end of every list. It names a real node that is never free, so links need no branches.
    const NONE: Self = Self(0);

    /// A small number, unique among the heap's spans, for indexing side tables.
    #[inline]
    pub(crate) fn index(self) -> usize {
        self.0 as usize
    }

    #[inline]
    pub(crate) fn from_index(index: usize) -> Self {
        Self(index as u32)
    }
}

/// One span.
///
/// ```text
/// below.start + below.len = start        start + len = above.start
/// free implies that neither below nor above is free
/// free implies that bin = bin_of(len), or LAST at the frontier, and that previous and next link that bin
/// ```
#[derive(Clone, Copy)]
struct Node {
    start: u64,
    len: u64,
    below: NodeId,
    above: NodeId,
    previous: NodeId,
    next: NodeId,
    bin: u16,
    free: bool,
}

impl Node {
    fn used(start: u64, len: u64, below: NodeId, above: NodeId) -> Self {
        let (previous, next) = (NodeId::NONE, NodeId::NONE);
        Self { start, len, below, above, previous, next, bin: 0, free: false }
    }
}

/// The nodes, with the unused ones, which have no length, chained through `next` from `vacant`.
struct Nodes {
    all: Vec<Node>,
    vacant: NodeId,
}

impl Nodes {
    #[inline(always)]
    fn insert(&mut self, node: Node) -> NodeId {
        if self.vacant == NodeId::NONE {
            self.extend();
        }
        let id = self.vacant;
        self.vacant = std::mem::replace(&mut self[id], node).next;
        id
    }

    #[cold]
    fn extend(&mut self) {
        // 2^32 spans would fill 2 TiB of one device, and far more than that of the host.
        self.vacant = NodeId(u32::try_from(self.all.len()).expect("fewer than 2^32 spans"));
        self.all.push(Node::used(0, 0, NodeId::NONE, NodeId::NONE));
    }

    #[inline]
    fn remove(&mut self, id: NodeId) {
        (self[id].next, self[id].len) = (self.vacant, 0);
        self.vacant = id;
    }
}

impl Index<NodeId> for Nodes {
    type Output = Node;

    #[inline]
    fn index(&self, id: NodeId) -> &Node {
        &self.all[id.index()]
    }
}

impl IndexMut<NodeId> for Nodes {
    #[inline]
    fn index_mut(&mut self, id: NodeId) -> &mut Node {
        &mut self.all[id.index()]
    }
}

/// Disjoint regions of addresses, each tiled by used and free spans.
pub(crate) struct Heap {
    nodes: Nodes,
    bins: Bins,
    /// The address beyond which more can be had. No span ends at 0.
    frontier: u64,
    signposts: Signposts,
}

impl Heap {
    pub(crate) fn new() -> Self {
        let all = vec![Node::used(0, 0, NodeId::NONE, NodeId::NONE)];
        Self {
            nodes: Nodes { all, vacant: NodeId::NONE },
            bins: Bins::new(),
            frontier: 0,
            signposts: Signposts::default(),
        }
    }

    /// Adds a region as one used span. It never merges with another region, even an adjacent one.
    #[inline]
    pub(crate) fn add_region(&mut self, span: Range<u64>) -> NodeId {
        debug_assert!(span.start.is_multiple_of(ALIGN) && span.end.is_multiple_of(ALIGN));
        self.nodes.insert(Node::used(span.start, span.end - span.start, NodeId::NONE, NodeId::NONE))
    }

    /// Says that the used span `id` is where the heap will grow. A free span just below it is then taken only
    /// when no other fits, because what is left of that one shortens the next growth.
    pub(crate) fn set_frontier(&mut self, id: NodeId) {
        self.frontier = self.nodes[id].start;
        for moved in [self.bins.head(LAST), self.nodes[id].below] {
            if self.nodes[moved].free {
                self.unfile(moved);
                self.file(moved);
            }
        }
    }

    /// Whether `id` covers the whole of its region.
    pub(crate) fn is_region(&self, id: NodeId) -> bool {
        self.nodes[id].below == NodeId::NONE && self.nodes[id].above == NodeId::NONE
    }

    /// Removes the region that the used span `id` covers.
    #[inline]
    pub(crate) fn remove_region(&mut self, id: NodeId) {
        debug_assert!(self.is_region(id) && !self.nodes[id].free);
        self.nodes.remove(id);
    }

    #[inline]
    pub(crate) fn span(&self, id: NodeId) -> Range<u64> {
        let node = &self.nodes[id];
        node.start..node.start + node.len
    }

    /// The lengths of the free spans just below and just above `id`, or 0 where there is none.
    pub(crate) fn free_beside(&self, id: NodeId) -> [u64; 2] {
        [self.nodes[id].below, self.nodes[id].above].map(|side| {
            let side = &self.nodes[side];
            if side.free { side.len } else { 0 }
        })
    }

    /// The free spans of at least `len` bytes, roughly smallest first.
    pub(crate) fn free_spans(&self, len: u64) -> impl Iterator<Item = NodeId> {
        std::iter::successors(Some(bin_of(len)), |&bin| self.bins.above(bin))
            .flat_map(|bin| self.bin(bin))
            .filter(move |&id| self.nodes[id].len >= len)
    }

    /// A free span of at least `len` bytes, if there is any.
    ///
    /// The request's own bin comes first, though not all of its spans fit: otherwise a tensor would
    /// miss the hole that its twin has just left.
    #[inline(always)]
    pub(crate) fn find(&self, len: u64) -> Option<NodeId> {
        debug_assert!(len > 0 && len <= MAX_LEN && len.is_multiple_of(ALIGN));
        let bin = bin_of(len);
        let mut first = self.bins.head(bin);
        if first == NodeId::NONE {
            first = self.bins.head(self.bins.above(bin)?);
        }
        if self.nodes[first].len >= len { Some(first) } else { self.search(bin, len) }
    }

    /// [`find`](Self::find), when the first span that it meets is too short.
    #[inline(never)]
    fn search(&self, bin: usize, len: u64) -> Option<NodeId> {
        let fits = |&id: &NodeId| self.nodes[id].len >= len;
        (self.bin(bin).take(PROBES).find(fits))
            .or_else(|| self.bins.above(bin).map(|bin| self.bins.head(bin)).filter(fits))
            .or_else(|| self.bin(bin).find(fits))
    }

    /// The free span that contains all of `span`. This looks at each one that is long enough.
    pub(crate) fn find_at(&self, span: &Range<u64>) -> Option<NodeId> {
        let contains =
            |&id: &NodeId| self.nodes[id].start <= span.start && span.end <= self.span(id).end;
        self.free_spans(span.end - span.start).find(contains)
    }

    /// Takes `len` bytes from the low end of a free span that fits them closely.
    #[inline(always)]
    pub(crate) fn allocate(&mut self, len: u64) -> Option<NodeId> {
        let id = self.find(len)?;
        let Node { start, len: whole, below, .. } = self.nodes[id];
        if whole == len {
            self.unfile(id);
            return Some(id);
        }
        let front = self.nodes.insert(Node::used(start, len, below, id));
        self.nodes[below].above = front;
        self.reshape(id, start + len..start + whole).below = front;
        Some(front)
    }

    /// Takes exactly `span`, which lies within the free span `id`.
    #[inline]
    pub(crate) fn allocate_at(&mut self, mut id: NodeId, span: Range<u64>) -> NodeId {
        let whole = self.span(id);
        debug_assert!(whole.start <= span.start && span.start < span.end && span.end <= whole.end);
        self.unfile(id);
        if span.start > whole.start {
            let front = id;
            id = self.split(front, span.start - whole.start);
            self.file(front);
        }
        if span.end < whole.end {
            let rest = self.split(id, span.end - span.start);
            self.file(rest);
        }
        id
    }

    /// Frees the used span `id`, and merges it with its free neighbours.
    #[inline(always)]
    pub(crate) fn free(&mut self, id: NodeId) {
        let Node { start, len, below, mut above, free, .. } = self.nodes[id];
        debug_assert!(!free && id != NodeId::NONE);
        let mut end = start + len;
        if self.nodes[above].free {
            end += self.nodes[above].len;
            if !self.nodes[below].free {
                self.reshape(above, start..end).below = below;
                self.nodes[below].above = above;
                return self.nodes.remove(id);
            }
            self.unfile(above);
            self.nodes.remove(above);
            above = self.nodes[above].above;
        } else if !self.nodes[below].free {
            return self.file(id);
        }
        self.reshape(below, self.nodes[below].start..end).above = above;
        self.nodes[above].below = below;
        self.nodes.remove(id);
    }

    /// Shortens the used span `id` to `len` bytes, and returns the rest as another used span.
    #[inline]
    pub(crate) fn split(&mut self, id: NodeId, len: u64) -> NodeId {
        let Node { start, len: whole, above, free, .. } = self.nodes[id];
        debug_assert!(!free && len > 0 && len < whole);
        let rest = self.nodes.insert(Node::used(start + len, whole - len, id, above));
        self.nodes[above].below = rest;
        let node = &mut self.nodes[id];
        (node.len, node.above) = (len, rest);
        rest
    }

    /// Extends the used span `low` over `high`, the used span just above it.
    #[inline]
    pub(crate) fn join(&mut self, low: NodeId, high: NodeId) {
        let Node { len, above, .. } = self.nodes[high];
        debug_assert!(self.nodes[low].above == high);
        self.nodes[above].below = low;
        let node = &mut self.nodes[low];
        (node.len, node.above) = (node.len + len, above);
        self.nodes.remove(high);
    }

    /// Whether `id` ends its region.
    pub(crate) fn is_highest(&self, id: NodeId) -> bool {
        self.nodes[id].above == NodeId::NONE
    }

    /// The span just below `id` in its region.
    pub(crate) fn below(&self, id: NodeId) -> Option<NodeId> {
        Some(self.nodes[id].below).filter(|&below| below != NodeId::NONE)
    }

    /// Moves the ends of the free span `id`. Most often that leaves it in its bin.
    #[inline(always)]
    fn reshape(&mut self, id: NodeId, span: Range<u64>) -> &mut Node {
        let (bin, node) = (self.bin_for(&span), &mut self.nodes[id]);
        (node.start, node.len) = (span.start, span.end - span.start);
        if bin != usize::from(node.bin) {
            self.unfile(id);
            self.file_in(bin, id);
        }
        &mut self.nodes[id]
    }

    #[inline]
    fn bin_for(&self, span: &Range<u64>) -> usize {
        if span.end == self.frontier { LAST } else { bin_of(span.end - span.start) }
    }

    #[inline]
    fn bin(&self, bin: usize) -> impl Iterator<Item = NodeId> {
        let mut next = self.bins.head(bin);
        std::iter::from_fn(move || {
            (next != NodeId::NONE).then(|| {
                let after = self.nodes[next].next;
                std::mem::replace(&mut next, after)
            })
        })
    }

    /// Marks `id` free and puts it at the front of its bin.
    #[inline]
    fn file(&mut self, id: NodeId) {
        self.file_in(self.bin_for(&self.span(id)), id);
    }

    #[inline(always)]
    fn file_in(&mut self, bin: usize, id: NodeId) {
        let node = &mut self.nodes[id];
        let next = self.bins.push(bin, id);
        (node.previous, node.next, node.bin, node.free) = (NodeId::NONE, next, bin as u16, true);
        self.nodes[next].previous = id;
    }

    /// Marks `id` used and takes it out of its bin.
    #[inline(always)]
    fn unfile(&mut self, id: NodeId) {
        let node = &mut self.nodes[id];
        debug_assert!(node.free);
        node.free = false;
        let Node { previous, next, bin, .. } = *node;
        self.nodes[next].previous = previous;
        if previous == NodeId::NONE {
            self.bins.pop(bin.into(), next);
        } else {
            self.nodes[previous].next = next;
        }
    }
}
