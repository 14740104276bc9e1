//! Sleep: a pool gives back its pages and keeps its addresses, so that its blocks and graphs survive.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::atomic::Ordering;

use super::block::Request;
use super::core::Core;
use super::lane::{Lane, LaneGuard, LaneRef};
use super::reclaim::{self, Goal};
use super::waitlist::{Fences, Streams};
use super::{Allocator, Backing, Pool};
use crate::device::{DeviceErrorKind, Patience};
use crate::{Error, Result, Stream};

/// A lane that is asleep. A failure can leave it partly mapped, either on its way there or back.
#[derive(Default)]
pub(super) struct Nap {
    /// The kept bytes, by address. No entry spans two chunks. `None` until they have been copied.
    saved: Option<BTreeMap<u64, Vec<u8>>>,
    /// The starts of the chunks that have no pages.
    unmapped: BTreeSet<u64>,
}

impl Pool {
    /// Gives all of the pool's memory back to the device until [`wake`](Self::wake), and returns how much that
    /// was. Its addresses stay, so its graphs and blocks are as good afterwards as before.
    ///
    /// This waits for every graph that touches the pool, and copies the blocks to host memory, apart from those
    /// marked [`OnSleep::Discard`](crate::OnSleep::Discard). Meanwhile, using a block or replaying such a graph is
    /// an [`Error::Asleep`]. Graphs that the caller launches, and work on bare addresses, are the caller's to stop.
    ///
    /// ```
    /// # let alloc = graphpool::Allocator::for_device(0)?;
    /// # let (stream, pool) = (alloc.device().new_stream()?, alloc.private_pool());
    /// let (graph, _output) = pool.capture(&stream, |_| alloc.allocate(8 << 20, &stream))?;
    /// pool.sleep()?;
    /// assert!(pool.stats().reserved_bytes == 0 && graph.replay(&stream).is_err());
    /// pool.wake()?;
    /// graph.replay(&stream)?;
    /// # Ok::<(), graphpool::Error>(())
    /// ```
    pub fn sleep(&self) -> Result<u64> {
        let core = self.allocator().core();
        let (stream, _napping) = (core.device.new_stream()?, core.napping.lock());
        core.sleep(&[self.0.lane], &stream)
    }

    /// Takes the memory again, and restores the blocks that were kept. It does nothing to a pool that is awake.
    ///
    /// After an error, such as [`Error::OutOfMemory`], the pool is still asleep and this can be tried again.
    #[track_caller]
    pub fn wake(&self) -> Result<()> {
        let core = self.allocator().core();
        let (stream, _napping) = (core.device.new_stream()?, core.napping.lock());
        core.wake(&[self.0.lane], &stream, Request::new(0))
    }

    /// Whether it is asleep.
    pub fn is_asleep(&self) -> bool {
        self.refuse_asleep().is_err()
    }

    pub(crate) fn refuse_asleep(&self) -> Result<()> {
        self.lane().refuse_asleep()
    }
}

impl Allocator {
    /// Like [`Pool::sleep`], for the default pool and every private pool not made of segments. Allocating is then an error too.
    pub fn sleep(&self) -> Result<u64> {
        let core = self.core();
        let (stream, _napping) = (core.device.new_stream()?, core.napping.lock());
        let was_asleep = core.asleep.swap(true, Ordering::AcqRel);
        let mut lanes = core.lanes();
        let stays_awake =
            |lane: LaneGuard| lane.graphs.is_some() && lane.backing() == Backing::Segments;
        lanes.retain(|lane| !lane.lock().is_some_and(stays_awake));
        core.sleep(&lanes, &stream).inspect_err(|_| {
            let has_begun = lanes
                .iter()
                .filter_map(|lane| lane.lock())
                .any(|lane| lane.graphs.is_none() && lane.nap.is_some());
            core.asleep.store(was_asleep || has_begun, Ordering::Release);
        })
    }

    /// Like [`Pool::wake`], for every pool.
    #[track_caller]
    pub fn wake(&self) -> Result<()> {
        let core = self.core();
        let (stream, _napping) = (core.device.new_stream()?, core.napping.lock());
        core.wake(&core.lanes(), &stream, Request::new(0))?;
        core.asleep.store(false, Ordering::Release);
        Ok(())
    }
}

impl Core {
    fn sleep(&self, lanes: &[LaneRef], stream: &Stream) -> Result<u64> {
        let before = self.ledger.reserved();
        let closed =
            lanes.iter().filter_map(|lane| lane.lock()).try_for_each(|mut lane| lane.begin_nap());
        drop(self.routes.awake.write());

        let _slow = self.slow.lock();
        let saved = closed.and_then(|()| self.wait_for_all(lanes)).and_then(|()| {
            lanes.iter().map(|&lane| save(lane, stream)).collect::<Result<Vec<_>>>()
        });
        let saved = saved.inspect_err(|_| {
            // Nothing has been lost yet, so those that were awake can simply stay so.
            let drowsy = lanes
                .iter()
                .filter_map(|lane| lane.lock())
                .filter(|lane| lane.nap.as_ref().is_some_and(|nap| nap.saved.is_none()));
            drowsy.for_each(|mut lane| lane.end_nap());
        })?;
        for (lane, saved) in lanes.iter().zip(saved) {
            if let (Some(mut lane), Some(saved)) = (lane.lock(), saved) {
                lane.discard();
                lane.nap.get_or_insert_default().saved = Some(saved);
            }
        }
        // Another thread's check of a freed block may have found its lane still here.
        drop(self.routes.awake.write());
        lanes.iter().try_for_each(|&lane| self.unmap(lane))?;
        Ok(before.saturating_sub(self.ledger.reserved()))
    }

    /// Waits for every stream and graph that may touch `lanes`.
    fn wait_for_all(&self, lanes: &[LaneRef]) -> Result<()> {
        let mut streams = Streams::new();
        for lane in self.routes.lanes().into_iter().filter_map(LaneRef::lock) {
            let pins = lane
                .graphs
                .iter()
                .flat_map(|graphs| graphs.records())
                .flat_map(|record| &record.pins);
            if lanes.contains(&lane.this) {
                streams.extend(lane.all_users());
            } else if pins.into_iter().any(|pin| lanes.contains(&pin.lane)) {
                streams.extend(lane.last_users());
            }
        }
        streams.sort_unstable_by_key(|stream| stream.key());
        streams.dedup();
        if Fences::idle(&streams, Patience::Endless)? { Ok(()) } else { Err(Error::UserCapturing) }
    }

    fn unmap(&self, this: LaneRef) -> Result<()> {
        for chunk in this.lock().map_or_else(Vec::new, |lane| lane.chunks(true)) {
            self.device.unmap(chunk.clone())?;
            this.lock().iter_mut().for_each(|lane| lane.set_mapped(&chunk, false));
        }
        Ok(())
    }

    fn wake(&self, lanes: &[LaneRef], stream: &Stream, request: Request) -> Result<()> {
        let _slow = self.slow.lock();
        let asleep = |lane: &LaneRef| lane.lock().is_some_and(|lane| lane.nap.is_some());
        let lanes: Vec<_> = lanes.iter().copied().filter(asleep).collect();
        // What has been dropped meanwhile needs no pages.
        lanes.iter().try_for_each(|&lane| tidy(lane))?;
        let missing = || -> u64 {
            let chunks =
                lanes.iter().filter_map(|lane| lane.lock()).flat_map(|lane| lane.chunks(false));
            chunks.map(|chunk| chunk.end - chunk.start).sum()
        };
        if !self.map(&lanes, missing())? {
            reclaim::trim_orphans(&self.device);
            self.reclaim(Goal::All, None)?;
            if !self.map(&lanes, missing())? {
                // Holding on to a part would only deny it to whoever has to make room.
                lanes.iter().try_for_each(|&lane| self.unmap(lane))?;
                let report =
                    self.out_of_memory(lanes[0], Request { bytes: missing(), ..request }, &[]);
                return Err(Error::OutOfMemory(Box::new(report)));
            }
        }
        for &lane in &lanes {
            let borrow =
                |mut lane: LaneGuard| lane.nap.as_mut()?.saved.as_mut().map(std::mem::take);
            let saved = lane.lock().and_then(borrow).unwrap_or_default();
            let restored =
                saved.iter().try_for_each(|(&address, bytes)| stream.upload(address, bytes));
            if let Some(nap) = lane.lock().as_mut().and_then(|lane| lane.nap.as_mut()) {
                nap.saved = Some(saved);
            }
            restored?;
        }
        lanes.into_iter().filter_map(LaneRef::lock).for_each(|mut lane| lane.end_nap());
        Ok(())
    }

    /// Maps the `missing` bytes of `lanes`, and says whether there was room.
    fn map(&self, lanes: &[LaneRef], missing: u64) -> Result<bool> {
        if missing > 0 && !self.has_room_for(missing) {
            return Ok(false);
        }
        for &this in lanes {
            for chunk in this.lock().map_or_else(Vec::new, |lane| lane.chunks(false)) {
                match self.device.map(chunk.clone()) {
                    Err(error) if error.kind() == DeviceErrorKind::OutOfMemory => return Ok(false),
                    result => result?,
                }
                this.lock().iter_mut().for_each(|lane| lane.set_mapped(&chunk, true));
            }
        }
        Ok(true)
    }
}

/// Releases for good what nothing is using. Needs `slow`.
fn tidy(lane: LaneRef) -> Result<()> {
    reclaim::retire_graphs(lane, Patience::Endless)?;
    reclaim::finish_frees(lane, Patience::Endless)?;
    Ok(reclaim::release_idle(lane, &mut { u64::MAX }, Patience::Endless)?)
}

/// Copies out what an idle lane keeps, unless that has been done. Needs `slow`.
fn save(this: LaneRef, stream: &Stream) -> Result<Option<BTreeMap<u64, Vec<u8>>>> {
    tidy(this)?;
    let Some(lane) =
        this.lock().filter(|lane| lane.nap.as_ref().is_some_and(|nap| nap.saved.is_none()))
    else {
        return Ok(None);
    };
    let (kept, chunks) = (lane.kept(), lane.chunks(true));
    drop(lane);

    let mut saved = BTreeMap::new();
    for chunk in chunks {
        for span in kept.overlapping(&chunk) {
            let (start, end) = (span.start.max(chunk.start), span.end.min(chunk.end));
            let len = (end - start) as usize;
            let mut bytes = bytemuck::allocation::try_zeroed_vec(len)
                .map_err(|()| Error::other("the host has no memory for the pool's contents"))?;
            stream.download(&mut bytes, start)?;
            saved.insert(start, bytes);
        }
    }
    Ok(Some(saved))
}

impl Lane {
    #[inline]
    pub(super) fn refuse_asleep(&self) -> Result<()> {
        match self.nap {
            Some(_) => Err(Error::Asleep { pool: self.name.to_string() }),
            None => Ok(()),
        }
    }

    fn begin_nap(&mut self) -> Result<()> {
        self.refuse_recording()?;
        if self.backing() != Backing::Virtual {
            return Err(Error::WrongBacking { action: "sleep", needs: Backing::Virtual });
        }
        if self.nap.is_none() {
            self.nap = Some(Box::default());
            self.core.routes.add_asleep(1);
        }
        Ok(())
    }

    pub(super) fn end_nap(&mut self) {
        if self.nap.take().is_some() {
            self.core.routes.add_asleep(-1);
        }
    }

    /// Its blocks' bytes are out of the device's reach.
    pub(super) fn is_away(&self) -> bool {
        self.nap.as_ref().is_some_and(|nap| nap.saved.is_some())
    }

    pub(super) fn is_mapped(&self, chunk: &Range<u64>) -> bool {
        self.nap.as_ref().is_none_or(|nap| !nap.unmapped.contains(&chunk.start))
    }

    fn chunks(&self, mapped: bool) -> Vec<Range<u64>> {
        let chunks = self.arenas.iter().flat_map(|arena| arena.chunks()).map(|(chunk, _)| chunk);
        chunks.filter(|chunk| self.is_mapped(chunk) == mapped).collect()
    }

    fn set_mapped(&mut self, chunk: &Range<u64>, mapped: bool) {
        let (Some(nap), len) = (&mut self.nap, (chunk.end - chunk.start) as i64) else { return };
        let change = if mapped { len } else { -len };
        _ = if mapped {
            nap.unmapped.remove(&chunk.start)
        } else {
            nap.unmapped.insert(chunk.start)
        };
        self.account.add_reserved(change);
        self.account.update(|stats| {
            stats.sleeping_bytes = stats.sleeping_bytes.wrapping_add_signed(-change)
        });
    }

    /// Notes that `chunk` has been released for good.
    pub(super) fn forget_sleeping(&mut self, chunk: &Range<u64>) {
        let Some(nap) = &mut self.nap else { return };
        nap.saved
            .iter_mut()
            .for_each(|saved| saved.extract_if(chunk.clone(), |_, _| true).for_each(drop));
        if nap.unmapped.remove(&chunk.start) {
            self.account.update(|stats| stats.sleeping_bytes -= chunk.end - chunk.start);
        }
    }

    /// Every stream whose work may touch any of the lane.
    fn all_users(&self) -> Streams {
        let of_blocks = self.blocks.all().flat_map(|(_, block)| {
            block.users.iter().chain(block.birth.iter().map(|birth| &birth.stream))
        });
        let waited_for = self.waiting.iter().flat_map(|(_, streams)| streams);
        of_blocks.chain(waited_for).cloned().chain(self.last_users()).collect()
    }
}
