//! Thread-locals for shuttle's threads, which all run on one real thread.
//!
//! shuttle destroys every thread-local as its thread exits. The real ones that have no destructor stay
//! usable to the end, and the allocator relies on that, so those are kept here instead.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use shuttle::current::TaskId;
use shuttle::thread::AccessError;

/// By thread, and by the address of the key.
type Values = HashMap<(TaskId, usize), Rc<dyn Any>>;

std::thread_local!(static LASTING: RefCell<Values> = RefCell::default());

/// Call this as each of shuttle's executions begins, because each numbers its threads anew.
pub fn forget_thread_locals() {
    LASTING.take();
}

pub(crate) struct LocalKey<T: 'static> {
    pub(crate) init: fn() -> T,
    pub(crate) destroyed: &'static shuttle::thread::LocalKey<T>,
}

impl<T> LocalKey<T> {
    pub(crate) fn with<R>(&'static self, body: impl FnOnce(&T) -> R) -> R {
        self.try_with(body).expect("the thread-local has been destroyed")
    }

    pub(crate) fn try_with<R>(&'static self, body: impl FnOnce(&T) -> R) -> Result<R, AccessError> {
        if std::mem::needs_drop::<T>() {
            return self.destroyed.try_with(body);
        }
        let key = (shuttle::current::me(), std::ptr::from_ref(self).addr());
        let value = LASTING.with_borrow_mut(|values| {
            values.entry(key).or_insert_with(|| Rc::new((self.init)())).clone()
        });
        Ok(body(value.downcast_ref().expect("a key has one type")))
    }
}

impl<T> LocalKey<Cell<T>> {
    pub(crate) fn get(&'static self) -> T
    where
        T: Copy,
    {
        self.with(Cell::get)
    }

    pub(crate) fn set(&'static self, value: T) {
        self.with(|cell| cell.set(value));
    }

    pub(crate) fn replace(&'static self, value: T) -> T {
        self.with(|cell| cell.replace(value))
    }
}

macro_rules! per_thread {
    ($($(#[$attribute:meta])* $visibility:vis static $name:ident: $type:ty = $init:expr);* $(;)?) => {
        $($(#[$attribute])* $visibility static $name: $crate::sync::scheduled::LocalKey<$type> = {
            shuttle::thread_local!(static DESTROYED: $type = ($name.init)());
            $crate::sync::scheduled::LocalKey { init: || $init, destroyed: &DESTROYED }
        };)*
    };
}
pub(crate) use per_thread;
