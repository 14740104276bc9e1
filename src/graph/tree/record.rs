//! The calls that run the closure inside the pool: warming up, and recording.

use ahash::{AHashMap, AHashSet};

use super::copies::Copies;
use super::input::{Input, Role};
use super::node::{Binding, Node, Output};
use super::path::Position;
use super::{Call, NodeId, Tree};
use crate::pool::BlockId;
use crate::{Buffer, Capture, CaptureOptions, Result};

impl Tree {
    pub(super) fn warm_up(
        &mut self,
        call: Call<'_>,
        body: impl FnOnce(Vec<Buffer>) -> Result<Vec<Buffer>>,
    ) -> Result<Vec<Buffer>> {
        let mut held = self.path.blocks.clone();
        for (input, &role) in call.inputs.iter().zip(&call.roles) {
            input.buffer().address_on(call.stream)?;
            // The closure reads a leftover where it is, so the pool must hold that too.
            held.extend(self.pool.inspect().id(input.buffer()).filter(|_| role == Role::Leftover));
        }
        self.restore(&held)?;

        let (options, mut results) = (self.capture_options(&call), Vec::new());
        self.pool.warm_up_with(call.stream, options, |capture| {
            results = body(call.inputs.into_iter().map(Input::into_buffer).collect())?;
            self.claim(capture, &results);
            Ok(())
        })?;

        let mut pool = self.pool.inspect();
        let (run, mut seen) = (pool.last_run(), AHashSet::new());
        let blocks = results.iter().filter_map(|result| pool.id(result));
        self.path.begin_call(run);
        self.path
            .blocks
            .extend(blocks.filter(|&block| pool.run(block) == run && seen.insert(block)));
        drop(pool);
        self.path.position = Position::OffTree;
        self.keys[call.key].warm = true;
        self.stats.warm_ups += 1;
        Ok(results)
    }

    /// Captures the closure as a new child of `parent`, and replays it once.
    pub(super) fn record(
        &mut self,
        mut call: Call<'_>,
        parent: Option<NodeId>,
        body: impl FnOnce(Vec<Buffer>) -> Result<Vec<Buffer>>,
    ) -> Result<(Node, Vec<Buffer>)> {
        // A copy that could not be made would otherwise fail only after the capture.
        for (input, _) in call.inputs.iter().zip(&call.roles).filter(|(_, role)| role.is_copied()) {
            input.buffer().address_on(call.stream)?;
        }
        self.restore(&self.path.blocks.clone())?;

        let (mut inputs, mut described) = (Vec::new(), Described::default());
        let (mut graph, ()) =
            self.pool.capture_with(call.stream, self.capture_options(&call), |capture| {
                let arguments = self.bind(&mut call, &mut inputs)?;
                let copies = self.copied_from(&arguments, &call.roles);
                described = self.describe(body(arguments)?, &call, &copies)?;
                self.claim(capture, &described.results);
                Ok(())
            })?;
        graph.0.trust_held_inputs();

        let Described { results, outputs, fresh } = described;
        let places = {
            let pool = self.pool.inspect();
            fresh.iter().map(|&block| pool.place(block)).collect()
        };
        let overwrites = self.newly_overwritten(parent, |span| graph.0.writes().overlaps(span));
        let is_new = |output: &Output| matches!(*output, Output::OnPath { index, .. } if index >= self.path.blocks.len());
        let aliases = (0..outputs.len()).filter(|&index| !is_new(&outputs[index])).collect();
        let mut copies = Copies::new(&inputs);
        let _staged = copies.aim(&call, self.pool.allocator())?;
        let node = Node {
            copies,
            key: call.key,
            parent,
            graph: graph.0,
            inputs,
            fresh: places,
            outputs,
            aliases,
            overwrites,
            children: 0,
            last_used: 0,
            replays: 0,
        };
        node.graph.replay(call.stream, node.copies.transfers(), |pool, run| {
            fresh.iter().for_each(|&block| pool.set_run(block, run));
            self.path.begin_call(run);
            self.path.blocks.extend(&fresh);
        })?;
        self.stats.recordings += 1;
        Ok((node, results))
    }

    fn restore(&mut self, held: &[BlockId]) -> Result<()> {
        self.stats.restores += u64::from(self.pool.hold_only(held)?);
        Ok(())
    }

    fn capture_options(&self, call: &Call<'_>) -> CaptureOptions {
        CaptureOptions::default().name(&*self.keys[call.key].name).stacks(self.options.stacks)
    }

    /// A result may also be an outside buffer, which is not for the pool to account for.
    fn claim(&self, capture: &Capture, results: &[Buffer]) {
        capture
            .claim(&results.iter().filter(|result| self.pool.contains(result)).collect::<Vec<_>>());
    }

    /// Makes the closure's arguments inside the capture, and notes where each is.
    fn bind(&self, call: &mut Call<'_>, bindings: &mut Vec<Binding>) -> Result<Vec<Buffer>> {
        let (allocator, mut arguments) = (self.pool.allocator(), Vec::new());
        for (input, role) in call.inputs.iter_mut().zip(&call.roles) {
            let len = input.buffer().len();
            let argument = match role {
                Role::Copied | Role::Leftover => allocator.allocate(len, call.stream)?,
                // Giving up our handle lets the closure free the block.
                Role::Fixed | Role::OnPath => {
                    std::mem::replace(input, allocator.allocate(0, call.stream)?.into())
                        .into_buffer()
                }
            };
            let address = argument.address_on(call.stream)?;
            bindings.push(match role {
                Role::Fixed => Binding::Fixed(argument.downgrade()),
                Role::OnPath => Binding::OnPath { address, len },
                Role::Copied | Role::Leftover => Binding::Copied { to: address, len },
            });
            arguments.push(argument);
        }
        Ok(arguments)
    }

    /// The index of the input that each copy stands for.
    fn copied_from(&self, arguments: &[Buffer], roles: &[Role]) -> AHashMap<BlockId, usize> {
        let pool = self.pool.inspect();
        let copied = (0..roles.len()).filter(|&index| roles[index].is_copied());
        copied.filter_map(|index| Some((pool.id(&arguments[index])?, index))).collect()
    }

    /// Works out what each result is a view of.
    fn describe(
        &self,
        mut results: Vec<Buffer>,
        call: &Call<'_>,
        copies: &AHashMap<BlockId, usize>,
    ) -> Result<Described> {
        let mut indices: AHashMap<_, _> = self.path.blocks.iter().copied().zip(0..).collect();
        let (mut outputs, mut fresh) = (Vec::new(), Vec::new());
        for result in &mut results {
            let (address, len) = (result.address(), result.len());
            let pool = self.pool.inspect();
            let found =
                pool.id(result).map(|block| (block, pool.run(block), pool.place(block).span.start));
            drop(pool);
            outputs.push(match found {
                Some((block, _, start)) if let Some(&index) = copies.get(&block) => {
                    let offset = (address - start) as usize;
                    *result = call.inputs[index].buffer().view(offset..offset + len)?;
                    Output::Input { index, offset, len }
                }
                Some((block, run, _)) if run == 0 || indices.contains_key(&block) => {
                    let index = *indices.entry(block).or_insert_with(|| {
                        fresh.push(block);
                        self.path.blocks.len() + fresh.len() - 1
                    });
                    Output::OnPath { index, address, len }
                }
                _ => {
                    // Pinning it is how the tree will hear of its end.
                    result.address_on(call.stream)?;
                    Output::Outside(result.downgrade())
                }
            });
        }
        Ok(Described { results, outputs, fresh })
    }

    /// The indices of the path's blocks that a child of `parent` `touches`, less those that must be dead
    /// already because an ancestor overwrote them.
    fn newly_overwritten(
        &self,
        parent: Option<NodeId>,
        touches: impl Fn(&std::ops::Range<u64>) -> bool,
    ) -> Vec<usize> {
        let ancestors: Vec<_> = self.nodes.lineage(parent).map(|id| &self.nodes[id]).collect();
        let dead: AHashSet<_> = ancestors.iter().flat_map(|node| &node.overwrites).collect();
        let places = ancestors.iter().rev().flat_map(|node| &node.fresh);
        places
            .enumerate()
            .filter(|(index, place)| touches(&place.span) && !dead.contains(index))
            .map(|(index, _)| index)
            .collect()
    }
}

#[derive(Default)]
struct Described {
    results: Vec<Buffer>,
    outputs: Vec<Output>,
    /// The blocks that the call adds to the path.
    fresh: Vec<BlockId>,
}
