//! A tree on a GPU: turning tensors into buffers and back, and finding the closures that cannot be captured.

use std::borrow::Cow;
use std::fmt::Debug;
use std::hash::Hash;
use std::panic::Location;
use std::sync::Arc;

use candle_core::{Result, Tensor, bail};
use graphpool::report::{Bytes, Work};
use graphpool::{Buffer, GraphTree, TreeOptions, raw};

use super::Input;
use super::keys::{Key, Keys, Name, Stage};
use crate::Output;
use crate::bridge::{Bridge, Form};
use crate::closure::{Rules, Seen, Write, Writes};
use crate::cuda::{Blas, Generator};
use crate::error::{KEEPS_TENSORS, theirs, theirs_at};
use crate::output::OnGpu;

/// The graphs come first, so that they are dropped before what they use.
pub(super) struct GpuTree<K> {
    graphs: GraphTree<Name>,
    keys: Keys<K>,
    /// Whether the latest call got as far as `graphs`.
    has_begun: bool,
    /// The generators that the graphs may draw on.
    generators: Vec<Arc<Generator>>,
    blas: Arc<Blas>,
    bridge: Arc<Bridge>,
}

impl<K> GpuTree<K> {
    pub(super) fn new(bridge: Arc<Bridge>, options: TreeOptions) -> Result<Self> {
        Ok(Self {
            graphs: GraphTree::with_options(bridge.allocator(), options.first_run_outside(true)),
            keys: Keys::default(),
            has_begun: false,
            generators: Vec::new(),
            blas: Arc::new(Blas::new(&bridge)?),
            bridge,
        })
    }

    pub(super) fn graphs(&self) -> &GraphTree<Name> {
        &self.graphs
    }

    pub(super) fn graphs_mut(&mut self) -> &mut GraphTree<Name> {
        &mut self.graphs
    }

    pub(super) fn last_work(&self) -> Work {
        if self.has_begun { self.graphs.last_work() } else { Work::NotRun }
    }

    pub(super) fn clear(&mut self) {
        self.graphs.clear();
        self.keys = Keys::default();
        self.generators.clear();
    }
}

impl<K: Hash + Eq + Debug> GpuTree<K> {
    #[track_caller]
    pub(super) fn run(
        &mut self,
        key: K,
        inputs: &[Input<'_>],
        body: impl FnOnce(Vec<Tensor>) -> Result<Vec<Tensor>>,
    ) -> Result<Vec<Output>> {
        let Self { graphs, keys, has_begun, generators, blas, bridge } = self;
        let call = Location::caller();
        *has_begun = false;
        let originals =
            inputs.iter().map(|input| input.on_gpu(bridge)).collect::<Result<Vec<_>>>()?;
        let key = keys.entry(key, originals.iter().map(|input| input.form.clone()).collect());
        generators.retain(|generator| !generator.is_retired());

        refuse_lost_writes(inputs, key)?;

        let is_on_trial = matches!(key.stage, Stage::New | Stage::Doubted);
        let writes = if is_on_trial { Writes::Listed } else { Writes::Ignored };
        let mut seen = None;
        let on_buffers = |buffers: Vec<Buffer>| {
            let rules = Rules { writes, ..Rules::new(bridge, Some(blas)) };
            let (results, what_it_did) = rules.run(|| {
                let arguments = (inputs.iter().zip(&originals).zip(buffers))
                    .map(|((input, original), buffer)| input.argument(original, &buffer, bridge));
                let tensors = body(arguments.collect::<Result<_>>()?)?;
                key.results = tensors.iter().map(Form::of).collect();
                tensors.iter().map(|tensor| bridge.share(tensor)).collect()
            });
            seen = Some(what_it_did);
            results
        };
        let buffers =
            inputs.iter().zip(&originals).map(|(input, own)| input.of_buffer(&own.buffer));
        *has_begun = true;
        let results = graphs.run(key.name.clone(), bridge.stream(), buffers, on_buffers);

        if let Some(mut seen) = seen {
            seen.generators.retain(|new| !generators.iter().any(|known| Arc::ptr_eq(known, new)));
            generators.append(&mut seen.generators);
            seen.writes.retain(|&(address, _)| {
                let is_written = |input: &Cow<'_, OnGpu>| input.contains(address);
                let index = originals.iter().position(is_written);
                key.written_inputs.extend(index);
                index.is_none()
            });
            judge(graphs, key, &seen, results.as_ref().err(), call);
            refuse_lost_writes(inputs, key)?;
        }
        let output = |(buffer, form): (Buffer, &Form)| {
            Output::from_gpu(OnGpu { buffer, form: form.clone(), bridge: bridge.clone() }, call)
        };
        let results = results.map_err(|error| theirs_at(error, call))?;
        Ok(results.into_iter().zip(&key.results).map(output).collect())
    }
}

fn refuse_lost_writes(inputs: &[Input<'_>], key: &Key) -> Result<()> {
    match key.written_inputs.iter().find(|&&index| inputs[index].loses_writes()) {
        Some(index) => bail!(
            "the closure of \"{:?}\" writes to input {index}, which is not contiguous, so the write would reach only a copy\nhelp: pass the whole tensor, and take the view inside the closure",
            key.name
        ),
        None => Ok(()),
    }
}

/// Whether a write appends to a cache, as far as can be told. A cache keeps its length on the host, and a replay
/// would not move that on, even if each position has a key of its own.
fn appends(&(address, write): &(u64, Write)) -> bool {
    write == Write::Slice && raw::block_at(address).is_some_and(|block| block.address() != address)
}

const APPENDS: &str = "writes into the middle of a tensor that is not an input, as candle's `KvCache` does
help: use `graphpool_candle::KvCache`; or, if the place follows from the key alone, pass the tensor as `Input::fixed(&it).written()`";

/// Decides from what the closure of `key` has just done whether it may be captured.
fn judge(
    graphs: &mut GraphTree<Name>,
    key: &mut Key,
    seen: &Seen,
    failure: Option<&graphpool::Error>,
    call: &Location<'_>,
) {
    if key.stage == Stage::Excluded {
        return;
    }
    let closure = || format!("the closure given at {}:{}", call.file(), call.line());
    let obstacle = if let Some(divergence) = graphs.divergence(&key.name) {
        Some(theirs(graphpool::Error::Diverged(Box::new(divergence.clone()))).to_string())
    } else if let Some(host_call) = seen.host_call {
        Some(format!("{} {}\nhelp: {}", closure(), host_call.action(), host_call.help()))
    } else if seen.writes.iter().any(appends) {
        Some(format!("{} {APPENDS}", closure()))
    } else if matches!(failure, Some(graphpool::Error::Leak(_))) {
        Some(format!("{} keeps tensors that it makes\nhelp: {KEEPS_TENSORS}", closure()))
    } else if failure.is_none() && !seen.kept_blocks.is_empty() {
        let (count, bytes) = (seen.kept_blocks.len(), Bytes(seen.kept_blocks.iter().sum()));
        Some(format!(
            "{} keeps {count} of the tensors that it makes ({bytes})\nhelp: {KEEPS_TENSORS}",
            closure()
        ))
    } else {
        None
    };
    match obstacle {
        // The first run has not happened yet, or has to be made again.
        None if failure.is_some() => {}
        None => key.stage = Stage::Capturable,
        Some(_) if key.stage == Stage::New => {
            key.stage = Stage::Doubted;
            graphs.repeat_first_run(&key.name);
        }
        Some(reason) => {
            key.stage = Stage::Excluded;
            graphs.exclude(&key.name, reason);
        }
    }
}
