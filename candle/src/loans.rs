//! Remembering the tensors that [`Output::lend`](crate::Output::lend) has given.
//!
//! A graph that reads one would see the same values at every replay, when its author most likely wants the
//! latest result of the other graph.

use graphpool::{Buffer, Graph, WeakBuffer};
use parking_lot::Mutex;

static LOANS: Mutex<Vec<WeakBuffer>> = Mutex::new(Vec::new());

pub(crate) fn note(buffer: &Buffer) {
    let loan = buffer.downgrade();
    let mut loans = LOANS.lock();
    if loans.len() == loans.capacity() {
        loans.retain(|loan| loan.upgrade().is_some());
        // With as much room again, each loan pays for a constant part of the next clean-up.
        let alive = loans.len();
        loans.reserve(alive);
    }
    loans.push(loan);
}

pub(crate) fn is_any_used_by(graph: &Graph) -> bool {
    LOANS.lock().iter().filter_map(WeakBuffer::upgrade).any(|loan| graph.is_pinning(&loan))
}
