//! Taking stacks cheaply, and resolving them only for a report.

mod stack;
mod symbols;
mod unwind;

pub(crate) use stack::Stack;
