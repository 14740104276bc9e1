//! Graph trees: warming up, recording and replaying as a program's calls require.
//!
//! A graph's addresses are only right after the calls that came before it when it was recorded. So
//! graphs form a tree, and a program's calls trace a *path* through it. [`Tree::decide`] is the state
//! machine; the other files carry out what it decides.

mod copies;
mod display;
mod evict;
mod input;
mod node;
mod nodes;
mod options;
mod origins;
mod path;
mod record;

use std::fmt::Debug;
use std::hash::Hash;

use ahash::AHashMap;
use smallvec::SmallVec;

pub use input::Input;
use input::Role;
use node::Mismatch;
use nodes::Nodes;
use options::Fallback;
pub use options::{TreeOptions, TreeStats};
use path::{Path, Position};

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

/// All that does not depend on the type of the keys.
struct Tree {
    keys: Vec<Key>,
    nodes: Nodes,
    path: Path,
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
    warm: bool,
    /// The least total size of inputs with which its graph was over the budget by itself.
    too_large_from: Option<usize>,
    /// A bit for each [`Fallback`] that has been logged.
    warned: u8,
}

struct Call<'a> {
    key: KeyId,
    stream: &'a Stream,
    inputs: SmallVec<[Input<'a>; 32]>,
    roles: SmallVec<[Role; 32]>,
}

/// What to do with a call that no graph admits.
enum Decision {
    WarmUp,
    /// With the parent, and why its other graphs for the key will not do.
    Record(Option<NodeId>, Option<Mismatch>),
    Uncaptured(Fallback),
    /// The tree is frozen.
    Refuse(Option<Mismatch>),
}

impl<K: Hash + Eq + Debug> GraphTree<K> {
    /// An empty tree, with a private pool of its own.
    pub fn new(allocator: &Allocator) -> Self {
        Self::with_options(allocator, TreeOptions::default())
    }

    /// Like [`new`](Self::new), with options.
    pub fn with_options(allocator: &Allocator, options: TreeOptions) -> Self {
        let named = options.name.iter().fold(PoolOptions::default(), PoolOptions::name);
        let (keys, nodes, path, stats) = Default::default();
        let pool = allocator.private_pool_with(named);
        let tree = Tree {
            keys,
            nodes,
            path,
            options,
            stats,
            frozen: false,
            clock: 0,
            orphaned_pins: 0,
            pool,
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
        (self.tree.keys, self.tree.nodes) = Default::default();
    }

    /// Stops the tree from deciding anything for itself, or lets it again.
    ///
    /// A frozen tree never warms up, records, evicts or runs uncaptured, so ranks that must enter the
    /// same collectives cannot drift apart. A call that it cannot replay is an [`Error::NoGraph`].
    pub fn set_frozen(&mut self, frozen: bool) {
        self.tree.frozen = frozen;
        self.tree.drop_lost();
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

const NEVER_RECORDED: &str = "the tree is frozen, and has not recorded it after these calls";

impl Tree {
    #[inline]
    fn run(
        &mut self,
        call: &mut Call<'_>,
        body: impl FnOnce(Vec<Buffer>) -> Result<Vec<Buffer>>,
    ) -> Result<Vec<Buffer>> {
        match self.replay_or_decide(call)? {
            Ok(results) => Ok(results),
            Err(decision) => {
                let (inputs, roles) =
                    (std::mem::take(&mut call.inputs), std::mem::take(&mut call.roles));
                self.run_closure(decision, Call { inputs, roles, ..*call }, body)
            }
        }
    }

    /// The results of a replay, or else what to do with the closure.
    fn replay_or_decide(&mut self, call: &mut Call<'_>) -> Result<Result<Vec<Buffer>, Decision>> {
        self.drop_orphans();
        loop {
            let id = match self.decide(call) {
                Ok(id) => id,
                Err(decision) => return Ok(Err(decision)),
            };
            match self.nodes[id].aliased(call) {
                Some(aliased) => return self.replay(id, call, aliased).map(Ok),
                None if self.frozen => return Ok(Err(Decision::Refuse(Some(Mismatch::Input)))),
                None => self.drop_for_input(id),
            }
        }
    }

    #[cold]
    fn run_closure(
        &mut self,
        decision: Decision,
        call: Call<'_>,
        body: impl FnOnce(Vec<Buffer>) -> Result<Vec<Buffer>>,
    ) -> Result<Vec<Buffer>> {
        // The same calls must be refused whatever is decided, or a mistake would show only on the second.
        self.pool.allocator().device().check_stream(call.stream)?;
        call.stream.check_capturable()?;

        let (results, newest) = match decision {
            Decision::Refuse(mismatch) => return Err(self.refusal(&call, mismatch)),
            Decision::Uncaptured(_) if self.frozen => {
                return Err(self.refusal(&call, Some(Mismatch::Input)));
            }
            Decision::Uncaptured(why) => return self.run_uncaptured(why, call, body),
            Decision::Record(..) if !self.make_room() => {
                return self.run_uncaptured(Fallback::Budget, call, body);
            }
            Decision::WarmUp => (self.warm_up(call, body)?, None),
            Decision::Record(parent, mismatch) => {
                let bytes = call.bytes();
                let (node, results) = self.record(call, parent, body)?;
                self.stats.rerecorded_for_input += u64::from(mismatch == Some(Mismatch::Input));
                self.stats.rerecorded_for_output += u64::from(mismatch == Some(Mismatch::Output));
                let id = self.nodes.insert(node);
                self.arrive_at(id);
                (results, Some((id, bytes)))
            }
        };
        // The work has been done, so its results must not be lost to a failed trim.
        if let Err(error) = self.keep_to_budget(newest) {
            tracing::warn!(%error, "the tree may be over its budget until its next recording");
        }
        Ok(results)
    }

    /// The node to replay, or else what to do.
    #[inline]
    fn decide(&mut self, call: &mut Call<'_>) -> Result<NodeId, Decision> {
        let mut pool = self.pool.inspect();
        if self.path.calls > 0 && self.path.is_dead(&mut pool) {
            self.path.end();
        }
        call.roles.clear();
        call.roles.extend(call.inputs.iter().map(|input| match pool.id(input.buffer()) {
            Some(block) if self.path.has(block, &pool) => Role::OnPath,
            Some(_) if input.fixed => Role::Kept,
            Some(_) => Role::Leftover,
            None if input.fixed => Role::Fixed,
            None => Role::Copied,
        }));
        if call.writes_to_a_copy() {
            return Err(Decision::Uncaptured(Fallback::Write));
        }

        let parent = match self.path.position {
            Position::Root => Some(None),
            Position::After(node) => Some(Some(node)),
            Position::OffTree => None,
        };
        let branch = parent.and_then(|parent| self.nodes.branch(parent, call.key));
        let mut nearest = None;
        for &id in branch.iter().flat_map(|branch| &branch.nodes) {
            match self.nodes[id].admits(call, &self.path, &mut pool) {
                Ok(()) => return Ok(id),
                Err(mismatch) => nearest = nearest.max(Some(mismatch)),
            }
        }

        let (key, recordings) =
            (&self.keys[call.key], branch.map_or(0, |branch| branch.recordings));
        Err(match parent {
            _ if self.frozen => Decision::Refuse(nearest),
            _ if key.too_large_from.is_some_and(|bytes| call.bytes() >= bytes) => {
                Decision::Uncaptured(Fallback::Budget)
            }
            _ if self.path.calls >= self.options.max_path => Decision::Uncaptured(Fallback::Path),
            _ if recordings > self.options.max_rerecordings => {
                let over_budget = branch.is_some_and(|branch| branch.over_budget);
                Decision::Uncaptured(if over_budget {
                    Fallback::Budget
                } else {
                    Fallback::Rerecording
                })
            }
            Some(parent) if key.warm => Decision::Record(parent, nearest),
            _ => Decision::WarmUp,
        })
    }

    #[inline]
    fn replay(&mut self, id: NodeId, call: &Call<'_>, aliases: Vec<Buffer>) -> Result<Vec<Buffer>> {
        let results = self.nodes[id].replay(call, aliases, &mut self.path)?;
        self.nodes[id].replays += 1;
        self.stats.replays += 1;
        self.arrive_at(id);
        Ok(results)
    }

    fn arrive_at(&mut self, id: NodeId) {
        self.clock += 1;
        self.nodes[id].last_used = self.clock;
        self.path.position = Position::After(id);
    }

    /// Runs the closure outside the pool, which leaves the path as it is.
    fn run_uncaptured(
        &mut self,
        why: Fallback,
        call: Call<'_>,
        body: impl FnOnce(Vec<Buffer>) -> Result<Vec<Buffer>>,
    ) -> Result<Vec<Buffer>> {
        let (key, bit) = (&mut self.keys[call.key], 1 << why as u8);
        if key.warned & bit == 0 {
            key.warned |= bit;
            tracing::warn!(key = &*key.name, "the call runs uncaptured: {}", why.explanation());
        }
        call.use_inputs()?;
        self.pool.order_after_last_run(call.stream)?;
        let results = body(call.inputs.into_iter().map(Input::into_buffer).collect())?;
        *why.counter(&mut self.stats) += 1;
        Ok(results)
    }

    fn refusal(&self, call: &Call<'_>, mismatch: Option<Mismatch>) -> Error {
        let reason = match mismatch {
            None => NEVER_RECORDED,
            Some(Mismatch::Input) => {
                "the tree is frozen, and the inputs differ from those it recorded"
            }
            Some(Mismatch::Output) => {
                "the tree is frozen, and an output that the graph overwrites is still held"
            }
        };
        Error::NoGraph { key: self.keys[call.key].name.to_string(), reason }
    }
}

impl Call<'_> {
    /// Fails if an input has been overwritten.
    fn use_inputs(&self) -> Result<()> {
        self.inputs.iter().try_for_each(|input| input.buffer().address_on(self.stream).map(drop))
    }

    fn bytes(&self) -> usize {
        self.inputs.iter().map(|input| input.buffer().len()).sum()
    }

    /// Whether a write would land in a copy, or be missed by one.
    #[inline]
    fn writes_to_a_copy(&self) -> bool {
        let all = || self.inputs.iter().zip(&self.roles);
        all().filter(|(input, _)| input.written).any(|(written, _)| {
            all().any(|(input, role)| {
                role.is_copied() && input.buffer().shares_block(written.buffer())
            })
        })
    }
}
