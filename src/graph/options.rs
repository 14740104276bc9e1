//! The options of one capture.

use crate::CaptureMode;
use crate::pool::{Kind, RecorderOptions};

/// How to capture one graph.
#[derive(Clone, Debug)]
#[must_use]
pub struct CaptureOptions {
    pub(super) name: Option<String>,
    pub(super) stacks: bool,
    pub(super) lenient: bool,
    pub(super) dry_rehearsal: bool,
    /// `None` unless the user has chosen, since the default differs in a `GraphSet`.
    pub(super) transient: Option<bool>,
    pub(super) mode: CaptureMode,
}

impl Default for CaptureOptions {
    fn default() -> Self {
        Self {
            name: None,
            stacks: true,
            lenient: false,
            dry_rehearsal: false,
            transient: None,
            mode: CaptureMode::default(),
        }
    }
}

impl CaptureOptions {
    pub(super) fn for_recorder(&self, kind: Kind) -> RecorderOptions {
        RecorderOptions {
            stacks: self.stacks,
            lenient: self.lenient,
            transient: self.transient == Some(true),
            ..RecorderOptions::new(kind)
        }
    }

    /// What reports call the graph; its number in the pool by default.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Whether each allocation takes a stack for leak reports; it does by default. Without stacks a report
    /// still gives each block's size and call site.
    pub fn stacks(self, stacks: bool) -> Self {
        Self { stacks, ..self }
    }

    /// Whether later captures may reuse the outputs' bytes. Except in a [`GraphSet`](crate::GraphSet),
    /// by default they may not, and the outputs are *held*. Using either kind after it has been
    /// overwritten is an error.
    ///
    /// Raw addresses, and the outputs of an attached capture, are always held.
    pub fn transient(self, transient: bool) -> Self {
        Self { transient: Some(transient), ..self }
    }

    /// For a kernel that is given a pointer and is known not to use it. The audit's errors are then only
    /// logged, and a replay checks only the earlier outputs that were given to `address_on`. A copy that uses
    /// pageable host memory which the graph does not own is an error all the same.
    pub fn lenient(self, lenient: bool) -> Self {
        Self { lenient, ..self }
    }

    /// Whether a [rehearsal](crate::Pool::rehearse) is only a capture that is thrown away, and so runs nothing.
    /// This is for code that has been warmed up already, or whose inputs are not yet written.
    pub fn dry_rehearsal(self, dry_rehearsal: bool) -> Self {
        Self { dry_rehearsal, ..self }
    }

    /// The driver's capture mode; thread-local by default. An attached capture has its own already.
    pub fn mode(self, mode: CaptureMode) -> Self {
        Self { mode, ..self }
    }
}
