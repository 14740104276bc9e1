//! Graph trees: warming up, recording and replaying as a program's calls require.
//!
//! A graph's addresses are only right after the calls that came before it when it was recorded. So
//! graphs form a tree, and a program's calls trace a *path* through it. [`decide`] is the state
//! machine; the other files carry out what it decides.

mod call;
mod copies;
mod decide;
mod display;
mod evict;
mod input;
mod node;
mod nodes;
mod options;
mod origins;
mod path;
mod record;
mod rehearsals;

use std::fmt::Debug;
use std::hash::Hash;

use ahash::AHashMap;
use smallvec::SmallVec;

use call::Call;
use decide::NEVER_RECORDED;
pub use input::Input;
use nodes::Nodes;
pub use options::{TreeOptions, TreeStats};
use path::Path;
use rehearsals::Rehearsals;

use crate::{Allocator, Buffer, Error, Pool, PoolOptions, Result, Stats, Stream};

type NodeId = usize;
type KeyId = usize;

/// Runs a program that branches, changes shape and chains its calls, from graphs in one pool.
///
/// The first call with a key warms up, the second records, and later ones replay. Whichever happens,
/// the call's work runs exactly once. Alternative graphs share bytes, so the pool is as large as the
/// largest path.
///
/// ```
/// use graphpool::{Allocator, GraphTree};
///
/// let alloc = Allocator::for_device(0)?;
/// let stream = alloc.device().new_stream()?;
/// let mut tree = GraphTree::new(&alloc);
/// let tokens = alloc.allocate(4, &stream)?;
///
/// for token in 0..5u32 {
///     tree.step();
///     tokens.write(&stream, &[token])?;
///     let outputs = tree.run(("decode", 1), &stream, [&tokens], |inputs| {
///         let logits = alloc.allocate(4, &stream)?;
///         logits.copy_from(&stream, &inputs[0])?; // your kernels go here
///         Ok(vec![logits])
///     })?;
///     assert_eq!(outputs[0].read::<u32>(&stream)?, [token]);
/// }
/// assert_eq!(tree.stats().replays, 3);
/// # Ok::<(), graphpool::Error>(())
/// ```
pub struct GraphTree<K> {
    keys: AHashMap<K, KeyId>,
    tree: Tree,
}

/// The part of a [`GraphTree`] that does not depend on the type of its keys.
struct Tree {
    keys: Vec<Key>,
    nodes: Nodes,
    path: Path,
    rehearsals: Rehearsals,
    options: TreeOptions,
    stats: TreeStats,
    frozen: bool,
    /// Counts replays and recordings, to say which graph was used least recently.
    clock: u64,
    /// What [`Pool::orphaned_pins`] was when we last looked.
    orphaned_pins: u64,
    pool: Pool,
}

struct Key {
    name: Box<str>,
    /// The key has had its first run outside the pool, or does not need one.
    primed: bool,
    /// The key has had its warm-up inside the pool.
    warm: bool,
    /// The least total size of inputs with which the key's graph was over the budget by itself.
    too_large_from: Option<usize>,
    /// A bit for each [`Fallback`](options::Fallback) that has been logged.
    warned: u8,
}

impl<K: Hash + Eq + Debug> GraphTree<K> {
    /// An empty tree, with a private pool of its own.
    pub fn new(allocator: &Allocator) -> Self {
        Self::with_options(allocator, TreeOptions::default())
    }

    /// Like [`new`](Self::new), with options.
    pub fn with_options(allocator: &Allocator, options: TreeOptions) -> Self {
        let mut pool_options = PoolOptions::default();
        if let Some(name) = &options.name {
            pool_options = pool_options.name(name);
        }
        let tree = Tree {
            keys: Vec::new(),
            nodes: Nodes::default(),
            path: Path::default(),
            rehearsals: Rehearsals::default(),
            options,
            stats: TreeStats::default(),
            frozen: false,
            clock: 0,
            orphaned_pins: 0,
            pool: allocator.private_pool_with(pool_options),
        };
        Self { keys: AHashMap::new(), tree }
    }

    /// Does the work of `body` on `stream`, from a graph if it can.
    ///
    /// `body` is not called for a replay, so for one `key` and one set of input sizes it must always
    /// queue the same work. It must get every buffer that differs between calls from its argument. See
    /// [`Input`] for how each is passed. A call runs after the tree's previous one, on whichever stream.
    ///
    /// The results stay intact until the next [`step`](Self::step), however long they are held. After
    /// that they work until a call overwrites them, and are then an [`Error::Overwritten`] to use.
    pub fn run<'a>(
        &mut self,
        key: K,
        stream: &'a Stream,
        inputs: impl IntoIterator<Item: Into<Input<'a>>>,
        body: impl FnOnce(Vec<Buffer>) -> Result<Vec<Buffer>>,
    ) -> Result<Vec<Buffer>> {
        let keys = &mut self.tree.keys;
        let key = match self.keys.get(&key) {
            Some(&id) => id,
            None if self.tree.frozen => {
                return Err(Error::NoGraph { key: format!("{key:?}"), reason: NEVER_RECORDED });
            }
            None => {
                keys.push(Key {
                    name: format!("{key:?}").into(),
                    primed: !self.tree.options.first_run_outside,
                    warm: false,
                    too_large_from: None,
                    warned: 0,
                });
                *self.keys.entry(key).or_insert(keys.len() - 1)
            }
        };
        let mut call = Call { key, stream, inputs: SmallVec::new(), roles: SmallVec::new() };
        call.inputs.extend(inputs.into_iter().map(Into::into));
        self.tree.run(&mut call, body)
    }

    /// Begins a new iteration: the next call starts from the root, and may overwrite any earlier output.
    ///
    /// Without this, a path ends only when all of its outputs have been dropped.
    pub fn step(&mut self) {
        self.tree.path.end();
        self.tree.drop_orphans();
    }

    /// Drops every graph, and forgets every key. Outputs stay usable until they are overwritten. The
    /// memory goes back as a dropped graph's does.
    pub fn clear(&mut self) {
        self.tree.path.end();
        self.keys.clear();
        self.tree.keys.clear();
        self.tree.nodes = Nodes::default();
        self.tree.rehearsals = Rehearsals::default();
    }

    /// Stops the tree from deciding anything for itself, or lets it again.
    ///
    /// A frozen tree never warms up, records, evicts or runs uncaptured, so ranks that must enter the
    /// same collectives cannot drift apart. A call that it cannot replay is an [`Error::NoGraph`].
    pub fn set_frozen(&mut self, frozen: bool) {
        self.tree.frozen = frozen;
        self.tree.drop_lost();
    }

    /// [`Pool::sleep`] for the tree's pool. Until it wakes, every call is an [`Error::Asleep`].
    pub fn sleep(&self) -> Result<u64> {
        self.tree.pool.sleep()
    }

    /// [`Pool::wake`] for the tree's pool.
    #[track_caller]
    pub fn wake(&self) -> Result<()> {
        self.tree.pool.wake()
    }

    /// What the tree holds, and what it has done.
    pub fn stats(&self) -> TreeStats {
        TreeStats {
            graphs: self.tree.nodes.len() as u64,
            bytes: self.tree.bytes(),
            ..self.tree.stats
        }
    }

    /// The statistics of its pool. A replay's outputs are transient, and so are not counted as live.
    pub fn pool_stats(&self) -> Stats {
        self.tree.pool.stats()
    }
}
