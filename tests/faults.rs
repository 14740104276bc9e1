//! Fails the first device call, then the second, and so on, until a run meets no fault.

use graphpool::{
    Allocator, Backing, CaptureMode, Device, GraphTree, HostOptions, Result, Stream, TreeOptions,
};

const MIB: usize = 1 << 20;

/// Growth in chunks, pending frees, a forked capture, replays on two streams, the retry, a trim, a tree,
/// a plan and a sleep.
fn scenario(alloc: &Allocator, [main, side]: &[Stream; 2]) -> Result<()> {
    let (pool, input) = (alloc.private_pool(), alloc.allocate(64, main)?);
    input.fill(main, 7)?;
    alloc.allocate(40 * MIB, main)?.view(0..1)?.fill(side, 1)?;
    let (graph, output) = pool.capture(main, |_| {
        let (scratch, output) = (alloc.allocate(64, main)?, alloc.allocate(64, main)?);
        scratch.copy_from(main, &input)?;
        side.wait_for(main)?;
        output.copy_from(side, &scratch)?;
        drop(scratch);
        alloc.allocate(64, main)?.fill(main, 2)?;
        alloc.persistent(|| alloc.allocate(64, main))?.fill(main, 3)?;
        main.wait_for(side)?;
        Ok(output)
    })?;
    drop(input);
    graph.replay(main)?;
    graph.replay(side)?;
    alloc.allocate(50 * MIB, side)?;
    alloc.trim()?;
    assert_eq!(output.read::<u8>(side)?, [7; 64]);

    let mut tree = GraphTree::with_options(alloc, TreeOptions::default().max_graphs(1));
    let mut state = alloc.copy_out(&output, main)?;
    for key in [0, 0, 0, 1, 1, 1] {
        tree.step();
        let mut results = tree.run(key, main, [state], |x| {
            let next = alloc.allocate(64, main)?;
            next.copy_from(main, &x[0]).map(|()| vec![next])
        })?;
        state = results.remove(0);
    }
    assert_eq!(state.read::<u8>(main)?, [7; 64]);

    let (planned, sum) = pool.capture_planned(main, Default::default(), |_| {
        alloc.allocate(3 * MIB, main)?.view(0..1)?.fill(main, 1)?;
        let copy = alloc.allocate(64, main)?;
        copy.copy_from(main, &state).map(|()| copy)
    })?;
    planned.replay(main)?;
    // A sleep that fails may have left a part asleep.
    let slept = match alloc.sleep() {
        Err(graphpool::Error::WrongBacking { .. }) => Ok(0),
        slept => slept,
    };
    alloc.wake().and(slept)?;
    assert_eq!(sum.read::<u8>(main)?, [7; 64]);

    main.begin_capture(CaptureMode::Global)?;
    let attached =
        pool.attach(main).and_then(|attachment| attachment.finish(&alloc.allocate(64, main)?));
    attached.and(main.end_capture().map(drop))
}

#[test]
fn any_failed_call_leaves_the_allocator_usable_and_leaks_nothing() {
    for (backing, for_good) in
        [(Backing::Virtual, false), (Backing::Virtual, true), (Backing::Segments, false)]
    {
        for call in 0.. {
            let device = Device::host(HostOptions::default().seed(call));
            let (alloc, host) =
                (Allocator::with_backing(&device, backing), device.host_control().unwrap());
            let streams = [(); 2].map(|()| device.new_stream().unwrap());
            alloc.set_limit(Some(64 * MIB as u64));

            let before = host.calls();
            host.fail_calls(call..if for_good { u64::MAX } else { call + 1 });
            let result = scenario(&alloc, &streams);
            let met_fault = host.calls() - before > call;
            host.fail_calls(0..0);

            // The attached capture is the scenario's own to end.
            _ = streams[0].end_capture();
            alloc.wake().unwrap();
            scenario(&alloc, &streams)
                .unwrap_or_else(|error| panic!("after call {call} failed: {error}"));
            alloc.trim().unwrap();
            let stats = alloc.stats();
            assert_eq!(
                (
                    stats.live_blocks,
                    stats.pending_bytes,
                    stats.reserved_bytes + stats.sleeping_bytes
                ),
                (0, 0, 0),
                "call {call}"
            );
            assert_eq!(device.free_bytes().unwrap(), device.capacity(), "call {call}");
            if !met_fault {
                result.unwrap();
                assert!(call > 50);
                break;
            }
        }
    }
}
