//! Locks that have a [`Rank`] in their type.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use super::rank::{Held, Rank};
use super::{is_forked_child, unranked};

pub(crate) struct Mutex<R, T>(unranked::Mutex<T>, PhantomData<R>);

pub(crate) struct RwLock<R, T>(unranked::RwLock<T>, PhantomData<R>);

/// Any lock's guard, which also keeps the lock's rank noted as held.
pub(crate) struct Guard<R: Rank, G> {
    unranked: G,
    _held: Held<R>,
}

pub(crate) type MutexGuard<'a, R, T> = Guard<R, unranked::MutexGuard<'a, T>>;
pub(crate) type ReadGuard<'a, R, T> = Guard<R, unranked::RwLockReadGuard<'a, T>>;
pub(crate) type WriteGuard<'a, R, T> = Guard<R, unranked::RwLockWriteGuard<'a, T>>;

impl<R: Rank, T> Mutex<R, T> {
    pub(crate) const fn new(value: T) -> Self {
        Self(unranked::Mutex::new(value), PhantomData)
    }

    /// In a [forked child](is_forked_child), this locks a new mutex with an empty value instead.
    #[inline(always)]
    pub(crate) fn lock(&self) -> MutexGuard<'_, R, T>
    where
        T: Default,
    {
        let held = Held::new();
        if is_forked_child() {
            std::hint::cold_path();
            let empty = Box::leak(Box::new(unranked::Mutex::new(T::default())));
            return Guard { unranked: empty.lock(), _held: held };
        }
        Guard { unranked: self.0.lock(), _held: held }
    }

    pub(crate) fn get_mut(&mut self) -> &mut T {
        self.0.get_mut()
    }
}

impl<R: Rank, T> RwLock<R, T> {
    pub(crate) const fn new(value: T) -> Self {
        Self(unranked::RwLock::new(value), PhantomData)
    }
}

impl<R: Rank, T: Default> RwLock<R, T> {
    #[inline]
    pub(crate) fn read(&self) -> ReadGuard<'_, R, T> {
        let held = Held::new();
        Guard { unranked: self.usable().read(), _held: held }
    }

    /// Like [`read`](Self::read), for one of several locks of this rank that a thread holds together. The
    /// callers must agree on an order among those, which nothing checks.
    pub(crate) fn read_among_others(&self) -> impl Sized + use<'_, R, T> {
        Held::<R>::assert_no_later_rank();
        self.0.read()
    }

    #[inline]
    pub(crate) fn write(&self) -> WriteGuard<'_, R, T> {
        let held = Held::new();
        Guard { unranked: self.usable().write(), _held: held }
    }

    /// The lock itself, or in a [forked child](is_forked_child) a new one with an empty value.
    #[inline]
    fn usable(&self) -> &unranked::RwLock<T> {
        if is_forked_child() {
            std::hint::cold_path();
            return Box::leak(Box::new(unranked::RwLock::new(T::default())));
        }
        &self.0
    }
}

impl<R: Rank, T: Default> Default for Mutex<R, T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<R: Rank, T: Default> Default for RwLock<R, T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<R: Rank, G: Deref> Deref for Guard<R, G> {
    type Target = G::Target;

    #[inline(always)]
    fn deref(&self) -> &G::Target {
        &self.unranked
    }
}

impl<R: Rank, G: DerefMut> DerefMut for Guard<R, G> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut G::Target {
        &mut self.unranked
    }
}

#[cfg(all(test, debug_assertions))]
mod tests {
    use super::*;
    use crate::sync::{assert_no_lane_is_locked, rank};

    #[test]
    fn locks_can_be_taken_in_order_and_released_in_any() {
        let growth = Mutex::<rank::Growth, ()>::default();
        let lane = Mutex::<rank::Lane, ()>::default();
        let first = growth.lock();
        let second = lane.lock();
        drop(first);
        drop(second);
        drop(growth.lock());
        assert_no_lane_is_locked("testing");
    }

    #[test]
    #[should_panic = "a lock of rank Growth was taken while one of rank ReplayOrder was held"]
    fn the_wrong_order_panics_with_no_second_thread() {
        let order = Mutex::<rank::ReplayOrder, ()>::default();
        let _order = order.lock();
        Mutex::<rank::Growth, ()>::default().lock();
    }

    #[test]
    #[should_panic = "a lock of rank Routes was taken while one of rank Routes was held"]
    fn reading_twice_panics_because_a_writer_could_come_between() {
        let routes = RwLock::<rank::Routes, ()>::default();
        let _first = routes.read();
        routes.read();
    }

    #[test]
    #[should_panic = "a lane is locked while waiting"]
    fn a_narrowed_guard_still_counts() {
        let lane = crate::sync::BiasedMutex::<rank::Lane, _>::new(Some(1));
        let _narrowed = lane.lock().narrow(Option::as_mut);
        assert_no_lane_is_locked("waiting");
    }
}
