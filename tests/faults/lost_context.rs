//! A kernel faults, and from then on every call to the device fails with that error.

use std::any::Any;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use graphpool::history::Level;
use graphpool::{
    Allocator, Backing, Buffer, CaptureMode, Checks, Device, DeviceErrorKind, Error, GraphSet,
    GraphTree, HostOptions, Kernel, PoolOptions, Result, Stream, raw,
};

use crate::invariants::assert_books_balance;
use crate::{KIB, MIB};

#[track_caller]
fn assert_lost<T>(result: Result<T>) {
    match result.map(drop) {
        Err(Error::Device(error)) if error.kind() == DeviceErrorKind::IllegalAddress => {}
        other => panic!("expected the device's own error, found {other:?}"),
    }
}

fn lose_context(stream: &Stream) -> Result<()> {
    let wild = Kernel::load(stream.device(), "", "wild", |memory, _| memory.write(8, &[0u8]))?;
    // SAFETY: it has no parameters, and the host device refuses its write.
    unsafe { wild.launch(stream, 1, &[]) }?;
    assert_lost(stream.synchronize());
    Ok(())
}

/// Makes one of everything, loses the context, tries each call, and returns all that is still to be dropped.
fn wreckage(seed: u64) -> Result<Vec<Box<dyn Any + Send>>> {
    let device = Device::host(HostOptions::default().capacity(1 << 30).seed(seed));
    let alloc = Allocator::new(&device);
    alloc.set_checks([Checks::Off, Checks::Audit, Checks::Full][seed as usize % 3]);
    alloc.set_history(Level::CallSite);
    let (main, side) = (device.new_stream()?, device.new_stream()?);
    let copy = |source: &Buffer| {
        let copy = alloc.allocate(KIB, &main)?;
        copy.copy_from(&main, source).map(|()| copy)
    };
    let (input, address) = (alloc.allocate(KIB, &main)?, raw::allocate(&alloc, KIB, &side)?);
    input.fill(&main, 1)?;

    let (pool, sleeper) = (alloc.private_pool(), alloc.private_pool());
    let (graph, output) = pool.capture(&main, |capture| {
        capture.keep(alloc.clone());
        copy(&input)
    })?;
    let (dormant, saved) = sleeper.capture(&main, |_| copy(&input))?;
    sleeper.sleep()?;
    let segments = alloc.private_pool_with(PoolOptions::default().backing(Backing::Segments));
    let mut set = GraphSet::new(segments);
    set.capture(0, &main, |_| copy(&input))?;
    let (mut tree, mut results) = (GraphTree::new(&alloc), Vec::new());
    let mut call = |key| {
        tree.step();
        tree.run(key, &main, [&input], |inputs| Ok(vec![copy(&inputs[0])?]))
    };
    for key in [0, 0, 0, 1] {
        results = call(key)?;
    }
    main.begin_capture(CaptureMode::ThreadLocal)?;
    pool.attach(&main)?.finish(&())?;
    let attached = main.end_capture()?;
    graph.replay(&side)?;
    copy(&input)?.address_on(&side)?;

    if seed.is_multiple_of(2) {
        lose_context(&side)?;
    } else {
        assert_lost(pool.capture(&main, |_| {
            let (_scratch, output) = (copy(&input)?, copy(&input)?);
            lose_context(&side).map(|()| output)
        }));
    }

    assert_lost(alloc.allocate(8 * MIB, &main));
    assert_lost(input.fill(&main, 2));
    assert_lost(output.read::<u8>(&side));
    assert_lost(graph.replay(&main));
    assert_lost(set.replay(&0, &main));
    [0, 1, 2].into_iter().for_each(|key| assert_lost(call(key)));
    assert_lost(pool.capture(&main, |_| Ok(())));
    assert_lost(pool.warm_up(&main, |_| Ok(())));
    assert_lost(pool.capture_planned(&main, Default::default(), |_| Ok(())));
    assert_lost(pool.attach(&main));
    assert_lost(pool.sleep());
    assert_lost(sleeper.wake());
    assert_lost(alloc.sleep());
    assert_lost(alloc.trim());
    assert_lost(alloc.leak_scope(|| Ok(())));
    assert_lost(device.new_stream());
    raw::free_on(address, &main)?;
    assert_books_balance(&alloc);

    macro_rules! boxed {
        ($($value:ident),*) => { vec![$(Box::new($value) as Box<dyn Any + Send>),*] };
    }
    Ok(boxed![
        device, alloc, main, side, input, pool, graph, output, sleeper, dormant, saved, set, tree,
        results, attached
    ])
}

#[test]
fn calls_give_its_error_and_drops_in_any_order_neither_panic_nor_hang() {
    for seed in 0..120 {
        let (alive, ended) = mpsc::channel::<()>();
        let thread = std::thread::spawn(move || {
            let (_alive, mut wreckage) = (alive, wreckage(seed).unwrap());
            fastrand::Rng::with_seed(seed).shuffle(&mut wreckage);
            let half = wreckage.split_off(wreckage.len() / 2);
            let other = std::thread::spawn(|| drop(half));
            drop(wreckage);
            other.join().unwrap();
        });
        let outcome = ended.recv_timeout(Duration::from_secs(120));
        assert_eq!(outcome, Err(RecvTimeoutError::Disconnected), "seed {seed} hangs");
        assert!(thread.join().is_ok(), "seed {seed}");
    }
}
