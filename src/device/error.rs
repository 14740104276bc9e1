//! What a device answers when a call fails.

use std::borrow::Cow;

pub(crate) type DeviceResult<T> = Result<T, DeviceError>;

/// A failed call to the driver, or to the host device.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{call} failed: {detail}{}", kind.help())]
pub struct DeviceError {
    call: &'static str,
    kind: DeviceErrorKind,
    detail: Cow<'static, str>,
}

/// The causes of a [`DeviceError`] that a caller can act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceErrorKind {
    /// There is no CUDA driver, or it sees no GPU.
    NoGpu,
    /// The device has too little memory or address space left.
    OutOfMemory,
    /// An argument is out of range, or names nothing.
    InvalidValue,
    /// Work on the device touched memory that is not mapped. Every later call fails too.
    IllegalAddress,
    /// The call is not allowed during a capture, or breaks one's rules.
    CaptureViolation,
    /// An earlier call broke the capture's rules, so it can only be ended.
    CaptureInvalidated,
    /// A capture ended before a forked stream had joined the one it began on.
    CaptureUnjoined,
    /// The driver or the device lacks the feature.
    Unsupported,
    /// The process was forked from one that had opened a device, and so cannot use any.
    Forked,
    /// Any other cause.
    Other,
}

impl DeviceErrorKind {
    fn help(self) -> &'static str {
        match self {
            Self::CaptureInvalidated => {
                "\nhelp: synchronising, or waiting on work from outside, invalidates a capture"
            }
            Self::CaptureUnjoined => {
                "\nhelp: make the capture's stream wait for every stream forked from it"
            }
            Self::Forked => {
                "\nhelp: fork before opening a device, or start the child as a new program"
            }
            _ => "",
        }
    }
}

impl DeviceError {
    pub(super) fn new(
        call: &'static str,
        kind: DeviceErrorKind,
        detail: impl Into<Cow<'static, str>>,
    ) -> Self {
        Self { call, kind, detail: detail.into() }
    }

    pub(crate) fn unjoined() -> Self {
        Self::new("end_capture", DeviceErrorKind::CaptureUnjoined, "the capture has unjoined work")
    }

    /// Why the call failed.
    pub fn kind(&self) -> DeviceErrorKind {
        self.kind
    }
}
