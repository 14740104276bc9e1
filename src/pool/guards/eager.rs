//! Guards for the default pool's blocks. Their checks are never captured.
//!
//! A drop makes no driver call, so a freed block waits in [`Lane::unchecked`] for the next slow path.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{State, Subject};
use crate::Result;
use crate::device::{DeviceResult, Patience, Stage, Stream};
use crate::pool::block::{BlockRef, Slot};
use crate::pool::core::Core;
use crate::pool::free::unpin;
use crate::pool::lane::{Lane, LaneRef};
use crate::pool::waitlist::{Fences, Streams};
use crate::pool::{Allocator, reclaim};

/// Sets the guard of a new block, and poisons it.
pub(super) fn arm(block: BlockRef, stream: &Stream) -> DeviceResult<()> {
    let Some((core, subject)) =
        block.lane.lock().map(|lane| (lane.core.clone(), Subject::from(&lane.blocks[block.slot])))
    else {
        return Ok(());
    };
    core.guards.arm(stream, subject, Stage::Born)?;
    let poisoned = Some(Arc::new(stream.fence()?));
    if let Some(watch) =
        block.lane.lock().as_mut().and_then(|lane| lane.blocks[block.slot].watch.as_mut())
    {
        (watch.state, watch.poisoned) = (State::Armed, poisoned);
    }
    Ok(())
}

/// Checks and recycles a lane's freed blocks on `home`, its own stream, which is not capturing.
pub(super) fn check_freed_on(core: &Core, lane: LaneRef, home: &Stream) -> DeviceResult<()> {
    let _no_new_sleep = core.routes.awake.read();
    // A sleep that has begun may have waited for `home` already.
    if lane.lock().is_some_and(|lane| lane.nap.is_some()) {
        return Ok(());
    }
    check_unchecked(lane, |slots| check(lane, slots, home, Stage::Freed).map(|()| true))
}

/// Checks and recycles a lane's freed blocks, if its stream has finished with them.
///
/// That stream is not ours to queue work on: it could begin a capture at any moment.
pub(in crate::pool) fn check_freed(lane: LaneRef, patience: Patience) -> DeviceResult<()> {
    let unsettled = lane.lock().filter(|lane| lane.core.guards.unsettled.load(Ordering::Acquire));
    unsettled.map(|lane| lane.core.clone()).map(|core| core.guards.settle()).transpose()?;
    check_unchecked(lane, |slots| {
        let home: Streams = lane.lock().and_then(|lane| lane.home.clone()).into_iter().collect();
        check_aside(lane, slots, &home, patience, Stage::Freed)
    })
}

/// Recycles the lane's unchecked blocks if `check` says that it has dealt with them.
fn check_unchecked(
    lane: LaneRef,
    check: impl FnOnce(&[Slot]) -> DeviceResult<bool>,
) -> DeviceResult<()> {
    let slots = lane.lock().map_or_else(Vec::new, |mut lane| std::mem::take(&mut lane.unchecked));
    if slots.is_empty() {
        return Ok(());
    }
    let checked = check(&slots);
    if let Some(mut lane) = lane.lock() {
        match checked {
            Ok(true) => slots.into_iter().for_each(|slot| lane.release(slot)),
            _ => lane.unchecked.extend(slots),
        }
    }
    checked.map(drop)
}

/// Checks blocks on a stream of our own, once their `users` are idle, and says whether those were.
fn check_aside(
    lane: LaneRef,
    slots: &[Slot],
    users: &Streams,
    patience: Patience,
    stage: Stage,
) -> DeviceResult<bool> {
    let Some(core) = lane.lock().map(|lane| lane.core.clone()) else { return Ok(false) };
    if !Fences::idle(users, patience)? {
        return Ok(false);
    }
    let _no_unmapping = core.routes.awake.read();
    core.guards.aside(|stream| check(lane, slots, stream, stage)).map(|()| true)
}

fn check(lane: LaneRef, slots: &[Slot], stream: &Stream, stage: Stage) -> DeviceResult<()> {
    for &slot in slots {
        let Some(mut lane) =
            lane.lock().filter(|lane| lane.blocks[slot].is(State::Armed) && !lane.is_away())
        else {
            continue;
        };
        let (core, subject) = (lane.core.clone(), Subject::from(&lane.blocks[slot]));
        if stage == Stage::Freed {
            // Should this be tried again, its own poison must not be taken for a stale read.
            lane.blocks[slot].set(State::Bare);
        }
        drop(lane);
        core.guards.expire([core.guards.check(stream, subject, stage, None)?]);
    }
    Ok(())
}

impl Allocator {
    /// Waits for the work that uses this allocator's memory, and reports what it has done wrong.
    ///
    /// That is an [`Error::Corruption`](crate::Error::Corruption) for any overrun or stale read since the
    /// last such report. Only blocks that were allocated at [`Checks::Full`](crate::Checks::Full) can
    /// show one, and with none of those this does nothing.
    pub fn verify(&self) -> Result<()> {
        let core = self.core();
        let _napping = core.napping.lock();
        let lanes = if core.guards.log.get().is_some() { core.lanes() } else { Vec::new() };
        // Graphs first: they use blocks of the other lanes.
        for &lane in &lanes {
            reclaim::retire_graphs(lane, Patience::Endless)?;
            Fences::idle(
                &lane.lock().map(|lane| lane.last_users()).unwrap_or_default(),
                Patience::Endless,
            )?;
        }
        for lane in lanes {
            reclaim::finish_frees(lane, Patience::Endless)?;
            let Some((slots, users)) = lane.lock().map(|mut lane| lane.pin_armed()) else {
                continue;
            };
            let checked = check_aside(lane, &slots, &users, Patience::Endless, Stage::Alive);
            slots.into_iter().for_each(|slot| unpin(BlockRef { lane, slot }));
            checked?;
        }
        core.guards.poll()
    }
}

impl Lane {
    /// Keeps the default pool's guarded blocks in place, and returns them with all the lane's users.
    fn pin_armed(&mut self) -> (Vec<Slot>, Streams) {
        let blocks = self.blocks.all().filter(|(_, block)| {
            self.graphs.is_none() && self.nap.is_none() && block.is(State::Armed)
        });
        let (slots, mut users): (Vec<_>, _) =
            (blocks.map(|(slot, _)| slot).collect(), self.last_users());
        for &slot in &slots {
            self.blocks[slot].pins += 1;
            users.extend(self.blocks[slot].users.iter().cloned());
        }
        users.sort_unstable_by_key(|user| user.key());
        users.dedup();
        (slots, users)
    }
}
