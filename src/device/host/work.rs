//! What the host device's streams and graphs are made of.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::capture::Graph;
use super::memory::{HostMemory, Memory};
use super::refuse;
use crate::device::{Check, Contents, DeviceErrorKind, DeviceResult, HostKernel, Operation};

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
        name: Arc<str>,
        body: HostKernel,
        words: Arc<[u64]>,
    },
    Check(Check),
    /// Ends a launch, whose graph must live until here.
    Retire {
        _graph: Arc<Graph>,
    },
}

fn len(span: &Range<u64>) -> usize {
    (span.end - span.start) as usize
}

impl Work {
    pub(super) fn run(&self, memory: &mut Memory) -> DeviceResult<()> {
        let mut memory = HostMemory(memory);
        match self {
            Self::Fill { to, byte } => memory.0.bytes(to.start, len(to)).map(|to| to.fill(*byte)),
            Self::Copy { to, from } => {
                memory.read::<u8>(*from, len(to)).and_then(|bytes| memory.write(to.start, &bytes))
            }
            Self::CopyFromHost { to, from } => {
                // SAFETY: see the variant.
                memory.write(to.start, unsafe {
                    std::slice::from_raw_parts(*from as *const u8, len(to))
                })
            }
            Self::Kernel { body, words, .. } => catch_unwind(AssertUnwindSafe(|| {
                body(&mut memory, words)
            }))
            .unwrap_or_else(|_| refuse("device work", DeviceErrorKind::Other, "a kernel panicked")),
            Self::Check(check) => {
                memory.0.bytes(check.span().start, len(&check.span()))?;
                // SAFETY: the span is mapped, and we hold the only way to it. Logs last as long as it does.
                unsafe { check.run_on_host() };
                Ok(())
            }
            Self::Retire { .. } => Ok(()),
        }
    }

    /// Adds this as a node, as a driver would that has `layouts` for kernels or not.
    pub(super) fn describe(&self, contents: &mut Contents, layouts: bool) {
        match self {
            Self::Fill { to, .. } => {
                contents.nodes.push(Operation::Fill);
                contents.add_operand(to.start);
            }
            Self::Copy { to, from } => {
                contents.nodes.push(Operation::Copy);
                contents.add_operand(*from);
                contents.add_operand(to.start);
            }
            Self::CopyFromHost { to, from } => {
                contents.nodes.push(Operation::Copy);
                contents.add_host_copy(*from..from + len(to) as u64, false);
                contents.add_operand(to.start);
            }
            Self::Kernel { name, words, .. } => {
                contents.nodes.push(Operation::Kernel(name.clone()));
                contents.unread += usize::from(!layouts);
                for (index, word) in words.iter().enumerate().filter(|_| layouts) {
                    contents.add_parameter(Some(index), &word.to_ne_bytes());
                }
            }
            Self::Check(check) => contents.add_check(*check),
            Self::Retire { .. } => {}
        }
    }
}
