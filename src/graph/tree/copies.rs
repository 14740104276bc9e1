//! Copying a call's inputs to where its graph reads them.

use super::Call;
use super::input::Role;
use super::node::Binding;
use crate::device::Transfer;
use crate::{Buffer, Pool, Result};

/// The copies that precede each replay of one graph. Only their sources change.
pub(super) struct Copies {
    /// The input that each of `transfers` is from.
    inputs: Vec<usize>,
    transfers: Vec<Transfer>,
}

impl Copies {
    pub(super) fn new(bindings: &[Binding]) -> Self {
        let copies = bindings.iter().enumerate().filter_map(|(index, binding)| match *binding {
            Binding::Copied { to, len: len @ 1.. } => {
                Some((index, Transfer { to: to..to + len as u64, from: 0 }))
            }
            _ => None,
        });
        let (inputs, transfers) = copies.unzip();
        Self { inputs, transfers }
    }

    /// Points the copies at the inputs of `call`. Keep the result until they have been queued.
    #[inline]
    pub(super) fn aim(&mut self, call: &Call<'_>, pool: &Pool) -> Result<Vec<Buffer>> {
        let mut staged = Vec::new();
        if self.inputs.is_empty() {
            return Ok(staged);
        }
        let address_of = pool.allocator().addresses_on(call.stream);
        for (&index, transfer) in self.inputs.iter().zip(&mut self.transfers) {
            let mut source = call.inputs[index].buffer();
            if call.roles[index] == Role::Leftover {
                if staged.is_empty() {
                    pool.order_after_last_run(call.stream)?;
                }
                // Its bytes may be where one of these copies is going.
                source = staged.push_mut(pool.allocator().copy_out(source, call.stream)?);
            }
            transfer.from = address_of(source)?;
        }
        Ok(staged)
    }

    pub(super) fn transfers(&self) -> &[Transfer] {
        &self.transfers
    }
}
