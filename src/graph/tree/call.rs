//! One call of a tree, less its closure.

use smallvec::SmallVec;

use super::KeyId;
use super::input::{Input, Role};
use crate::{Buffer, Result, Stream};

pub(super) struct Call<'a> {
    pub key: KeyId,
    pub stream: &'a Stream,
    pub inputs: SmallVec<[Input<'a>; 32]>,
    pub roles: SmallVec<[Role; 32]>,
}

impl Call<'_> {
    /// Fails if an input has been overwritten.
    pub(super) fn use_inputs(&self) -> Result<()> {
        self.inputs.iter().try_for_each(|input| input.buffer().address_on(self.stream).map(drop))
    }

    /// The closure's arguments, for a call that copies nothing.
    pub(super) fn into_arguments(self) -> Vec<Buffer> {
        self.inputs.into_iter().map(Input::into_buffer).collect()
    }

    pub(super) fn bytes(&self) -> usize {
        self.inputs.iter().map(|input| input.buffer().len()).sum()
    }

    /// Whether a write would land in a copy, or be missed by one.
    #[inline]
    pub(super) fn writes_to_a_copy(&self) -> bool {
        let all = || self.inputs.iter().zip(&self.roles);
        all().filter(|(input, _)| input.written).any(|(written, _)| {
            all().any(|(input, role)| {
                role.is_copied() && input.buffer().shares_block(written.buffer())
            })
        })
    }
}
