//! The driver's result codes, and the errors that they stand for.

use std::ffi::{CStr, c_char};
use std::ptr::null;

use super::calls;
use crate::device::{DeviceError, DeviceErrorKind, DeviceResult, fork};

/// A `CUresult`, which may have any value.
#[derive(Clone, Copy, PartialEq, Eq)]
#[must_use]
pub(super) struct Code(pub u32);

impl Code {
    pub const SUCCESS: Self = Self(0);
    pub const INVALID_VALUE: Self = Self(1);
    const OUT_OF_MEMORY: Self = Self(2);
    const STUB_LIBRARY: Self = Self(34);
    const NO_DEVICE: Self = Self(100);
    const INVALID_DEVICE: Self = Self(101);
    const NO_BINARY_FOR_GPU: Self = Self(209);
    const JIT_COMPILER_NOT_FOUND: Self = Self(221);
    const UNSUPPORTED_PTX_VERSION: Self = Self(222);
    const JIT_COMPILATION_DISABLED: Self = Self(223);
    const ILLEGAL_STATE: Self = Self(401);
    const NOT_FOUND: Self = Self(500);
    pub const NOT_READY: Self = Self(600);
    const ILLEGAL_ADDRESS: Self = Self(700);
    pub const PEER_ACCESS_ALREADY_ENABLED: Self = Self(704);
    const NOT_SUPPORTED: Self = Self(801);
    const STREAM_CAPTURE_UNSUPPORTED: Self = Self(900);
    const STREAM_CAPTURE_INVALIDATED: Self = Self(901);
    const STREAM_CAPTURE_MERGE: Self = Self(902);
    const STREAM_CAPTURE_UNMATCHED: Self = Self(903);
    const STREAM_CAPTURE_UNJOINED: Self = Self(904);
    const STREAM_CAPTURE_ISOLATION: Self = Self(905);
    pub const STREAM_CAPTURE_IMPLICIT: Self = Self(906);
    const CAPTURED_EVENT: Self = Self(907);
    const STREAM_CAPTURE_WRONG_THREAD: Self = Self(908);

    /// Ours, for a function that the driver does not have.
    pub const MISSING: Self = Self(u32::MAX);
    /// Ours, for a call that was not made because the process is a fork.
    pub const FORKED: Self = Self(u32::MAX - 1);

    /// Turns the result of the driver call `call` into ours.
    #[inline]
    pub(super) fn check(self, call: &'static str) -> DeviceResult<()> {
        if self == Self::SUCCESS { Ok(()) } else { Err(self.describe(call)) }
    }

    #[cold]
    fn describe(self, call: &'static str) -> DeviceError {
        let detail = match self {
            Self::FORKED => return fork::error(call),
            Self::MISSING => "the driver is too old to have that function".to_owned(),
            Self(number) => {
                let text = self.text(calls::cuGetErrorString).unwrap_or("an unknown error".into());
                match self.text(calls::cuGetErrorName) {
                    Some(name) => format!("{text} ({name}, code {number})"),
                    None => format!("{text} (code {number})"),
                }
            }
        };
        DeviceError::new(call, self.kind(), detail)
    }

    fn text(self, getter: unsafe fn(u32, *mut *const c_char) -> Self) -> Option<String> {
        let mut text = null();
        // SAFETY: both getters take any code, and give a terminated string that is never freed.
        unsafe {
            let is_known = getter(self.0, &mut text) == Self::SUCCESS && !text.is_null();
            is_known.then(|| CStr::from_ptr(text).to_string_lossy().into_owned())
        }
    }

    fn kind(self) -> DeviceErrorKind {
        match self {
            Self::NO_DEVICE | Self::STUB_LIBRARY => DeviceErrorKind::NoGpu,
            Self::OUT_OF_MEMORY => DeviceErrorKind::OutOfMemory,
            Self::INVALID_VALUE | Self::INVALID_DEVICE | Self::NOT_FOUND => {
                DeviceErrorKind::InvalidValue
            }
            Self::ILLEGAL_ADDRESS => DeviceErrorKind::IllegalAddress,
            Self::STREAM_CAPTURE_INVALIDATED => DeviceErrorKind::CaptureInvalidated,
            Self::STREAM_CAPTURE_UNJOINED => DeviceErrorKind::CaptureUnjoined,
            Self::STREAM_CAPTURE_UNSUPPORTED
            | Self::STREAM_CAPTURE_MERGE
            | Self::STREAM_CAPTURE_UNMATCHED
            | Self::STREAM_CAPTURE_ISOLATION
            | Self::STREAM_CAPTURE_IMPLICIT
            | Self::STREAM_CAPTURE_WRONG_THREAD
            | Self::CAPTURED_EVENT
            | Self::ILLEGAL_STATE => DeviceErrorKind::CaptureViolation,
            Self::MISSING
            | Self::NOT_SUPPORTED
            | Self::NO_BINARY_FOR_GPU
            | Self::UNSUPPORTED_PTX_VERSION
            | Self::JIT_COMPILER_NOT_FOUND
            | Self::JIT_COMPILATION_DISABLED => DeviceErrorKind::Unsupported,
            _ => DeviceErrorKind::Other,
        }
    }
}
