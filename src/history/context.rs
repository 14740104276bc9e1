//! A framework's own record of where a call came from, such as a Python traceback. One is made whenever a
//! stack is taken for a block, goes wherever that stack goes, and lasts as long.
#![cfg_attr(not(feature = "capi"), allow(dead_code))]

use std::any::Any;
use std::cell::RefCell;
use std::sync::{Arc, OnceLock};

use crate::sync::{Mutex, assert_no_lane_is_locked, per_thread, rank};

/// What the history charges for one, since it cannot know.
pub(super) const CONTEXT_BYTES: usize = 1 << 10;

type Value = Box<dyn Any + Send + Sync>;

/// It is told whether the call is a free.
type Source = Box<dyn Fn(bool) -> Option<Value> + Send + Sync>;

static SOURCE: OnceLock<Source> = OnceLock::new();

/// The values that nothing refers to. A last clone may go under a lock, where no foreign destructor can run.
static ENDED: Mutex<rank::Leaf, Vec<Value>> = Mutex::new(Vec::new());

per_thread!(static CURRENT: RefCell<Option<Context>> = const { RefCell::new(None) });

#[derive(Clone)]
pub(crate) struct Context(Arc<Deferred>);

struct Deferred(Option<Value>);

/// Keeps a context current, and holds the one before it. Drop it with no lock held.
pub(crate) struct Gathered(Option<Context>);

impl Context {
    /// Says whether `source` is the process's first, and so has been taken.
    pub(crate) fn set_source(source: Source) -> bool {
        SOURCE.set(source).is_ok()
    }

    /// Makes the context of this call, if there is a source. Hold no lock.
    pub(crate) fn gather(is_free: bool) -> Option<Gathered> {
        assert_no_lane_is_locked("asking a framework for its context");
        let context = SOURCE.get()?(is_free).map(|value| Self(Arc::new(Deferred(Some(value)))));
        CURRENT.try_with(|current| Gathered(current.replace(context))).ok()
    }

    /// That of the call that this thread is in.
    pub(crate) fn current() -> Option<Self> {
        SOURCE.get()?;
        CURRENT.try_with(|current| current.borrow().clone()).ok()?
    }

    pub(crate) fn get<T: Any>(&self) -> Option<&T> {
        self.0.0.as_ref()?.downcast_ref()
    }

    /// Drops the values that nothing refers to. Hold no lock.
    pub(crate) fn sweep() {
        assert_no_lane_is_locked("running foreign destructors");
        let ended = std::mem::take(&mut *ENDED.lock());
        drop(ended);
    }
}

impl Drop for Gathered {
    fn drop(&mut self) {
        _ = CURRENT.try_with(|current| current.replace(self.0.take()));
        Context::sweep();
    }
}

impl Drop for Deferred {
    fn drop(&mut self) {
        ENDED.lock().extend(self.0.take());
    }
}
