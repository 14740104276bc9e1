//! Keeping graphs from drawing on a cuRAND generator that candle has replaced, as `set_seed` does.
//!
//! A generator's state is not in graphpool's memory, so no graph can pin it. A small block, its *token*, is pinned
//! in its place. When candle destroys the generator, the token loses its owner as a replaced tensor would. A tree
//! then records again, and any other graph is refused. The generator itself lasts until those graphs have gone.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use candle_core::cuda::cudarc::curand::sys;
use candle_core::cuda::cudarc::driver;
use graphpool::Buffer;
use parking_lot::Mutex;

use crate::bridge::Bridge;

/// The generators that closures have drawn on, by handle, until candle destroys them.
static KNOWN: Mutex<BTreeMap<usize, Weak<Generator>>> = Mutex::new(BTreeMap::new());

static HAS_ANY_CLOSURE_DRAWN: AtomicBool = AtomicBool::new(false);

/// The per-thread default stream.
const THREADS_STREAM: driver::sys::CUstream = 2 as _;

/// A generator that a closure has drawn on.
pub(crate) struct Generator {
    handle: usize,
    /// `None` once candle has destroyed the generator, which is then ours to destroy.
    token: Mutex<Option<Buffer>>,
}

impl Generator {
    /// Notes a draw on `handle`, which any graph under capture on the stream of `bridge` then depends on.
    pub(super) fn draw(handle: usize, bridge: &Bridge) -> graphpool::Result<Arc<Self>> {
        HAS_ANY_CLOSURE_DRAWN.store(true, Relaxed);
        let known = KNOWN.lock().get(&handle).and_then(Weak::upgrade);
        let generator = match known {
            Some(generator) => generator,
            None => {
                let token = Mutex::new(Some(bridge.allocate_persistent(1)?));
                let generator = Arc::new(Self { handle, token });
                KNOWN.lock().insert(handle, Arc::downgrade(&generator));
                generator
            }
        };
        if let Some(token) = &*generator.token.lock() {
            token.address_on(bridge.stream())?;
        }
        Ok(generator)
    }

    /// Takes over the destruction of `handle` if some graph may draw on it, and says whether it has.
    pub(super) fn retire(handle: usize) -> bool {
        let known = KNOWN.lock().remove(&handle).and_then(|known| known.upgrade());
        known.is_some_and(|generator| generator.token.lock().take().is_some())
    }

    /// Whether candle has let it go, so that no graph that draws on it will be launched again.
    pub(crate) fn is_retired(&self) -> bool {
        self.token.lock().is_none()
    }
}

impl Drop for Generator {
    fn drop(&mut self) {
        if self.is_retired() {
            // SAFETY: candle has given the generator up, and cuRAND waits for the device before it frees.
            _ = unsafe { sys::curandDestroyGenerator(self.handle as _) };
        }
    }
}

/// Has a generator that has just been seeded set up its state now. It would otherwise do so at its first draw,
/// which may be in a tree's recording.
///
/// # Safety
/// `generator` must be live.
pub(super) unsafe fn prepare(generator: sys::curandGenerator_t) -> sys::curandStatus_t {
    if !HAS_ANY_CLOSURE_DRAWN.load(Relaxed) {
        return sys::curandStatus_t::CURAND_STATUS_SUCCESS;
    }
    // SAFETY: the caller vouches for the generator, and each thread has that stream.
    unsafe {
        let status = sys::curandGenerateSeeds(generator);
        // The first draw may be on another thread's stream.
        _ = driver::sys::cuStreamSynchronize(THREADS_STREAM);
        status
    }
}
