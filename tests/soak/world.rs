//! What all the threads share.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::ThreadId;
use std::time::Duration;

use graphpool::{Allocator, Buffer, Error, Kernel, Result, Stream};
use parking_lot::Mutex;

use crate::tagged::Tagged;
use crate::tally::{Kind, Tally};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const WORKERS: usize = 8;

/// A little less than the actors would take if they could.
pub const LIMIT: u64 = 80 * MIB as u64;

pub fn mib(bytes: u64) -> String {
    format!("{:.2} MiB", bytes as f64 / MIB as f64)
}

/// One thread's part.
pub trait Actor: Send {
    /// Does one thing, which it first names in `doing`.
    fn step(&mut self, world: &World, doing: &mut &'static str) -> Result<()>;

    /// Lets go of something, having run out of memory.
    fn give_way(&mut self, world: &World) -> Result<()>;
}

pub struct World {
    pub alloc: Allocator,
    pub tally: Tally,
    /// Blocks on their way from one worker to another.
    pub mail: Mutex<VecDeque<(ThreadId, Tagged)>>,
    spin: Kernel,
    mix: Kernel,
}

impl World {
    pub fn new(alloc: Allocator) -> Result<Self> {
        let ptx = include_str!("../../cuda/samples.ptx");
        let spin = Kernel::load(alloc.device(), ptx, "spin", |_, _| Ok(()))?;
        let mix = Kernel::load(alloc.device(), ptx, "mix", |memory, words| {
            let mut y = memory.read::<u8>(words[0], words[2] as usize)?;
            let x = memory.read::<u8>(words[1], words[3] as usize)?;
            for (y, x) in y.iter_mut().zip(x.iter().cycle()) {
                *y = y.wrapping_mul(words[4] as u8).wrapping_add(*x);
            }
            memory.write(words[0], &y)
        })?;
        Ok(Self { alloc, tally: Tally::default(), mail: Mutex::default(), spin, mix })
    }

    pub fn new_stream(&self) -> Result<Stream> {
        self.alloc.device().new_stream()
    }

    /// Adds `x` to `y`, byte by byte. Only the audit can tell that a graph uses `x` in this way.
    pub fn add(&self, stream: &Stream, y: &Buffer, x: &Buffer) -> Result<()> {
        let words = [y.address_on(stream)?, x.address(), y.len() as u64, x.len() as u64, 1];
        // SAFETY: these are the kernel's parameters, and both blocks are live.
        unsafe { self.mix.launch(stream, y.len() as u32, &words) }
    }

    /// Holds a GPU's stream up for about 0.1 ms, so that the host gets ahead of it.
    pub fn delay(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the kernel takes one word, and touches no memory.
        unsafe { self.spin.launch(stream, 1, &[200_000]) }
    }

    /// Any error but running out of memory is a failure, and so is a panic.
    pub fn step(&self, actor: &mut dyn Actor) {
        let mut doing = "";
        let outcome = catch_unwind(AssertUnwindSafe(|| match actor.step(self, &mut doing) {
            Err(Error::OutOfMemory(_)) => {
                self.tally.add(Kind::OutOfMemory, 1);
                doing = "giving way";
                actor.give_way(self)
            }
            result => result,
        }));
        match outcome {
            Ok(Ok(())) => return,
            Ok(Err(error)) => self.tally.fail(format!("{doing}: {error}")),
            Err(_) => self.tally.fail(format!("{doing}: a panic")),
        }
        // On a lost context every step fails at once.
        std::thread::sleep(Duration::from_millis(10));
    }

    /// The driver's free memory once the actors have gone. Nothing of theirs may be left.
    pub fn free_bytes_when_empty(&self) -> Result<u64> {
        self.mail.lock().clear();
        if let Err(error) = self.alloc.verify().and_then(|()| self.alloc.trim()) {
            self.tally.fail(format!("the last trim: {error}"));
        }
        let stats = self.alloc.stats();
        if (stats.reserved_bytes, stats.live_blocks, stats.pending_bytes) != (0, 0, 0) {
            self.tally.fail(format!("memory is left: {stats:?}\n{}", self.alloc.retained()?));
        }
        self.alloc.device().free_bytes()
    }
}
