//! Lanes that pass between streams, and streams that end, while other threads use them.

use crate::rig::*;

const LARGE: usize = 16 << 20;

#[test]
fn a_lane_passes_while_its_stream_frees_a_block_that_it_still_reads() {
    race(&["kept", "passed"], |rig, _| {
        let (source, spare) = (rig.filled(&rig.main, 1), rig.filled(&rig.main, 1));
        let cached = rig.alloc.allocate(LARGE, &rig.main).unwrap().address();
        rig.main.synchronize().unwrap();
        let taker = rig.spawn(move |rig| {
            let large = rig.alloc.allocate(LARGE, &rig.side).unwrap();
            let small = [(); 3].map(|()| rig.filled(&rig.side, 2));
            small.iter().for_each(|block| assert_holds(block, &rig.side, 2));
            large.address() == cached
        });
        let copies = [source, spare].map(|source| rig.copy_unrecorded(&source).unwrap());
        let has_passed = taker.join().unwrap();
        copies.iter().for_each(|copy| assert_holds(copy, &rig.main, 1));
        if has_passed { "passed" } else { "kept" }
    });
}

#[test]
fn a_stream_is_dropped_while_another_thread_waits_for_it() {
    race(&["done"], |rig, _| {
        let (source, copy) = (rig.filled(&rig.main, 1), rig.filled(&rig.main, 0));
        rig.main.synchronize().unwrap();
        let request = rig.alloc.device().new_stream().unwrap();
        copy.copy_from(&request, &source).unwrap();
        rig.side.wait_for(&request).unwrap();
        let dropper = rig.spawn(move |rig| {
            drop(request);
            rig.alloc.device().new_stream().unwrap();
        });
        drop(source);
        rig.alloc.trim().unwrap();
        assert_holds(&rig.filled(&rig.main, 2), &rig.main, 2);
        dropper.join().unwrap();
        assert_holds(&copy, &rig.side, 1);
        "done"
    });
}

#[test]
fn threads_take_the_bias_of_one_lanes_lock_from_each_other() {
    race(&["done"], |rig, _| {
        let threads = [1, 2, 3].map(|tag| {
            rig.spawn(move |rig| {
                let blocks = [(); 3].map(|()| rig.filled(&rig.main, tag));
                blocks.iter().for_each(|block| assert_holds(block, &rig.main, tag));
            })
        });
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        "done"
    });
}
