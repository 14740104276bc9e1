//! The calls that run the closure inside the pool: warming up, and recording.

use ahash::AHashSet;

use super::copies::Copies;
use super::input::Role;
use super::node::{Binding, Node, Output};
use super::origins::{Origins, Results};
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
        // The closure reads a leftover where it is, so the pool must hold that too.
        self.restore(&call, &[Role::Kept, Role::Leftover])?;
        let kept: Vec<_> =
            self.blocks_with(&call, &[Role::Kept]).into_iter().map(|(_, block)| block).collect();

        let key = call.key;
        let options = self.capture_options(&call);
        let shapes = call.shapes(&self.pool);
        let mut results = Vec::new();
        let ((), lifetimes) = self.pool.run_warm_up(call.stream, &options, true, |capture| {
            results = body(call.into_arguments())?;
            self.claim(capture, &results);
            Ok(())
        })?;

        self.rehearsals.remember(key, shapes, lifetimes);

        let pool = self.pool.lock();
        let run = pool.last_run();
        let mut seen = AHashSet::new();
        let blocks = results.iter().filter_map(|result| pool.id(result));
        self.path.begin_call(run);
        self.path.blocks.extend(kept);
        self.path
            .blocks
            .extend(blocks.filter(|&block| pool.run(block) == Some(run) && seen.insert(block)));
        drop(pool);
        self.path.position = Position::OffTree;
        self.keys[key].warm = true;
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
        self.restore(&call, &[Role::Kept])?;
        let kept = self.blocks_with(&call, &[Role::Kept]);
        let in_place = self.blocks_with(&call, &[Role::Kept, Role::OnPath]);

        let lifetimes = self.rehearsals.find(call.key, &call.shapes(&self.pool));
        if lifetimes.is_some() {
            // The plan will back just the pages that it needs, which are not those of the warm-up.
            self.pool.trim()?;
        }

        let mut inputs = Vec::new();
        let mut results = Results::default();
        let (graph, ()) =
            self.pool.capture_with(call.stream, self.capture_options(&call), |capture| {
                let arguments = self.bind(&mut call, &mut inputs, lifetimes.is_some())?;
                if let Some(lifetimes) = &lifetimes {
                    // A path's order is fixed, so its outputs may lie in other graphs' scratch.
                    capture.recorder.follow(lifetimes, false)?;
                }
                let origins = Origins::of(&arguments, &self.pool);
                results = origins.trace(body(arguments)?, &call)?;
                self.claim(capture, &results.buffers);
                Ok(())
            })?;
        let mut graph = graph.into_replayer();
        // These inputs are different blocks at each call, and the path shows that they are intact.
        graph.stop_checking(in_place.into_iter().map(|(_, block)| block));

        let Results { buffers, outputs, fresh, unrepeatable } = results;
        let place = |block| self.pool.lock().place(block);
        let mut node = Node {
            key: call.key,
            parent,
            copies: Copies::new(&inputs),
            inputs,
            kept: kept.iter().map(|&(index, block)| (index, place(block))).collect(),
            fresh: fresh.iter().copied().map(place).collect(),
            aliases: (0..outputs.len())
                .filter(|&index| !matches!(outputs[index], Output::Fresh { .. }))
                .collect(),
            outputs,
            overwrites: self.newly_overwritten(parent, |span| graph.writes().overlaps(span)),
            graph,
            children: 0,
            lost: unrepeatable,
            last_used: 0,
            replays: 0,
        };
        let _staged = node.copies.aim(&call, &self.pool)?;
        node.graph.replay(call.stream, node.copies.transfers(), |pool, run| {
            for &block in &fresh {
                pool.set_run(block, run);
            }
            self.path.begin_call(run);
            self.path.blocks.extend(kept.iter().map(|(_, block)| block).chain(&fresh));
        })?;
        self.stats.recordings += 1;
        Ok((node, buffers))
    }

    /// Checks the call's inputs, and has the pool hold just the path and those inputs with `roles`.
    fn restore(&mut self, call: &Call<'_>, roles: &[Role]) -> Result<()> {
        call.use_inputs()?;
        let inputs = self.blocks_with(call, roles).into_iter().map(|(_, block)| block);
        let held: Vec<_> = self.path.blocks.iter().copied().chain(inputs).collect();
        self.stats.restores += u64::from(self.pool.hold_only(&held)?);
        Ok(())
    }

    /// The index and the block of each input that has one of `roles`, which are roles within the pool.
    fn blocks_with(&self, call: &Call<'_>, roles: &[Role]) -> Vec<(usize, BlockId)> {
        let pool = self.pool.lock();
        let indices = (0..call.roles.len()).filter(|&index| roles.contains(&call.roles[index]));
        indices.filter_map(|index| Some((index, pool.id(call.inputs[index].buffer())?))).collect()
    }

    fn capture_options(&self, call: &Call<'_>) -> CaptureOptions {
        CaptureOptions::default()
            .name(&*self.keys[call.key].name)
            .stacks(self.options.stacks)
            .lenient(self.options.lenient)
    }

    /// A result may also be an outside buffer, which is not for the pool to account for.
    fn claim(&self, capture: &Capture, results: &[Buffer]) {
        capture
            .claim(&results.iter().filter(|result| self.pool.contains(result)).collect::<Vec<_>>());
    }

    /// Makes the closure's arguments inside the capture, and notes where each is.
    fn bind(
        &self,
        call: &mut Call<'_>,
        bindings: &mut Vec<Binding>,
        planned: bool,
    ) -> Result<Vec<Buffer>> {
        let allocator = self.pool.allocator();
        let mut arguments = Vec::new();
        for (input, role) in call.inputs.iter_mut().zip(&call.roles) {
            let len = input.buffer().len();
            let argument = match role {
                Role::Copied | Role::Leftover => {
                    allocator.allocate_input(len, call.stream, planned)?
                }
                Role::Fixed | Role::Kept => input.buffer().clone(),
                // Giving up our handle lets the closure free the block.
                Role::OnPath => {
                    std::mem::replace(input, allocator.allocate(0, call.stream)?.into())
                        .into_buffer()
                }
            };
            let address = argument.address_on(call.stream)?;
            bindings.push(match role {
                Role::Fixed => Binding::Fixed(argument.downgrade()),
                &role @ (Role::OnPath | Role::Kept) => Binding::InPlace { role, address, len },
                Role::Copied | Role::Leftover => Binding::Copied { to: address, len },
            });
            arguments.push(argument);
        }
        Ok(arguments)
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
        let places = ancestors.iter().rev().flat_map(|node| node.places());
        places
            .enumerate()
            .filter(|(index, place)| touches(&place.span) && !dead.contains(index))
            .map(|(index, _)| index)
            .collect()
    }
}
