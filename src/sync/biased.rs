//! A mutex that costs no atomic instruction while one thread has it to itself.
//!
//! A thread that has locked it many times in a row is given the *bias*. From then on it locks by writing the
//! lock's address to its own [`Seat`] and reading that it still has the bias. Any other thread takes an
//! ordinary mutex, takes the bias away, and waits until that seat is empty:
//!
//! ```text
//!   the thread with the bias           any other thread
//!   seat = lock                        bias = nobody
//!   light barrier                      heavy barrier
//!   enter if bias is mine              enter once seat != lock
//! ```
//!
//! At least one of the two sees the other's write. The heavy barrier has the kernel interrupt every running
//! thread of the process, so the light one need only restrain the compiler.
#![allow(unsafe_code)]

use std::cell::{Cell, UnsafeCell};
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};
use std::sync::atomic::compiler_fence;
use std::time::{Duration, Instant};

use super::atomic::AtomicUsize;
use super::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use super::rank::{self, Held, Rank};
use super::{Mutex, barrier, is_forked_child, per_thread, thread, unranked};

/// How many times in a row a thread must lock to get the bias. Losing it costs some microseconds, so this
/// doubles whenever a bias has been [short-lived](SHORT_LIVED), and otherwise halves. The model checker's runs
/// are too short for such numbers.
const MIN_STREAK: u32 = if cfg!(graphpool_shuttle) { 2 } else { 1 << 9 };
const MAX_STREAK: u32 = if cfg!(graphpool_shuttle) { 2 } else { 1 << 17 };
const SHORT_LIVED: Duration = Duration::from_millis(10);

pub(crate) struct BiasedMutex<R, T> {
    gate: Gate,
    value: UnsafeCell<T>,
    rank: PhantomData<R>,
}

// SAFETY: as with any mutex, only one thread at a time can reach the value.
unsafe impl<R, T: Send> Sync for BiasedMutex<R, T> {}

#[derive(Default)]
struct Gate {
    /// The address of the seat that has the bias, or 0.
    bias: AtomicUsize,
    /// Held by a thread that is inside without the bias, and to change who has the bias.
    streak: unranked::Mutex<Streak>,
    #[cfg(graphpool_shuttle)]
    inside: AtomicUsize,
}

#[derive(Default)]
struct Streak {
    /// Stands for the thread that locked last.
    thread: usize,
    len: u32,
    needed: u32,
    /// The seat that has the bias, and since when.
    biased: Option<(&'static Seat, Instant)>,
}

/// For each rank, the address of the gate that one thread is inside by its bias, or 0. A thread holds at most
/// one lock of each rank. A seat is never freed, and passes to a new thread with whatever biases it has.
#[derive(Default)]
#[repr(align(128))]
struct Seat([AtomicUsize; rank::COUNT]);

impl Seat {
    /// It is not only if the thread is breaking the rule of ranks, which must cost no more than a deadlock.
    #[inline(always)]
    fn is_empty(&self, rank: usize) -> bool {
        self.0[rank].load(Relaxed) == 0
    }
}

static VACANT_SEATS: Mutex<rank::Leaf, Vec<&'static Seat>> = Mutex::new(Vec::new());

per_thread!(static SEAT: Cell<Option<&'static Seat>> = const { Cell::new(None) });

/// Gives up its thread's seat as that exits.
struct SeatKeeper;

impl Drop for SeatKeeper {
    fn drop(&mut self) {
        let seat = SEAT.replace(None);
        VACANT_SEATS.lock().extend(seat);
    }
}

/// `None` if this thread is exiting.
fn take_seat() -> Option<&'static Seat> {
    per_thread!(static KEEPER: SeatKeeper = const { SeatKeeper });
    if SEAT.get().is_none() {
        KEEPER.try_with(|_| ()).ok()?;
        let vacant = VACANT_SEATS.lock().pop();
        SEAT.set(Some(vacant.unwrap_or_else(|| Box::leak(Box::default()))));
    }
    SEAT.get()
}

fn address<T>(value: &T) -> usize {
    ptr::from_ref(value).addr()
}

impl Gate {
    #[inline(always)]
    fn enter(&self, rank: usize) -> Entrance<'_> {
        if let Some(seat) = SEAT.get().filter(|seat| seat.is_empty(rank)) {
            let place = self.sit(seat, rank);
            compiler_fence(SeqCst);
            if self.bias.load(Acquire) == address(seat) {
                return Entrance::Biased(place);
            }
        }
        self.enter_slowly(rank)
    }

    #[inline(always)]
    fn sit(&self, seat: &'static Seat, rank: usize) -> Place {
        seat.0[rank].store(address(self), Relaxed);
        Place(&seat.0[rank])
    }

    #[inline(never)]
    fn enter_slowly(&self, rank: usize) -> Entrance<'_> {
        let own_seat = take_seat().filter(|seat| seat.is_empty(rank));
        let mut streak = self.streak.lock();
        // A new thread may have just been given the seat that has the bias.
        if let Some(seat) = own_seat.filter(|&seat| self.bias.load(Relaxed) == address(seat)) {
            return Entrance::Biased(self.sit(seat, rank));
        }
        if let Some((seat, since)) = streak.biased.take() {
            self.take_bias_from(seat, rank);
            let was_short = since.elapsed() < SHORT_LIVED;
            streak.needed = if was_short { streak.needed * 2 } else { streak.needed / 2 };
            streak.len = 0;
        }
        let thread = SEAT.with(address);
        streak.len = if streak.thread == thread { streak.len.saturating_add(1) } else { 1 };
        streak.thread = thread;
        streak.needed = streak.needed.clamp(MIN_STREAK, MAX_STREAK);

        if streak.len >= streak.needed
            && barrier::is_available()
            && let Some(seat) = own_seat
        {
            streak.biased = Some((seat, Instant::now()));
            self.bias.store(address(seat), Release);
            return Entrance::Biased(self.sit(seat, rank));
        }
        Entrance::Locked(streak)
    }

    #[cold]
    fn take_bias_from(&self, seat: &Seat, rank: usize) {
        self.bias.store(0, SeqCst);
        barrier::on_every_thread();
        let mut tries = 0u32;
        while seat.0[rank].load(Acquire) == address(self) {
            // A lane is held for milliseconds while memory is mapped.
            if tries < 100 {
                thread::yield_now()
            } else {
                thread::sleep(Duration::from_micros(20))
            }
            tries = tries.saturating_add(1);
        }
    }
}

/// How a thread has come through a gate. Dropping this leaves.
#[allow(dead_code, reason = "the fields are there to be dropped")]
enum Entrance<'a> {
    Biased(Place),
    Locked(unranked::MutexGuard<'a, Streak>),
}

/// One rank's part of a seat, which is emptied when this is dropped.
struct Place(&'static AtomicUsize);

impl Drop for Place {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.store(0, Release);
    }
}

struct Inside<'a, R: Rank> {
    #[cfg(graphpool_shuttle)]
    _alone: Alone<'a>,
    _entrance: Entrance<'a>,
    _held: Held<R>,
}

/// Has the model checker fail if two threads are ever inside together.
#[cfg(graphpool_shuttle)]
struct Alone<'a>(&'a AtomicUsize);

#[cfg(graphpool_shuttle)]
impl<'a> Alone<'a> {
    fn enter(inside: &'a AtomicUsize) -> Self {
        assert_eq!(inside.fetch_add(1, SeqCst), 0, "two threads hold one lock");
        Self(inside)
    }
}

#[cfg(graphpool_shuttle)]
impl Drop for Alone<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

pub(crate) struct BiasedGuard<'a, R: Rank, T> {
    /// A reference would have to stay unique until the end of any function that is given the guard.
    value: NonNull<T>,
    inside: Inside<'a, R>,
    borrow: PhantomData<&'a mut T>,
}

impl<R: Rank, T> BiasedMutex<R, T> {
    pub(crate) fn new(value: T) -> Self {
        Self { gate: Gate::default(), value: UnsafeCell::new(value), rank: PhantomData }
    }

    /// In a [forked child](is_forked_child), this gives an empty value.
    pub(crate) fn lock(&self) -> BiasedGuard<'_, R, T>
    where
        T: Default,
    {
        self.lock_unless_forked().unwrap_or_else(|| Self::stand_in(T::default()))
    }

    /// Gives `None` in a [forked child](is_forked_child).
    #[inline(always)]
    pub(crate) fn lock_unless_forked(&self) -> Option<BiasedGuard<'_, R, T>> {
        if is_forked_child() {
            std::hint::cold_path();
            return None;
        }
        Some(self.lock_in_any_process())
    }

    /// A guard on `value`, which nothing else can reach and which is never dropped. It is for a forked child.
    #[cold]
    pub(crate) fn stand_in<'a>(value: T) -> BiasedGuard<'a, R, T>
    where
        R: 'a,
    {
        Box::leak(Box::new(Self::new(value))).lock_in_any_process()
    }

    #[inline(always)]
    fn lock_in_any_process(&self) -> BiasedGuard<'_, R, T> {
        let held = Held::new();
        let entrance = self.gate.enter(R::POSITION as usize);
        let inside = Inside {
            #[cfg(graphpool_shuttle)]
            _alone: Alone::enter(&self.gate.inside),
            _entrance: entrance,
            _held: held,
        };
        BiasedGuard { value: NonNull::from(&self.value).cast(), inside, borrow: PhantomData }
    }

    pub(crate) fn get_mut(&mut self) -> &mut T {
        self.value.get_mut()
    }
}

impl<'a, R: Rank, T> BiasedGuard<'a, R, T> {
    /// Narrows the guard to a part of the value, or unlocks if there is no such part.
    #[inline(always)]
    pub(crate) fn narrow<U>(
        mut self,
        part: impl FnOnce(&mut T) -> Option<&mut U>,
    ) -> Option<BiasedGuard<'a, R, U>> {
        let value = NonNull::from(part(&mut self)?);
        Some(BiasedGuard { value, inside: self.inside, borrow: PhantomData })
    }
}

impl<R: Rank, T> Deref for BiasedGuard<'_, R, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this thread is the only one inside the gate.
        unsafe { self.value.as_ref() }
    }
}

impl<R: Rank, T> DerefMut for BiasedGuard<'_, R, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this thread is the only one inside the gate, and this is its only guard.
        unsafe { self.value.as_mut() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_update_is_lost_as_the_bias_comes_and_goes() {
        const BURST: u64 = 3 * MIN_STREAK as u64;
        let counter = BiasedMutex::<rank::Lane, u64>::new(0);
        let count = || {
            for _ in 0..200 {
                for _ in 0..BURST {
                    let mut counter = counter.lock();
                    *counter = std::hint::black_box(*counter) + 1;
                }
                // Without this, short-lived biases would soon stop being given.
                counter.gate.streak.lock().needed = MIN_STREAK;
            }
        };
        std::thread::scope(|scope| drop([(); 4].map(|()| scope.spawn(count))));
        assert_eq!(*counter.lock(), 4 * 200 * BURST);
    }

    #[test]
    fn another_thread_waits_for_the_one_with_the_bias() {
        let lock = BiasedMutex::<rank::Lane, _>::new(false);
        (0..MIN_STREAK).for_each(|_| drop(lock.lock()));
        assert_eq!(lock.gate.bias.load(Relaxed) != 0, barrier::is_available());
        std::thread::scope(|scope| {
            let mut is_written = lock.lock();
            scope.spawn(|| assert!(*lock.lock()));
            std::thread::sleep(Duration::from_millis(20));
            *is_written = true;
        });
        assert_eq!(lock.gate.bias.load(Relaxed), 0);
    }
}
