//! The child of a `fork` that was made while other threads were busy.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};

use graphpool::history::Level;
use graphpool::{
    Allocator, Buffer, CaptureMode, Checks, Device, DeviceErrorKind, Error, Graph, GraphTree, Pool,
    Result, Stream, raw,
};

use crate::rig::*;

/// One of each handle, with the last one to their allocator.
struct Inherited {
    buffer: Buffer,
    output: Buffer,
    graph: Graph,
    tree: GraphTree<u8>,
    pool: Pool,
    alloc: Allocator,
    stream: Stream,
}

impl Inherited {
    fn new(device: &Device) -> Result<Self> {
        let alloc = Allocator::new(device);
        alloc.set_checks(Checks::Full);
        alloc.set_history(Level::Stacks);
        let stream = device.new_stream()?;
        let pool = alloc.private_pool();
        let buffer = alloc.allocate(KIB, &stream)?;
        buffer.fill(&stream, 1)?;
        let (graph, output) = pool.capture(&stream, |_| copy(&alloc, &buffer, &stream))?;
        graph.replay(&stream)?;
        let tree = GraphTree::new(&alloc);
        let mut all = Self { buffer, output, graph, tree, pool, alloc, stream };
        (0..4).try_for_each(|_| all.run_tree())?;
        Ok(all)
    }

    fn run_tree(&mut self) -> Result<()> {
        let Self { tree, alloc, stream, buffer, .. } = self;
        tree.step();
        tree.run(0, stream, [&*buffer], |inputs| Ok(vec![copy(alloc, &inputs[0], stream)?]))
            .map(drop)
    }
}

fn copy(alloc: &Allocator, source: &Buffer, stream: &Stream) -> Result<Buffer> {
    let copy = alloc.allocate(source.len(), stream)?;
    copy.copy_from(stream, source).map(|()| copy)
}

/// Runs `body` in a child, and gives its wait status. That is 0 unless it has panicked, crashed or hung.
fn in_child(body: impl FnOnce()) -> i32 {
    let mut status = -1;
    // SAFETY: the child leaves through `_exit`, and `status` outlives the wait.
    unsafe {
        let child = libc::fork();
        assert!(child >= 0);
        if child == 0 {
            libc::alarm(20);
            libc::_exit(catch_unwind(AssertUnwindSafe(body)).is_err().into());
        }
        libc::waitpid(child, &mut status, 0);
    }
    status
}

/// Forks several times while two threads allocate from the allocator that the children inherit.
fn beside_busy_threads(rig: &Rig, child: fn(Inherited)) {
    let all = Inherited::new(&rig.device).unwrap();
    let alloc = all.alloc.clone();
    let stream = all.stream.clone();
    let mut inherited = Some(all);
    let stop = AtomicBool::new(false);
    let statuses = std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                while !stop.load(Ordering::Relaxed) {
                    drop(alloc.allocate(KIB, &stream).unwrap());
                    alloc.stats();
                }
            });
        }
        let statuses = [(); 10].map(|()| in_child(|| child(inherited.take().unwrap())));
        stop.store(true, Ordering::Relaxed);
        statuses
    });
    assert_eq!(statuses, [0; 10]);
    inherited.unwrap().run_tree().unwrap();
}

#[track_caller]
fn assert_refused<T>(result: Result<T>) {
    let error = result.map(drop).unwrap_err();
    assert!(error.to_string().contains("was forked"), "{error}");
}

suite! {
    fn a_child_drops_the_last_of_every_handle(rig: &Rig) {
        let mut inherited = Some(Inherited::new(&rig.device).unwrap());
        assert_eq!(in_child(|| drop(inherited.take())), 0);
    }

    fn a_child_drops_handles_that_other_threads_were_using(rig: &Rig) {
        beside_busy_threads(rig, drop);
    }

    fn a_childs_calls_give_an_error_or_carry_on(rig: &Rig) {
        beside_busy_threads(rig, |mut all| {
            assert_refused(all.run_tree());
            let Inherited { buffer, output, graph, tree, pool, alloc, stream } = &mut all;
            let opened = Device::open(0);
            assert!(matches!(opened, Err(Error::Device(error)) if error.kind() == DeviceErrorKind::Forked));
            assert_refused(alloc.allocate(KIB, stream));
            assert_refused(raw::allocate(alloc, KIB, stream));
            assert_refused(alloc.device().new_stream());
            assert_refused(buffer.fill(stream, 0));
            assert_refused(output.read::<u8>(stream));
            assert_refused(graph.replay(stream));
            assert_refused(pool.capture(stream, |_| Ok(())));
            assert_refused(alloc.private_pool().warm_up(stream, |_| Ok(())));
            assert_refused(stream.begin_capture(CaptureMode::Relaxed));
            assert_refused(stream.synchronize());

            // These need no device, so all that is asked of them is that they return.
            _ = (alloc.trim(), alloc.sleep(), alloc.wake(), alloc.verify(), alloc.retained());
            _ = (pool.trim(), pool.sleep(), pool.wake(), pool.is_asleep(), pool.shares());
            _ = pool.checkpoint().and_then(|checkpoint| pool.restore(&checkpoint));
            _ = (alloc.snapshot(), alloc.set_history(Level::Off), graph.pins(), buffer.clone());
            _ = (tree.stats(), tree.to_string(), tree.sleep(), tree.wake());
            tree.clear();
            assert_eq!(alloc.stats().reserved_bytes, 0);
        });
    }
}
