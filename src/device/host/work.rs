//! What the host device's streams and graphs are made of.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::capture::Graph;
use super::memory::{HostMemory, Memory};
use super::refuse;
use crate::device::backend::RawKernel;
use crate::device::blueprint::{CopyEnd, Copying, Fill, Launch, Role, Signature, Step};
use crate::device::memory::len_of;
use crate::device::reading::{Reading, Vertex};
use crate::device::{
    Check, DeviceErrorKind, DeviceResult, HostKernel, Residence, THREADS_PER_BLOCK,
};

#[derive(Clone)]
pub(super) enum Work {
    Fill {
        to: Range<u64>,
        byte: u8,
    },
    Copy {
        to: Range<u64>,
        from: u64,
    },
    /// Whoever queued it has promised that the host's memory at `from` is readable when it runs.
    CopyFromHost {
        to: Range<u64>,
        from: u64,
    },
    Kernel {
        kernel: RawKernel,
        name: Arc<str>,
        body: HostKernel,
        threads: u32,
        words: Arc<[u64]>,
    },
    Check(Check),
    /// Ends a launch, whose graph must live until here.
    Retire {
        _graph: Arc<Graph>,
    },
}

impl Work {
    pub(super) fn run(&self, memory: &mut Memory) -> DeviceResult<()> {
        let mut memory = HostMemory(memory);
        match self {
            Self::Fill { to, byte } => {
                memory.0.with_bytes(to.start, len_of(to), |to| to.fill(*byte))
            }
            Self::Copy { to, from } => memory
                .read::<u8>(*from, len_of(to))
                .and_then(|bytes| memory.write(to.start, &bytes)),
            Self::CopyFromHost { to, from } => {
                // SAFETY: see the variant.
                memory.write(to.start, unsafe {
                    std::slice::from_raw_parts(*from as *const u8, len_of(to))
                })
            }
            Self::Kernel { body, words, .. } => catch_unwind(AssertUnwindSafe(|| {
                body(&mut memory, words)
            }))
            .unwrap_or_else(|_| refuse("device work", DeviceErrorKind::Other, "a kernel panicked")),
            Self::Check(check) => {
                // SAFETY: the span is mapped, and we hold the only way to it. Logs last as long as it does.
                let run = |_: &mut [u8]| unsafe { check.run_on_host() };
                memory.0.with_bytes(check.span().start, len_of(&check.span()), run)
            }
            Self::Retire { .. } => Ok(()),
        }
    }

    /// Adds this as a node, as a driver would that has `layouts` for kernels or not.
    pub(super) fn describe(&self, reading: &mut Reading, layouts: bool) -> Vertex {
        let copy = |residence, from, to: &Range<u64>| {
            Step::Copy(Box::new(Copying {
                from: CopyEnd::linear(residence, from),
                to: CopyEnd::linear(Residence::Device, to.start),
                extent: [to.end - to.start, 1, 1],
            }))
        };
        let step = match self {
            Self::Fill { to, byte } => Step::Fill(Fill {
                address: to.start,
                value: u32::from(*byte),
                element_bytes: 1,
                extent: [to.end - to.start, 1],
                pitch: 0,
            }),
            Self::Copy { to, from } => copy(Residence::Device, *from, to),
            Self::CopyFromHost { to, from } => copy(Residence::Unknown, *from, to),
            Self::Kernel { kernel, name, threads, words, .. } => {
                let signature = || Signature {
                    handle: kernel.0,
                    name: name.clone(),
                    layout: Some((0..words.len()).map(|index| 8 * index..8 * index + 8).collect()),
                    role: Role::User,
                };
                // Unlike a GPU's kernel, one here can be given a different number of words each time.
                let key = kernel.0 | (words.len() as u64) << 32;
                let kernel = reading.kernel(key, signature);
                let all = &mut reading.blueprint.parameters;
                let start = all.len();
                if layouts {
                    all.extend_from_slice(bytemuck::cast_slice(words));
                }
                Step::Launch(Launch {
                    kernel,
                    grid: [threads.div_ceil(THREADS_PER_BLOCK), 1, 1],
                    block: [THREADS_PER_BLOCK, 1, 1],
                    shared_bytes: 0,
                    parameters: layouts.then_some(start..all.len()),
                })
            }
            Self::Check(check) => return reading.add_check(*check),
            Self::Retire { .. } => return reading.add_hidden(),
        };
        reading.add_step(step)
    }
}
