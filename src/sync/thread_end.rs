//! Hearing that a thread has run the last of its code.

use std::sync::Arc;

use super::Moment;
use super::atomic::{AtomicU64, Ordering};

/// Tells other threads whether one thread has ended.
#[derive(Clone, Default)]
pub(crate) struct ThreadEnd(Arc<AtomicU64>);

impl ThreadEnd {
    pub(crate) fn of_this_thread() -> Self {
        // If the system cannot tell us, the thread seems to run for ever.
        watch::this_thread().unwrap_or_default()
    }

    /// When the thread ended, if it has.
    pub(crate) fn moment(&self) -> Option<Moment> {
        Moment::from_number(self.0.load(Ordering::Acquire))
    }

    fn announce(&self) {
        self.0.store(Moment::now().number(), Ordering::Release);
    }
}

/// A thread-local's destructor would be too early, because those of other thread-locals can follow it and
/// queue more work. The destructors of POSIX keys run after all of them.
#[cfg(not(graphpool_shuttle))]
#[allow(unsafe_code)]
mod watch {
    use std::ffi::c_void;
    use std::sync::OnceLock;

    use super::ThreadEnd;

    extern "C" fn at_exit(value: *mut c_void) {
        // SAFETY: `this_thread` has leaked this box, and the system passes each value here once.
        unsafe { Box::from_raw(value.cast::<ThreadEnd>()) }.announce();
    }

    fn key() -> Option<libc::pthread_key_t> {
        static KEY: OnceLock<Option<libc::pthread_key_t>> = OnceLock::new();
        *KEY.get_or_init(|| {
            let mut key = 0;
            // SAFETY: `key` outlives the call.
            (unsafe { libc::pthread_key_create(&mut key, Some(at_exit)) } == 0).then_some(key)
        })
    }

    pub(super) fn this_thread() -> Option<ThreadEnd> {
        // A library is not unloaded while a thread has a destructor of this kind to run in it.
        thread_local!(static KEEPS_LIBRARY_LOADED: Vec<u8> = const { Vec::new() });

        let key = key()?;
        // SAFETY: the key is never deleted, and its value is null or a box that lasts until `at_exit`.
        if let Some(known) = unsafe { libc::pthread_getspecific(key).cast::<ThreadEnd>().as_ref() }
        {
            return Some(known.clone());
        }
        _ = KEEPS_LIBRARY_LOADED.try_with(|_| ());
        let end = ThreadEnd::default();
        // SAFETY: the key is never deleted.
        unsafe { libc::pthread_setspecific(key, Box::into_raw(Box::new(end.clone())).cast()) };
        Some(end)
    }
}

/// shuttle's threads all run on one real thread, so here a thread-local has to do.
#[cfg(graphpool_shuttle)]
mod watch {
    use super::ThreadEnd;

    struct Announcer(ThreadEnd);

    impl Drop for Announcer {
        fn drop(&mut self) {
            self.0.announce();
        }
    }

    pub(super) fn this_thread() -> Option<ThreadEnd> {
        crate::sync::per_thread!(static ANNOUNCER: Announcer = Announcer(ThreadEnd::default()));
        ANNOUNCER.try_with(|announcer| announcer.0.clone()).ok()
    }
}

#[cfg(test)]
mod tests {
    use std::cell::OnceCell;
    use std::sync::mpsc::{Sender, channel};

    use super::*;

    #[test]
    fn a_thread_ends_after_the_destructors_of_its_thread_locals() {
        struct Reporter(Sender<ThreadEnd>, Sender<bool>);
        impl Drop for Reporter {
            fn drop(&mut self) {
                self.1.send(ThreadEnd::of_this_thread().moment().is_some()).unwrap();
            }
        }
        thread_local!(static REPORTER: OnceCell<Reporter> = const { OnceCell::new() });

        let ((send_end, ends), (send_report, reports)) = (channel(), channel());
        let thread = std::thread::spawn(move || {
            REPORTER.with(|cell| {
                let reporter = cell.get_or_init(|| Reporter(send_end, send_report));
                reporter.0.send(ThreadEnd::of_this_thread()).unwrap();
            });
        });
        thread.join().unwrap();
        assert_eq!(reports.recv(), Ok(false));
        assert!(ends.recv().unwrap().moment().is_some());
    }
}
