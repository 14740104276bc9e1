//! What every execution starts and ends with.

use std::collections::BTreeSet;

use graphpool::{
    Allocator, Buffer, CaptureOptions, Checks, Device, HostOptions, Kernel, Result, Stream,
};

pub const BYTES: usize = 512;

#[derive(Clone)]
pub struct Rig {
    pub alloc: Allocator,
    pub main: Stream,
    pub side: Stream,
    copy: Kernel,
}

/// Explores `body`, which says how its race came out. Each of `outcomes` must happen, or the schedules have
/// missed the race. Once the rig has gone, the device must have all its memory back with no further call.
pub fn race(outcomes: &[&str], body: fn(Rig, u64) -> &'static str) {
    let seen = crate::explore::explore(move |number| {
        let device = Device::host(HostOptions::default().capacity(1 << 30).seed(number));
        let alloc = Allocator::new(&device);
        alloc.set_checks(Checks::Audit);
        let [main, side] = [(); 2].map(|()| device.new_stream().unwrap());
        let copy = Kernel::load(&device, "", "copy", |memory, words| {
            memory.read::<u8>(words[1], BYTES).and_then(|bytes| memory.write(words[0], &bytes))
        });
        let outcome = body(Rig { alloc, main, side, copy: copy.unwrap() }, number);
        assert_eq!(device.free_bytes().unwrap(), device.capacity(), "memory is left");
        outcome
    });
    println!("{seen:?}");
    assert_eq!(seen.into_keys().collect::<BTreeSet<_>>(), outcomes.iter().copied().collect());
}

/// Taking a stack would only add switches that no other thread can observe.
pub fn options() -> CaptureOptions {
    CaptureOptions::default().stacks(false)
}

impl Rig {
    pub fn spawn<T: Send + 'static>(
        &self,
        body: impl FnOnce(&Rig) -> T + Send + 'static,
    ) -> shuttle::thread::JoinHandle<T> {
        let rig = self.clone();
        shuttle::thread::spawn(move || body(&rig))
    }

    pub fn filled(&self, stream: &Stream, tag: u8) -> Buffer {
        let buffer = self.alloc.allocate(BYTES, stream).unwrap();
        buffer.fill(stream, tag).unwrap();
        buffer
    }

    /// A copy of `source` on the main stream. Only the audit can tell that it is read.
    #[allow(unsafe_code)]
    pub fn copy_unrecorded(&self, source: &Buffer) -> Result<Buffer> {
        let copy = self.alloc.allocate(BYTES, &self.main)?;
        // SAFETY: these are the kernel's parameters, and both blocks are live.
        unsafe { self.copy.launch(&self.main, 1, &[copy.address(), source.address()]) }?;
        Ok(copy)
    }
}

#[track_caller]
pub fn assert_holds(buffer: &Buffer, stream: &Stream, tag: u8) {
    let bytes = buffer.read::<u8>(stream).unwrap();
    assert!(bytes == [tag; BYTES], "expected {tag}, found {}", bytes[0]);
}
