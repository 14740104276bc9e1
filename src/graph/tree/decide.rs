//! A tree's state machine: whether a call replays, warms up, records or runs uncaptured.

use super::input::Role;
use super::node::Mismatch;
use super::options::Fallback;
use super::path::Position;
use super::{Call, NodeId, Tree};
use crate::{Buffer, Error, Result};

/// What to do with a call that no graph admits.
enum Decision {
    FirstRun,
    WarmUp,
    /// Holds the new graph's parent, and why that parent's other graphs for the key will not do.
    Record(Option<NodeId>, Option<Mismatch>),
    Uncaptured(Fallback),
    /// The tree is frozen.
    Refuse(Option<Mismatch>),
}

pub(super) const NEVER_RECORDED: &str =
    "the tree is frozen, and has not recorded it after these calls";

impl Tree {
    #[inline]
    pub(super) fn run(
        &mut self,
        call: &mut Call<'_>,
        body: impl FnOnce(Vec<Buffer>) -> Result<Vec<Buffer>>,
    ) -> Result<Vec<Buffer>> {
        match self.replay_or_decide(call)? {
            Ok(results) => Ok(results),
            Err(decision) => {
                let inputs = std::mem::take(&mut call.inputs);
                let roles = std::mem::take(&mut call.roles);
                self.run_closure(decision, Call { inputs, roles, ..*call }, body)
            }
        }
    }

    /// The results of a replay, or else what to do with the closure.
    fn replay_or_decide(&mut self, call: &mut Call<'_>) -> Result<Result<Vec<Buffer>, Decision>> {
        self.drop_orphans();
        if self.pool.may_have_discards() {
            call.use_inputs()?;
        }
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
        self.pool.refuse_asleep()?;

        let leave_out =
            |outside| self.pool.leave_out_of_profile(&self.keys[call.key].name, outside);
        let _left_out = match decision {
            Decision::FirstRun => leave_out(Some(call.stream)),
            Decision::WarmUp | Decision::Record(..) => leave_out(None),
            Decision::Uncaptured(_) | Decision::Refuse(_) => None,
        };
        let (results, newest) = match decision {
            Decision::Refuse(mismatch) => return Err(self.refusal(&call, mismatch)),
            Decision::FirstRun => {
                let key = call.key;
                let results = self.run_outside(call, body)?;
                self.keys[key].primed = true;
                self.stats.uncaptured_for_first_run += 1;
                return Ok(results);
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
        let pool = self.pool.lock();
        if self.path.calls > 0 && self.path.is_dead(&pool) {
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
            return Err(if self.frozen {
                Decision::Refuse(Some(Mismatch::Input))
            } else {
                Decision::Uncaptured(Fallback::Write)
            });
        }

        let parent = match self.path.position {
            Position::Root => Some(None),
            Position::After(node) => Some(Some(node)),
            Position::OffTree => None,
        };
        let branch = parent.and_then(|parent| self.nodes.branch(parent, call.key));
        let mut nearest = None;
        for &id in branch.iter().flat_map(|branch| &branch.nodes) {
            match self.nodes[id].admits(call, &self.path, &pool) {
                Ok(()) => return Ok(id),
                Err(mismatch) => nearest = nearest.max(Some(mismatch)),
            }
        }

        let key = &self.keys[call.key];
        let recordings = branch.map_or(0, |branch| branch.recordings);
        Err(match parent {
            _ if self.frozen => Decision::Refuse(nearest),
            _ if !key.primed => Decision::FirstRun,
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
        let results = self.nodes[id].replay(call, aliases, &self.pool, &mut self.path)?;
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

    fn run_uncaptured(
        &mut self,
        why: Fallback,
        call: Call<'_>,
        body: impl FnOnce(Vec<Buffer>) -> Result<Vec<Buffer>>,
    ) -> Result<Vec<Buffer>> {
        let key = &mut self.keys[call.key];
        let bit = 1 << why as u8;
        if key.warned & bit == 0 {
            key.warned |= bit;
            tracing::warn!(key = &*key.name, "the call runs uncaptured: {}", why.explanation());
        }
        self.run_outside(call, body).inspect(|_| *why.counter(&mut self.stats) += 1)
    }

    /// Runs the closure outside the pool, which leaves the path as it is.
    fn run_outside(
        &self,
        call: Call<'_>,
        body: impl FnOnce(Vec<Buffer>) -> Result<Vec<Buffer>>,
    ) -> Result<Vec<Buffer>> {
        call.use_inputs()?;
        self.pool.order_after_last_run(call.stream)?;
        body(call.into_arguments())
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
