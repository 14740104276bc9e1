//! Copying a call's inputs to where its graph reads them, and back again afterwards.
//!
//! Nothing can tell whether a kernel writes through a pointer, and it may do so on only one call in a
//! million. So a copy always goes back to its original, unless the caller has said that it is only read.

use super::Call;
use super::input::Role;
use super::node::{Binding, Output};
use crate::device::Transfer;
use crate::pool::{Copies, Replayer};
use crate::{Buffer, Error, Pool, Result, Stream};

/// The copies around each replay of one graph. Only their outer ends change from call to call.
pub(super) struct InputCopies {
    /// One for each transfer in `transfers.before`.
    inputs: Vec<CopiedInput>,
    transfers: Copies,
}

struct CopiedInput {
    index: usize,
    is_written_back: bool,
    /// One of the call's results is a view of this input.
    is_returned: bool,
}

/// Copies in the default pool that stand in for those inputs that some replay may overwrite.
#[derive(Default)]
pub(super) struct Staged(Vec<StagedInput>);

struct StagedInput {
    index: usize,
    copy: Buffer,
    fate: Afterwards,
}

/// What becomes of a staged copy once the graph has been launched.
enum Afterwards {
    Dropped,
    /// The graph has overwritten the input, so results that are views of it use the copy instead.
    ReplacesInput,
    /// The input is this output of another pool, and the copy goes back to it.
    GoesBackTo(Buffer),
}

impl InputCopies {
    pub(super) fn new(bindings: &[Binding], outputs: &[Output]) -> Self {
        let mut copies = Self { inputs: Vec::new(), transfers: Copies::default() };
        let mut is_returned = vec![false; bindings.len()];
        for output in outputs {
            if let Output::Input { index, .. } = *output {
                is_returned[index] = true;
            }
        }
        for (index, binding) in bindings.iter().enumerate() {
            if let Binding::Copied { to, len: len @ 1.., is_written_back } = *binding {
                copies.inputs.push(CopiedInput {
                    index,
                    is_written_back,
                    is_returned: is_returned[index],
                });
                copies.transfers.before.push(Transfer { to: to..to + len as u64, from: 0 });
            }
        }
        copies
    }

    /// Leaves the original of the input at `index` as the graph itself leaves it.
    pub(super) fn skip_write_back(&mut self, index: usize) {
        for input in self.inputs.iter_mut().filter(|input| input.index == index) {
            input.is_written_back = false;
        }
    }

    /// Points the copies at the inputs of `call`. Keep the result until `graph` has been launched.
    #[inline]
    pub(super) fn aim(&mut self, call: &Call<'_>, pool: &Pool, graph: &Replayer) -> Result<Staged> {
        let mut staged = Staged::default();
        if self.inputs.is_empty() {
            return Ok(staged);
        }
        let needs_no_check = pool.allocator().needs_no_check_on(call.stream);
        let Copies { before, after } = &mut self.transfers;
        after.clear();
        for (input, transfer) in self.inputs.iter().zip(before) {
            let buffer = call.inputs[input.index].buffer();
            let mut back_to = Some(buffer.address()).filter(|_| input.is_written_back);
            transfer.from = if needs_no_check(buffer) {
                buffer.address()
            } else if call.roles[input.index] == Role::Leftover || buffer.is_output() {
                let copy = staged.add(input, call, pool, graph)?;
                back_to = match copy.fate {
                    Afterwards::Dropped if is_overwritten(buffer, pool, graph) => None,
                    Afterwards::Dropped => back_to,
                    _ => back_to.and(Some(copy.copy.address())),
                };
                copy.copy.address_on(call.stream)?
            } else {
                buffer.address_on(call.stream)?
            };
            if let Some(to) = back_to {
                after.push(Transfer { to: to..to + buffer.len() as u64, from: transfer.to.start });
            }
        }
        Ok(staged)
    }

    pub(super) fn transfers(&self) -> &Copies {
        &self.transfers
    }

    pub(super) fn host_bytes(&self) -> u64 {
        (self.inputs.len() * (size_of::<CopiedInput>() + 2 * size_of::<Transfer>())) as u64
    }
}

impl Staged {
    /// Copies out an input that is some graph's output. In the tree's own pool its bytes may be where one
    /// of the call's copies is going, and another pool may replay at any moment.
    #[cold]
    fn add(
        &mut self,
        input: &CopiedInput,
        call: &Call<'_>,
        pool: &Pool,
        graph: &Replayer,
    ) -> Result<&StagedInput> {
        // This clone belongs to the replay whose result is about to be copied.
        let original = call.inputs[input.index].buffer().clone();
        let copy = pool.allocator().copy_out(&original, call.stream)?;
        let fate = if !pool.contains(&original) && input.is_written_back {
            Afterwards::GoesBackTo(original)
        } else if input.is_returned && is_overwritten(&original, pool, graph) {
            Afterwards::ReplacesInput
        } else {
            Afterwards::Dropped
        };
        Ok(self.0.push_mut(StagedInput { index: input.index, copy, fate }))
    }

    /// Completes a call whose graph has been launched. `outputs` describe its `results`.
    #[inline]
    pub(super) fn finish(
        self,
        stream: &Stream,
        outputs: &[Output],
        results: &mut [Buffer],
    ) -> Result<()> {
        for StagedInput { index: input, copy, fate } in self.0 {
            match fate {
                Afterwards::Dropped => {}
                Afterwards::ReplacesInput => {
                    for (output, result) in outputs.iter().zip(&mut *results) {
                        if let Output::Input { index, offset, len } = *output
                            && index == input
                        {
                            *result = copy.view(offset..offset + len)?;
                        }
                    }
                }
                Afterwards::GoesBackTo(original) => match original.copy_from(stream, &copy) {
                    // Its own pool has replayed since, so nobody can look for the write there.
                    Err(Error::Overwritten(_)) => {}
                    result => result?,
                },
            }
        }
        Ok(())
    }
}

/// Whether `buffer` is an output of `pool` that a replay of `graph` overwrites.
fn is_overwritten(buffer: &Buffer, pool: &Pool, graph: &Replayer) -> bool {
    let pool = pool.lock();
    pool.id(buffer).is_some_and(|block| graph.writes().overlaps(&pool.place(block).span))
}
