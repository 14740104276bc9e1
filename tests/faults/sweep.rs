//! The driver: one run of a scenario for each place where it can fail.

use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, Location, catch_unwind, resume_unwind};

use graphpool::history::Level;
use graphpool::{
    Allocator, Backing, Buffer, Checks, Device, Error, HostControl, HostOptions, Result, Stream,
};

use crate::invariants::{assert_books_balance, assert_nothing_is_left, live_blocks};
use crate::registry::Registry;
use crate::{KIB, MIB};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// One device call fails. The step is tried again, and the scenario goes on.
    Once,
    /// Every call fails from there until a step has. Then as for `Once`.
    Outage,
    /// Every call fails from there until the scenario has given up and dropped all it has. It then runs anew.
    ForGood,
    /// A closure panics at a [`Run::hazard`]. Then as for `Once`.
    Panic,
    /// It returns an error there instead.
    Refusal,
}

pub const CALLS: &[Fault] = &[Fault::Once, Fault::Outage, Fault::ForGood];
const CLOSURES: &[Fault] = &[Fault::Panic, Fault::Refusal];
pub const ALL: &[Fault] =
    &[Fault::Once, Fault::Outage, Fault::ForGood, Fault::Panic, Fault::Refusal];

pub type Setup = (Checks, Backing);
pub const OFF: Setup = (Checks::Off, Backing::Virtual);
pub const AUDIT: Setup = (Checks::Audit, Backing::Virtual);
pub const FULL: Setup = (Checks::Full, Backing::Virtual);
pub const SEGMENTS: Setup = (Checks::Audit, Backing::Segments);

/// How the host device words its faults, and so how a closure's are worded too.
const INJECTED: &str = "an injected fault";

/// One run of a scenario. Faults strike only inside its [steps](Self::step).
pub struct Run {
    pub alloc: Allocator,
    pub main: Stream,
    pub side: Stream,
    registry: Registry,
    fault: Fault,
    /// How many calls or hazards are yet to pass before the fault, until it has struck.
    fuse: Cell<Option<u64>>,
    /// Calls are failing, and will go on doing so.
    down: Cell<bool>,
    /// How many calls have been made where no fault could strike.
    spared: Cell<u64>,
    failed_steps: Cell<u64>,
    bystanders: RefCell<Vec<(Buffer, u8)>>,
}

/// Runs `scenario` with each of `faults` at each place in turn.
pub fn sweep(faults: &[Fault], setups: &[Setup], scenario: fn(&Run) -> Result<()>) {
    for (&fault, &setup) in faults.iter().flat_map(|f| setups.iter().map(move |s| (f, s))) {
        let (mut places, mut failed_steps) = (0, 0);
        loop {
            let outcome = catch_unwind(|| Run::new(fault, setup, places).play(scenario));
            match outcome.unwrap_or_else(|_| panic!("with {fault:?} at {places}, in {setup:?}")) {
                Some(failed) => (places, failed_steps) = (places + 1, failed_steps + failed),
                None => break,
            }
        }
        println!("{fault:?} in {setup:?}: {places} places, {failed_steps} failed steps");
        assert!(failed_steps > 0, "no {fault:?} has failed any step");
    }
}

impl Run {
    fn new(fault: Fault, (checks, backing): Setup, place: u64) -> Self {
        let device = Device::host(HostOptions::default().capacity(1 << 30).seed(place));
        let alloc = Allocator::with_backing(&device, backing);
        alloc.set_checks(checks);
        alloc.set_history(Level::CallSite);
        let [main, side] = [(); 2].map(|()| device.new_stream().unwrap());
        let (down, spared, failed_steps, bystanders) = Default::default();
        Self {
            registry: Registry::of(&alloc),
            alloc,
            main,
            side,
            fault,
            fuse: Some(place).into(),
            down,
            spared,
            failed_steps,
            bystanders,
        }
    }

    /// Says how many steps failed, or `None` if the scenario has ended before the fault.
    fn play(self, scenario: fn(&Run) -> Result<()>) -> Option<u64> {
        self.add_bystander();
        let result = scenario(&self);
        let struck = self.fuse.take().is_none();
        self.down.set(false);
        self.host().fail_calls(0..0);
        if let Err(error) = result {
            assert!(self.fault == Fault::ForGood && struck, "{error}");
            assert_books_balance(&self.alloc);
            self.alloc.wake().unwrap();
            scenario(&self).unwrap();
        }
        for (buffer, tag) in self.bystanders.take() {
            self.assert_holds(&buffer, &self.main, tag);
        }
        assert_nothing_is_left(&self.alloc);
        self.registry.assert_agrees_with(&self.alloc);
        struck.then_some(self.failed_steps.get())
    }

    pub fn host(&self) -> HostControl<'_> {
        self.alloc.device().host_control().unwrap()
    }

    /// Takes whatever bytes come next, which must stay its own to the end of the run.
    pub fn add_bystander(&self) {
        self.unharmed(|| {
            let tag = 200 + self.bystanders.borrow().len() as u8;
            match self.filled(&self.main, KIB, tag) {
                Err(Error::Asleep { .. }) => {}
                buffer => self.bystanders.borrow_mut().push((buffer.unwrap(), tag)),
            }
        });
    }

    /// Runs `body` on a device that works, even in an outage. In a step, nothing exposed may follow it.
    pub fn unharmed<T>(&self, body: impl FnOnce() -> T) -> T {
        self.host().fail_calls(0..0);
        let (spared, start, value) = (self.spared.get(), self.host().calls(), body());
        self.spared.set(spared + self.host().calls() - start);
        self.host().fail_calls(0..if self.down.get() { u64::MAX } else { 0 });
        value
    }

    /// One operation, which must leave the live blocks as they were if it fails, and work the next time.
    #[track_caller]
    pub fn step<T>(&self, operation: impl FnMut() -> Result<T>) -> Result<T> {
        let may_fail = self.fuse.get().is_some() || self.down.get();
        let before = may_fail.then(|| live_blocks(&self.alloc));
        self.step_with(operation, || assert_eq!(Some(live_blocks(&self.alloc)), before))
    }

    /// Like [`step`](Self::step), with another check of what a failure leaves.
    #[track_caller]
    pub fn step_with<T>(
        &self,
        mut operation: impl FnMut() -> Result<T>,
        after_failure: impl FnOnce(),
    ) -> Result<T> {
        let error = match self.exposed(&mut operation) {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        let step = Location::caller();
        assert!(error.to_string().contains(INJECTED), "{step} gave the wrong error: {error}");
        self.failed_steps.update(|count| count + 1);
        self.down.set(self.fault == Fault::ForGood);
        self.unharmed(|| {
            assert_books_balance(&self.alloc);
            self.registry.assert_agrees_with(&self.alloc);
            assert!(!self.main.is_capturing().unwrap() && !self.side.is_capturing().unwrap());
            after_failure();
        });
        if self.down.get() {
            return Err(error);
        }
        self.add_bystander();
        Ok(operation().unwrap_or_else(|error| panic!("{step} failed again: {error}")))
    }

    fn exposed<T>(&self, operation: impl FnOnce() -> Result<T>) -> Result<T> {
        let (host, lasts) = (self.host(), self.fault != Fault::Once);
        let calls = || host.calls() - self.spared.get();
        let (start, fuse) = (calls(), self.fuse.get().filter(|_| CALLS.contains(&self.fault)));
        if let Some(fuse) = fuse {
            host.fail_calls(fuse..if lasts { u64::MAX } else { fuse + 1 });
        }
        let outcome = catch_unwind(AssertUnwindSafe(operation));
        if let Some(fuse) = fuse {
            self.fuse.set(fuse.checked_sub(calls() - start));
            self.down.set(lasts && self.fuse.get().is_none());
            self.unharmed(|| ());
        }
        outcome.unwrap_or_else(|panic| match panic.is::<Fault>() {
            true => Err(Error::other(INJECTED)),
            false => resume_unwind(panic),
        })
    }

    /// A place in a closure where it may panic, or give up.
    pub fn hazard(&self) -> Result<()> {
        let Some(fuse) = self.fuse.get().filter(|_| CLOSURES.contains(&self.fault)) else {
            return Ok(());
        };
        self.fuse.set(fuse.checked_sub(1));
        match (fuse, self.fault) {
            // This skips the panic hook, and its noise.
            (0, Fault::Panic) => resume_unwind(Box::new(self.fault)),
            (0, _) => Err(Error::other(INJECTED)),
            _ => Ok(()),
        }
    }

    /// Only the start of a large block is written, which keeps the host from committing the rest.
    #[track_caller]
    pub fn filled(&self, stream: &Stream, bytes: usize, tag: u8) -> Result<Buffer> {
        let buffer = self.alloc.allocate(bytes, stream)?;
        buffer.view(0..bytes.min(KIB))?.fill(stream, tag).map(|()| buffer)
    }

    #[track_caller]
    pub fn assert_holds(&self, buffer: &Buffer, stream: &Stream, tag: u8) {
        let start = buffer.view(0..buffer.len().min(KIB)).unwrap();
        let bytes = self.unharmed(|| start.read::<u8>(stream)).unwrap();
        assert!(bytes == vec![tag; start.len()], "expected {tag}, found {:?}", &bytes[..4]);
    }

    pub fn set_limit(&self, mib: usize) {
        self.alloc.set_limit(Some((mib * MIB) as u64));
    }
}
