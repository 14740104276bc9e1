//! A thread that allocates tagged blocks, passes them between streams and threads, and frees them.

use std::thread;

use graphpool::{Result, Stream};

use crate::tagged::Tagged;
use crate::tally::Kind;
use crate::world::{Actor, WORKERS, World};

const MOST_HELD: usize = 16;

pub struct Worker {
    main: Stream,
    side: Stream,
    held: Vec<Tagged>,
}

impl Worker {
    pub fn new(world: &World) -> Result<Self> {
        Ok(Self { main: world.new_stream()?, side: world.new_stream()?, held: Vec::new() })
    }

    fn take_any(&mut self) -> Option<Tagged> {
        fastrand::choice(0..self.held.len()).map(|index| self.held.swap_remove(index))
    }

    /// If the source's bytes are reused too soon, the copy gets the tag of the twin that follows it.
    fn free_while_reading(&mut self, world: &World) -> Result<()> {
        let Some(source) = self.take_any() else { return Ok(()) };
        let (bytes, home) = (source.buffer.len(), source.stream.clone());
        let copy = Tagged { tag: source.tag, ..Tagged::new(world, bytes, &self.side)? };
        self.side.wait_for(&home)?;
        world.delay(&self.side)?;
        copy.buffer.copy_from(&self.side, &source.buffer)?;
        drop(source);
        self.held.push(copy);
        world.tally.add(Kind::FreeWhileAnotherStreamReads, 1);
        Tagged::new(world, bytes, &home)?.check(world)
    }

    fn swap_by_mail(&mut self, world: &World) -> Result<()> {
        let mut mail = world.mail.lock();
        mail.extend(self.take_any().map(|block| (thread::current().id(), block)));
        let full = mail.len() > WORKERS;
        let Some((sender, mut received)) = mail.pop_front_if(|_| full) else { return Ok(()) };
        drop(mail);
        self.main.wait_for(&received.stream)?;
        received.stream = self.main.clone();
        world.tally.add(Kind::FreeOnAnotherThread, (sender != thread::current().id()).into());
        received.check(world)
    }
}

/// Every scale from 1 KiB to 4 MiB is as likely.
fn any_size() -> usize {
    fastrand::usize(1..=4 << fastrand::u32(8..=20))
}

impl Actor for Worker {
    fn step(&mut self, world: &World, doing: &mut &'static str) -> Result<()> {
        match fastrand::u32(..200) {
            0 => {
                *doing = "trimming";
                world.alloc.trim()?;
                world.tally.add(Kind::Trim, 1);
            }
            1 => {
                *doing = "replacing a stream";
                self.main = world.new_stream()?;
                world.tally.add(Kind::NewStream, 1);
            }
            2..20 => {
                *doing = "taking another thread's block";
                self.swap_by_mail(world)?;
            }
            20..50 => {
                *doing = "freeing what another stream reads";
                self.free_while_reading(world)?;
            }
            _ if fastrand::usize(..MOST_HELD) >= self.held.len() => {
                *doing = "allocating";
                self.held.push(Tagged::new(world, any_size(), &self.main)?);
            }
            _ => {
                *doing = "checking a held block";
                self.give_way(world)?;
            }
        }
        Ok(())
    }

    fn give_way(&mut self, world: &World) -> Result<()> {
        self.take_any().map_or(Ok(()), |block| block.check(world))
    }
}
