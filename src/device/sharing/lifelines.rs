//! Finding out which receivers have finished, at a cost that does not grow with those that have not.

use std::io;
use std::os::fd::OwnedFd;

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use slab::Slab;

use super::{USING, wire};

/// What is held for the receivers of a device's memory.
#[derive(Default)]
pub(in crate::device) struct Lifelines {
    /// Has each share's file, by its key in `shares`.
    poller: Option<OwnedFd>,
    shares: Slab<Share>,
}

struct Share {
    /// The lifeline, until the receiver has closed it. If that was by dying, its process takes its place.
    file: OwnedFd,
    hold: Box<dyn Send>,
}

/// A failure to watch, with what was to be held.
type Refused = (io::Error, Box<dyn Send>);

impl Lifelines {
    /// Keeps `hold` until the other end of `lifeline` has been closed.
    pub(super) fn watch(&mut self, lifeline: OwnedFd, hold: Box<dyn Send>) -> Result<(), Refused> {
        self.add(Share { file: lifeline, hold }, EventFlags::RDHUP)
    }

    fn add(&mut self, share: Share, events: EventFlags) -> Result<(), Refused> {
        let key = EventData::new_u64(self.shares.vacant_key() as u64);
        let poller = self.poller.take().map_or_else(|| epoll::create(CreateFlags::CLOEXEC), Ok);
        match poller
            .and_then(|poller| epoll::add(self.poller.insert(poller), &share.file, key, events))
        {
            Ok(()) => Ok(_ = self.shares.insert(share)),
            Err(error) => Err((error.into(), share.hold)),
        }
    }

    /// Hands over what was held for the receivers that have finished. This does not wait.
    pub(in crate::device) fn take_finished(&mut self) -> Vec<Box<dyn Send>> {
        let mut finished = Vec::new();
        while let Some(Share { file, hold }) = self.take_closed() {
            // A dying process closes its files in turn, so its work may outlast its lifeline.
            match process_if_unfinished(&file) {
                Some(process) => {
                    let refused = self.add(Share { file: process, hold }, EventFlags::IN).err();
                    finished.extend(refused.map(|(_, hold)| hold));
                }
                None => finished.push(hold),
            }
        }
        finished
    }

    fn take_closed(&mut self) -> Option<Share> {
        let poller = self.poller.as_ref().filter(|_| !self.shares.is_empty())?;
        let mut events = Vec::with_capacity(1);
        epoll::wait(poller, spare_capacity(&mut events), Some(&Timespec::default())).ok()?;
        let share = self.shares.try_remove(events.first()?.data.u64() as usize)?;
        // Closing the file would not do this while a forked child has it too.
        _ = epoll::delete(poller, &share.file);
        Some(share)
    }
}

/// The receiver's process, if `file` is a closed lifeline whose last message was that the bytes are in use.
fn process_if_unfinished(file: &OwnedFd) -> Option<OwnedFd> {
    let next = || {
        let mut kind = [0];
        wire::receive(file, &mut kind).ok().map(|(_, files)| (kind, files))
    };
    let (kind, mut files) = std::iter::from_fn(next).last()?;
    files.pop().filter(|_| kind == [USING])
}
