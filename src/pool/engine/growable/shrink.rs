//! Shortening a block, in the steps of a sleep: refuse new work, wait for what was queued, and unmap.

use super::Resize;
use crate::device::Patience;
use crate::pool::engine::Goal;
use crate::pool::lane::{LaneRef, directory};
use crate::pool::memory::{Fences, Streams};
use crate::pool::private::{Kind, PinnedBlock};
use crate::{Error, Result};

impl Resize<'_> {
    pub(super) fn shrink(&self) -> Result<()> {
        self.stream.refuse_capture("shrink a buffer")?;
        let Some(mut lane) = self.block.lane.lock() else { return Ok(()) };
        lane.begin_shrink(self.block.slot, self.request.bytes)?;
        drop(lane);
        let result = self.core.device().despite_captures(|| self.wait_and_commit());
        if let Some(mut lane) = self.block.lane.lock() {
            lane.end_shrink();
        }
        match result {
            Err(Error::UserCapturing) if self.core.shared.routes().any_attached() => {
                Err(Error::CannotShrink {
                    reason: "an attached capture, which may use it, is open",
                })
            }
            result => result,
        }
    }

    fn wait_and_commit(&self) -> Result<()> {
        self.core.shared.sleep_barrier().wait_for_all();
        if !Fences::idle(&self.users()?, Patience::Endless)? {
            return Err(Error::UserCapturing);
        }
        let growth = self.core.lock_growth();
        self.block.lane.lock().map_or(Ok(()), |lane| lane.refuse_asleep())?;
        self.commit(&growth)?;
        // The block has shrunk whatever becomes of its chunks, and a later trim releases any that are left.
        if let Err(error) = self.core.release_idle(&growth, self.block.lane, Goal::All) {
            tracing::debug!(%error, "a buffer that has shrunk keeps its pages for now");
        }
        Ok(())
    }

    /// Every stream whose work may touch the block, directly or by replaying a graph. Fails if some graph that
    /// does so could not be refused.
    fn users(&self) -> Result<Streams> {
        let pin = PinnedBlock::from(self.block);
        let Some(lane) = self.block.lane.lock() else { return Ok(Streams::new()) };
        let (mut users, pools) = (lane.last_users(), lane.memory().pinning_pools());
        drop(lane);
        users.push(self.stream.bind());
        for lane in pools.into_iter().filter_map(directory::lane).filter_map(LaneRef::lock_pool) {
            // Until an attached capture has ended, we cannot tell whether it uses the block.
            if lane.pool().recording().is_some_and(|open| open.kind() == Kind::Attached) {
                return Err(Error::UserCapturing);
            }
            let graphs = lane.pool().graphs();
            if graphs.surviving().any(|graph| graph.is_attached && graph.pins.contains(&pin)) {
                return Err(Error::CannotShrink {
                    reason: "a graph that you launch yourself uses it",
                });
            }
            if graphs.all().any(|graph| graph.pins.contains(&pin)) {
                users.extend(lane.last_users());
            }
        }
        Ok(users)
    }
}
