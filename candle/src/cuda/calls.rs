//! Watching the calls that candle makes inside a closure. `calls.c` brings them here, and their callers keep to
//! the libraries' contracts. Outside a closure, and on other threads, they go on unchanged.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use candle_core::cuda::cudarc::{cublas, curand, driver};
use graphpool::hook::{self, NewBlocks};
use graphpool::{Error, Result};

use super::random::{self, Generator};
use crate::closure::{HostCall, Rules, Seen, Write, Writes};

thread_local! {
    static OBSERVER: RefCell<Option<Observer>> = const { RefCell::new(None) };
}

/// Follows one call of a closure.
struct Observer {
    rules: Rules,
    new_blocks: Option<NewBlocks>,
    seen: Seen,
    /// Why one of the closure's calls has been refused. candle sees only a code.
    refusal: Option<Error>,
}

/// How the names of candle's kernels start that can write in place, each with its parameter for the destination.
const WRITING_KERNELS: [(&str, usize, Write); 9] = [
    ("ucopy_", 4, Write::Whole),
    ("copy2d_", 1, Write::Slice),
    ("const_set_", 4, Write::Other),
    ("s_u8_", 2, Write::Other),
    ("s_u32_", 2, Write::Other),
    ("s_i64_", 2, Write::Other),
    ("sa_u8_", 2, Write::Other),
    ("sa_u32_", 2, Write::Other),
    ("sa_i64_", 2, Write::Other),
];

/// Runs candle code under `rules`. If it fails because one of its calls did, the error is the one that says why.
pub(crate) fn observe<T>(
    rules: Rules,
    body: impl FnOnce() -> candle_core::Result<T>,
) -> (Result<T>, Seen) {
    /// Puts back the observer of an outer closure, also after a panic.
    struct Outer(Option<Observer>);

    impl Drop for Outer {
        fn drop(&mut self) {
            OBSERVER.set(self.0.take());
        }
    }

    let new_blocks = (rules.writes != Writes::Ignored).then(NewBlocks::from_now);
    let observer = Observer { rules, new_blocks, seen: Seen::default(), refusal: None };
    let _outer = Outer(OBSERVER.replace(Some(observer)));
    hook::take_error();
    let result = body().map_err(|error| hook::take_error().unwrap_or_else(|| Error::other(error)));
    let Some(Observer { new_blocks, mut seen, refusal, .. }) = OBSERVER.take() else {
        return (result, Seen::default());
    };
    seen.kept_blocks = new_blocks.map(|blocks| blocks.sizes()).unwrap_or_default();
    // A closure that has ignored a refusal has not done its work either.
    (refusal.map_or(result, Err), seen)
}

impl Observer {
    fn note_write(&mut self, address: u64, write: Write) -> Result<()> {
        if self.new_blocks.as_ref().is_none_or(|blocks| blocks.contains(address)) {
            return Ok(());
        }
        match self.rules.writes {
            Writes::Ignored => Ok(()),
            Writes::Listed => {
                self.seen.writes.push((address, write));
                Ok(())
            }
            Writes::JournalledButNoVariables if write == Write::Whole => {
                Err(Error::other(format!("the closure sets a `Var`{}{SETS_VARIABLE}", place())))
            }
            _ => self.seen.journal.save(
                address,
                self.rules.bridge.allocator(),
                self.rules.bridge.stream(),
            ),
        }
    }

    /// Fails in a capture, where `call` would not do what the closure expects.
    fn note_host_call(&mut self, call: HostCall) -> Result<()> {
        self.seen.host_call = Some(call);
        if !self.rules.bridge.stream().is_capturing()? {
            return Ok(());
        }
        Err(Error::other(format!(
            "the closure {}{}\nhelp: {}",
            call.action(),
            place(),
            call.help()
        )))
    }

    fn is_own(&self, stream: driver::sys::CUstream) -> bool {
        let device = self.rules.bridge.device().as_cuda_device();
        device.is_ok_and(|device| device.cuda_stream().cu_stream() == stream)
    }
}

const SETS_VARIABLE: &str = ", as an optimizer or a `BatchNorm` in training does
note: a graph would go on with the rate and the step of its capture, and could not tell when they change; the variable is as it was
help: use `graphpool_candle::AdamW` or `SGD`, which keep those on the device, or run the closure in a `Tree`, which checks them; if no host value ever changes, use `rehearse` and `capture_rehearsed`";

/// Where the user's code is, to follow what it has done.
fn place() -> String {
    hook::caller().map(|frame| format!(" in {frame}")).unwrap_or_default()
}

/// Shows a call to this thread's observer if it has one, and says whether the call may go on.
fn allows(show: impl FnOnce(&mut Observer) -> Result<()>) -> bool {
    let ask = |observer: &RefCell<Option<Observer>>| {
        // An observer's own calls are not the closure's.
        let Ok(mut observer) = observer.try_borrow_mut() else { return true };
        let Some(observer) = &mut *observer else { return true };
        show(observer).map_err(|error| observer.refusal.get_or_insert(error)).is_ok()
    };
    catch_unwind(AssertUnwindSafe(|| OBSERVER.try_with(ask).unwrap_or(true))).unwrap_or(false)
}

unsafe extern "C" {
    fn graphpool_candle_kernel_name(kernel: *mut c_void) -> *const c_char;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn graphpool_candle_launch(
    kernel: *mut c_void,
    parameters: *const *const u64,
) -> bool {
    allows(|observer| {
        if observer.rules.writes == Writes::Ignored || parameters.is_null() {
            return Ok(());
        }
        // SAFETY: the kernel is about to be launched, so it is live, and so is its name.
        let name = unsafe {
            graphpool_candle_kernel_name(kernel).as_ref().map(|name| CStr::from_ptr(name))
        };
        let name = name.map_or(&[][..], CStr::to_bytes);
        let found = WRITING_KERNELS.iter().find(|kernel| name.starts_with(kernel.0.as_bytes()));
        let Some(&(_, index, write)) = found else { return Ok(()) };
        // SAFETY: each of candle's kernels with such a name has a pointer there.
        observer.note_write(unsafe { (*parameters.add(index)).read_unaligned() }, write)
    })
}

#[unsafe(no_mangle)]
extern "C" fn graphpool_candle_copy(to: u64) -> bool {
    allows(|observer| observer.note_write(to, Write::Whole))
}

#[unsafe(no_mangle)]
extern "C" fn graphpool_candle_download(to: *mut c_void, stream: driver::sys::CUstream) -> bool {
    // A download to pinned memory is how a graph hands back results, and the audit looks after that.
    allows(|observer| match observer.is_own(stream) && !is_pinned(to) {
        true => observer.note_host_call(HostCall::Download),
        false => Ok(()),
    })
}

fn is_pinned(host: *mut c_void) -> bool {
    let mut attribute = driver::sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
    let mut memory_type = 0u32;
    let mut answer = (&raw mut memory_type).cast();
    // SAFETY: there is room for the one attribute, and any address may be asked about.
    _ = unsafe { driver::sys::cuPointerGetAttributes(1, &mut attribute, &mut answer, host as u64) };
    memory_type != 0
}

#[unsafe(no_mangle)]
extern "C" fn graphpool_candle_synchronize(stream: driver::sys::CUstream) -> bool {
    allows(|observer| match observer.is_own(stream) && observer.seen.host_call.is_none() {
        true => observer.note_host_call(HostCall::Synchronize),
        false => Ok(()),
    })
}

#[unsafe(no_mangle)]
extern "C" fn graphpool_candle_blas(
    mut handle: cublas::sys::cublasHandle_t,
) -> cublas::sys::cublasHandle_t {
    allows(|observer| {
        if let Some(blas) = &observer.rules.blas {
            handle = blas.in_place_of(handle);
        }
        Ok(())
    });
    handle
}

#[unsafe(no_mangle)]
extern "C" fn graphpool_candle_create_generator() -> bool {
    allows(|observer| observer.note_host_call(HostCall::Seed))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn graphpool_candle_seeded(generator: curand::sys::curandGenerator_t) -> c_int {
    // SAFETY: the caller has just used the generator.
    unsafe { random::prepare(generator) as c_int }
}

#[unsafe(no_mangle)]
extern "C" fn graphpool_candle_draw(handle: usize) -> bool {
    allows(|observer| {
        let generator = Generator::draw(handle, &observer.rules.bridge)?;
        if !observer.seen.generators.iter().any(|known| Arc::ptr_eq(known, &generator)) {
            observer.seen.generators.push(generator);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn graphpool_candle_destroy_generator(handle: usize) -> bool {
    !catch_unwind(|| Generator::retire(handle)).unwrap_or(true)
}
