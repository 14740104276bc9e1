//! Following what one thread allocates through the hook.

use std::cell::RefCell;
use std::marker::PhantomData;

use ahash::AHashMap;

use crate::sync::per_thread;

per_thread! {
    /// For each of the thread's [`NewBlocks`] that has not been dropped, the sizes of its blocks by address.
    static LISTS: RefCell<slab::Slab<AHashMap<u64, u64>>> = const { RefCell::new(slab::Slab::new()) };
}

/// The blocks that this thread has allocated through the hook since some moment, and has not freed.
///
/// A framework can learn from this whether some code keeps what it allocates, before it tries to capture that.
#[derive(Debug)]
pub struct NewBlocks {
    list: usize,
    _of_one_thread: PhantomData<*const ()>,
}

impl NewBlocks {
    /// Begins with none.
    pub fn from_now() -> Self {
        let list = LISTS.try_with(|lists| lists.borrow_mut().insert(AHashMap::new()));
        Self { list: list.unwrap_or(usize::MAX), _of_one_thread: PhantomData }
    }

    /// Whether `address` lies in one of them.
    pub fn contains(&self, address: u64) -> bool {
        self.ask(|blocks| {
            blocks.contains_key(&address)
                || blocks.iter().any(|(&start, &bytes)| (start..start + bytes).contains(&address))
        })
    }

    /// The size of each, in no particular order.
    pub fn sizes(&self) -> Vec<u64> {
        self.ask(|blocks| blocks.values().copied().collect())
    }

    fn ask<T: Default>(&self, question: impl FnOnce(&AHashMap<u64, u64>) -> T) -> T {
        let answer = LISTS.try_with(|lists| lists.borrow().get(self.list).map(question));
        answer.ok().flatten().unwrap_or_default()
    }
}

impl Drop for NewBlocks {
    fn drop(&mut self) {
        _ = LISTS.try_with(|lists| lists.borrow_mut().try_remove(self.list));
    }
}

pub(super) fn note_allocation(address: u64, bytes: usize) {
    if bytes > 0 {
        change_each(|blocks| blocks.insert(address, bytes as u64));
    }
}

pub(super) fn note_free(address: u64) {
    change_each(|blocks| blocks.remove(&address));
}

fn change_each<T>(change: impl Fn(&mut AHashMap<u64, u64>) -> T) {
    _ = LISTS
        .try_with(|lists| lists.borrow_mut().iter_mut().for_each(|(_, list)| _ = change(list)));
}
