//! What a closure of candle code may do, and what it has been seen to do.
//!
//! candle has no way to say that it reads a value back, draws a random number or writes in place. So its calls
//! to the driver and the libraries are watched while a closure runs.
#![cfg_attr(not(feature = "cuda"), allow(dead_code))]

use std::sync::Arc;

use candle_core::Result;
use graphpool::Checks;

use crate::bridge::Bridge;
use crate::cuda::{self, Blas, Generator};
use crate::journal::Journal;

/// How to run one call of a closure.
pub(crate) struct Rules {
    pub bridge: Arc<Bridge>,
    /// The handle for its products, unless that is the device's own.
    pub blas: Option<Arc<Blas>>,
    pub writes: Writes,
}

/// What becomes of a closure's writes to tensors that are older than it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Writes {
    Ignored,
    /// They go into [`Seen::writes`].
    Listed,
    /// They go into [`Seen::journal`].
    Journalled,
    /// Likewise, but setting a variable is an error.
    JournalledButNoVariables,
}

/// What one call of a closure has done.
#[derive(Default)]
pub(crate) struct Seen {
    pub host_call: Option<HostCall>,
    /// The generators that it has drawn on. Keep them for as long as a graph of it may run.
    pub generators: Vec<Arc<Generator>>,
    /// The size of each tensor that it has made and not dropped, unless its writes have been ignored.
    pub kept_blocks: Vec<u64>,
    /// Where each write has begun.
    pub writes: Vec<(u64, Write)>,
    pub journal: Journal,
}

/// How a kernel or a copy writes to a tensor that may exist already.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Write {
    /// As `Var::set` does.
    Whole,
    /// As `slice_set` does, from a place that the host has chosen.
    Slice,
    /// As `scatter_set` and `const_set` do.
    Other,
}

/// Something that the host does, and that no graph can do for it.
#[derive(Clone, Copy)]
pub(crate) enum HostCall {
    Download,
    Synchronize,
    Seed,
}

impl Rules {
    /// Rules under which nothing is refused that could be captured.
    pub(crate) fn new(bridge: &Arc<Bridge>, blas: Option<&Arc<Blas>>) -> Self {
        let (bridge, blas) = (bridge.clone(), blas.cloned());
        Self { bridge, blas, writes: Writes::Ignored }
    }

    pub(crate) fn run<T>(self, body: impl FnOnce() -> Result<T>) -> (graphpool::Result<T>, Seen) {
        // candle tells nobody which tensors it uses, so only the audit can keep them.
        if self.bridge.allocator().checks() == Checks::Off {
            let error = graphpool::Error::other("candle cannot be captured safely with checks off");
            return (Err(error), Seen::default());
        }
        cuda::observe(self, body)
    }
}

impl HostCall {
    pub(crate) fn action(self) -> &'static str {
        match self {
            Self::Download => "reads a tensor back to the host, as `to_scalar` and `to_vec1` do",
            Self::Synchronize => "waits for the device",
            Self::Seed => "calls `set_seed`",
        }
    }

    pub(crate) fn help(self) -> &'static str {
        match self {
            Self::Download => {
                "return the tensor and read it afterwards, or decide on the device with `where_cond`, `Sampler` or an optimizer's `with_clipping`"
            }
            Self::Synchronize => "call `synchronize` after the closure",
            Self::Seed => "call that before the closure",
        }
    }
}
