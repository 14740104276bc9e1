#![doc = include_str!("../README.md")]

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("graphpool needs 64-bit Linux");

// The layers, lowest first. Each uses only those before it, `environment` and `error`.
mod sync;

mod heap;

mod plan;

pub mod report;

pub mod trace;

pub mod snapshot;

pub mod history;

mod device;

mod pool;

mod graph;

mod diagnose;

mod interop;

mod environment;

mod error;

pub use device::{
    CaptureMode, Device, DeviceError, DeviceErrorKind, HostControl, HostKernel, HostMemory,
    HostOptions, Kernel, RawGraph, Stream,
};
pub use diagnose::profile;
pub use error::{AddressProblem, Error, Result};
pub use graph::{
    Attachment, Capture, CaptureOptions, Claims, Graph, GraphSet, GraphTree, Input, Outputs,
    Rehearsal, TreeOptions, TreeStats,
};
#[cfg(feature = "hook")]
pub use interop::hook;
#[cfg(feature = "capi")]
pub use interop::libtorch;
pub use interop::typed;
pub use pool::{
    Allocator, Backing, Buffer, Checkpoint, Checks, FailedRequest, GrowableBuffer, IpcHandle,
    MapEvent, Observer, OnSleep, Pool, PoolOptions, Stats, WeakBuffer, raw,
};
#[cfg(graphpool_shuttle)]
pub use sync::scheduled::forget_thread_locals;

/// Runs the examples in `docs/` as tests.
#[cfg(doctest)]
#[doc = include_str!("../docs/allocation.md")]
#[doc = include_str!("../docs/capture.md")]
#[doc = include_str!("../docs/checks.md")]
#[doc = include_str!("../docs/cudarc.md")]
#[doc = include_str!("../docs/growable.md")]
#[doc = include_str!("../docs/libtorch.md")]
#[doc = include_str!("../docs/outputs.md")]
#[doc = include_str!("../docs/plans.md")]
#[doc = include_str!("../docs/profiling.md")]
#[doc = include_str!("../docs/sharing.md")]
#[doc = include_str!("../docs/sleep.md")]
#[doc = include_str!("../docs/snapshots.md")]
#[doc = include_str!("../docs/trees.md")]
struct Manual;
