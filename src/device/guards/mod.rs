//! The kernel in `cuda/guards.h`, and the log in which it reports faults.

#[allow(non_camel_case_types, dead_code, reason = "bindgen writes it")]
mod bindings;

use std::ops::Range;

use bindings::*;
pub(super) use bindings::{gp_check, gp_log};

use super::{Device, DeviceResult, Stream};
use crate::sync::atomic::{AtomicU64, Ordering};
use crate::sync::is_forked_child;

/// The words of a [`gp_log`].
pub(super) type LogWords = [AtomicU64; size_of::<gp_log>() / size_of::<u64>()];

/// A moment in a block's life.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    /// Sets the guard, and poisons the block.
    Born,
    /// Sets the guard of a block that has its contents already.
    BornFull,
    /// Looks for faults.
    Alive,
    /// Looks for faults, and poisons the block with its tag.
    Freed,
}

/// One run of the kernel.
#[derive(Clone, Copy)]
pub(crate) struct Check(pub(super) gp_check);

impl Check {
    /// The block and its guard.
    pub(crate) fn span(&self) -> Range<u64> {
        self.0.address..self.0.address + self.0.bytes + u64::from(self.0.guard)
    }

    pub(crate) fn tag(&self) -> u32 {
        self.0.tag
    }

    pub(crate) fn stage(&self) -> Stage {
        let stages = [Stage::Born, Stage::BornFull, Stage::Freed];
        stages.into_iter().find(|stage| stage.steps() == self.0.steps).unwrap_or(Stage::Alive)
    }

    /// Does on this thread what the kernel does on a GPU.
    ///
    /// # Safety
    /// [`span`](Self::span) must be host memory that nothing else is using, and the log must exist.
    pub(super) unsafe fn run_on_host(&self) {
        unsafe extern "C" {
            fn graphpool_check(check: *const gp_check);
        }
        // SAFETY: the function touches only the span, and the log, which it writes atomically.
        unsafe { graphpool_check(&self.0) }
    }
}

impl Stage {
    fn steps(self) -> u32 {
        match self {
            Self::Born => GP_SET_GUARD | GP_POISON_NEW,
            Self::BornFull => GP_SET_GUARD,
            Self::Alive => GP_VERIFY,
            Self::Freed => GP_VERIFY | GP_POISON_FREED,
        }
    }
}

/// What a check found in the block with this `tag`.
pub(crate) struct Fault {
    pub tag: u32,
    pub kind: FaultKind,
}

pub(crate) enum FaultKind {
    /// The guard is damaged from this offset.
    Overrun(u32),
    /// The block holds another's poison.
    Stale(Poison),
}

/// The part of a tag that poison has room for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Poison(u32);

impl Poison {
    pub(crate) fn of(tag: u32) -> Self {
        Self(tag & ((1 << GP_POISON_TAG_BITS) - 1))
    }
}

/// Where checks report. It is host memory, so looking costs no driver call.
pub(crate) struct FaultLog {
    device: Device,
    /// Of [`LogWords`] that last as long as the device.
    address: u64,
    /// For checks that belong to no user's stream.
    pub stream: Stream,
}

impl FaultLog {
    /// Fails as unsupported if the driver is too old for the kernel.
    pub(crate) fn new(device: &Device) -> DeviceResult<Self> {
        let stream = device.create_stream()?;
        let spare = device.0.spare_logs.lock().pop();
        let address = spare.map_or_else(|| device.relaxed(|backend| backend.create_log()), Ok)?;
        let log = Self { device: device.clone(), address, stream };
        log.words().iter().for_each(|word| word.store(0, Ordering::Relaxed));
        Ok(log)
    }

    /// Queues a check of the block at `bytes`, whose guard runs from there to `end`.
    pub(crate) fn check(
        &self,
        stream: &Stream,
        stage: Stage,
        bytes: Range<u64>,
        end: u64,
        tag: u32,
    ) -> DeviceResult<()> {
        let len = bytes.end - bytes.start;
        let check = Check(gp_check {
            address: bytes.start,
            bytes: len,
            reach: len.min(self.device.0.properties.poison_reach),
            log: self.address,
            guard: (end - bytes.end) as u32,
            tag,
            steps: stage.steps(),
            unused: 0,
        });
        self.device.backend().launch_check(stream.raw(), check)
    }

    /// Takes the faults that have been reported so far.
    pub(crate) fn take(&self) -> impl Iterator<Item = Fault> {
        let take = |word: &AtomicU64| match word.load(Ordering::Relaxed) {
            0 => None,
            _ => Some(word.swap(0, Ordering::AcqRel)),
        };
        // A GPU's pinned memory is not mapped in a forked child.
        let words = (!is_forked_child()).then(|| self.words());
        let raised = words.filter(|[raised, ..]| take(raised).is_some());
        raised.into_iter().flat_map(move |[_, faults @ ..]| faults.iter().filter_map(take)).map(
            |word| {
                // SAFETY: a fault is two integers that fill a word.
                let gp_fault { tag, detail } =
                    unsafe { std::mem::transmute::<u64, gp_fault>(word) };
                let kind = match detail & 0xff {
                    GP_OVERRUN => FaultKind::Overrun(detail >> 8),
                    _ => FaultKind::Stale(Poison(detail >> 8)),
                };
                Fault { tag, kind }
            },
        )
    }

    fn words(&self) -> &LogWords {
        // SAFETY: `create_log` promises this for as long as the device, which `self` holds.
        unsafe { &*(self.address as *const LogWords) }
    }
}

impl Drop for FaultLog {
    fn drop(&mut self) {
        self.device.0.spare_logs.lock().push(self.address);
    }
}
