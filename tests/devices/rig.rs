//! What every test starts with.

use std::ops::Range;
use std::time::{Duration, Instant};

use graphpool::{
    Allocator, Buffer, Device, Error, Kernel, LeakReport, OutOfMemory, Pool, Result, Stream,
};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

pub struct Rig {
    pub device: Device,
    pub alloc: Allocator,
    pub pool: Pool,
    pub stream: Stream,
    spin: Kernel,
}

impl Rig {
    /// Runs `body`, and then checks that it has left nothing behind.
    pub fn run(device: Device, body: impl FnOnce(&Rig)) {
        let alloc = Allocator::new(&device);
        let spin =
            Kernel::load(&device, include_str!("../../cuda/samples.ptx"), "spin", |_, _| Ok(()))
                .unwrap();
        let stream = device.new_stream().unwrap();
        let rig = Rig { pool: alloc.private_pool(), device, alloc, stream, spin };
        body(&rig);
        eventually("all memory is released", || rig.trimmed() == 0);
        let stats = rig.alloc.stats();
        assert_eq!((stats.requested_bytes, stats.allocated_bytes, stats.pending_bytes), (0, 0, 0));
        assert_eq!(stats.allocations, stats.frees);
    }

    pub fn new_stream(&self) -> Stream {
        self.device.new_stream().unwrap()
    }

    #[track_caller]
    pub fn buffer(&self, bytes: usize) -> Buffer {
        self.alloc.allocate(bytes, &self.stream).unwrap()
    }

    #[track_caller]
    pub fn filled(&self, bytes: usize, byte: u8) -> Buffer {
        self.filled_on(&self.stream, bytes, byte)
    }

    #[track_caller]
    pub fn filled_on(&self, stream: &Stream, bytes: usize, byte: u8) -> Buffer {
        let buffer = self.alloc.allocate(bytes, stream).unwrap();
        buffer.fill(stream, byte).unwrap();
        buffer
    }

    #[track_caller]
    pub fn copy_on(&self, stream: &Stream, source: &Buffer) -> Buffer {
        let buffer = self.alloc.allocate(source.len(), stream).unwrap();
        buffer.copy_from(stream, source).unwrap();
        buffer
    }

    /// Queues enough work that `stream` is still busy after a test's next steps.
    pub fn stall(&self, stream: &Stream) {
        for _ in 0..200 {
            self.spin(stream, 1_000_000);
        }
    }

    pub fn spin(&self, stream: &Stream, cycles: u64) {
        // SAFETY: the kernel takes one word, and touches no memory.
        unsafe { self.spin.launch(stream, 1, &[cycles]) }.unwrap();
    }

    pub fn reserved(&self) -> usize {
        self.alloc.stats().reserved_bytes as usize
    }

    /// What is still reserved after a trim.
    pub fn trimmed(&self) -> usize {
        self.alloc.trim().unwrap();
        self.reserved()
    }
}

#[track_caller]
pub fn assert_holds(buffer: &Buffer, stream: &Stream, byte: u8) {
    let bytes = buffer.read::<u8>(stream).unwrap();
    assert!(
        bytes == vec![byte; bytes.len()],
        "expected {byte}, found {:?}",
        bytes.iter().find(|&&b| b != byte)
    );
}

pub fn span(buffer: &Buffer) -> Range<u64> {
    buffer.address()..buffer.address() + buffer.len() as u64
}

pub fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

/// For what the driver does on a thread of its own, or a moment after it is asked.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(5);
    while !condition() {
        assert!(Instant::now() < deadline, "it never happened that {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[track_caller]
pub fn leak<T: std::fmt::Debug>(result: Result<T>) -> LeakReport {
    match result {
        Err(Error::Leak(report)) => *report,
        other => panic!("expected a leak, found {other:?}"),
    }
}

#[track_caller]
pub fn out_of_memory<T: std::fmt::Debug>(result: Result<T>) -> OutOfMemory {
    match result {
        Err(Error::OutOfMemory(report)) => *report,
        other => panic!("expected to run out of memory, found {other:?}"),
    }
}

pub fn on_another_thread<T: Send>(body: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(body).join().unwrap())
}
