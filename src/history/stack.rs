//! A stack as it is taken: addresses, with no names yet.

use super::symbols::Symbols;
use super::unwind::{Addresses, unwind};
use crate::report::Frame;

/// Return addresses, innermost first.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct Stack(Box<[usize]>);

impl Stack {
    /// The caller's stack. This may take the dynamic loader's lock, so hold none.
    pub(crate) fn take() -> Self {
        let mut addresses = Addresses::new();
        unwind(&mut addresses);
        Self::of(&addresses)
    }

    pub(crate) fn of(addresses: &[usize]) -> Self {
        Self(addresses.into())
    }

    pub(crate) fn addresses(&self) -> &[usize] {
        &self.0
    }

    /// The user's frames, innermost first. This reads the program's debug information.
    pub(crate) fn resolve(&self) -> Vec<Frame> {
        let (symbols, mut frames) = (Symbols::of_process(), Vec::new());
        for &address in &self.0 {
            let call = symbols.name(address);
            frames.extend(call.frames);
            if call.is_start_up {
                break;
            }
        }
        frames
    }
}
