//! Atomics that let another thread run before each access. All behave as sequentially consistent.
//!
//! Unlike shuttle's own they keep their layout, which the guards' log shares with C.

pub(crate) use std::sync::atomic::Ordering;

/// In shuttle, a sleep is a point at which any thread may run.
fn switch() {
    shuttle::thread::sleep(Default::default());
}

macro_rules! atomic {
    ($name:ident($value:ty): $($update:ident),*) => {
        #[derive(Debug, Default)]
        #[repr(transparent)]
        pub(crate) struct $name(std::sync::atomic::$name);

        impl $name {
            pub(crate) const fn new(value: $value) -> Self {
                Self(std::sync::atomic::$name::new(value))
            }

            pub(crate) fn load(&self, order: Ordering) -> $value {
                switch();
                self.0.load(order)
            }

            pub(crate) fn store(&self, value: $value, order: Ordering) {
                switch();
                self.0.store(value, order);
            }

            pub(crate) fn compare_exchange(
                &self,
                current: $value,
                new: $value,
                success: Ordering,
                failure: Ordering,
            ) -> Result<$value, $value> {
                switch();
                self.0.compare_exchange(current, new, success, failure)
            }

            pub(crate) fn fetch_update(
                &self,
                set: Ordering,
                fetch: Ordering,
                change: impl FnMut($value) -> Option<$value>,
            ) -> Result<$value, $value> {
                switch();
                self.0.fetch_update(set, fetch, change)
            }

            $(pub(crate) fn $update(&self, value: $value, order: Ordering) -> $value {
                switch();
                self.0.$update(value, order)
            })*
        }

        impl From<$value> for $name {
            fn from(value: $value) -> Self {
                Self::new(value)
            }
        }
    };
}

atomic!(AtomicBool(bool): swap, fetch_and, fetch_or);
atomic!(AtomicU8(u8): swap, fetch_add, fetch_sub, fetch_max, fetch_min);
atomic!(AtomicU32(u32): swap, fetch_add, fetch_sub, fetch_max, fetch_min);
atomic!(AtomicU64(u64): swap, fetch_add, fetch_sub, fetch_max, fetch_min);
atomic!(AtomicUsize(usize): swap, fetch_add, fetch_sub, fetch_max, fetch_min);
