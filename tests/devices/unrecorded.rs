//! Programs written for PyTorch's allocator, which use memory on streams that we never hear of.

use graphpool::raw::{self, Pins, Scope};
use graphpool::{CaptureMode, Stream};

use crate::rig::*;

const LARGE: usize = 64 * MIB;

/// Frees a block of 7s while a stream that has never allocated is still to copy from it, into `result`.
fn free_under_unseen_work(rig: &Rig, result: u64) -> Rig {
    raw::expect_unrecorded_uses(&rig.alloc);
    let unseen = rig.with_new_stream();
    let source = rig.filled(LARGE, 7);
    rig.stream.synchronize().unwrap();
    unseen.stall(&unseen.stream);
    unseen.copy_bytes(result, source.address() + 32 * MIB as u64, KIB);
    unseen
}

fn use_and_wait(rig: &Rig, stream: &Stream) {
    rig.filled_on(stream, LARGE, 0xEE);
    stream.synchronize().unwrap();
}

suite! {
    fn a_trim_waits_for_a_stream_that_has_never_allocated(rig: &Rig) {
        let result = rig.buffer(KIB);
        let unseen = free_under_unseen_work(rig, result.address());
        assert_eq!(rig.trimmed(), 2 * MIB);
        assert_holds(&result, &unseen.stream, 7);
    }

    fn a_third_stream_does_not_get_what_an_unseen_one_is_using(rig: &Rig) {
        let result = rig.buffer(KIB);
        let unseen = free_under_unseen_work(rig, result.address());
        let _theirs = rig.filled_on(&rig.new_stream(), LARGE, 0xEE);
        assert_eq!(rig.reserved(), 2 * LARGE + 2 * MIB);
        assert_holds(&result, &unseen.stream, 7);
    }

    fn a_sleep_waits_for_an_unseen_stream(rig: &Rig) {
        let result = rig.buffer(KIB);
        let unseen = free_under_unseen_work(rig, result.address());
        rig.alloc.sleep().unwrap();
        rig.alloc.wake().unwrap();
        assert_holds(&result, &unseen.stream, 7);
    }

    fn streams_that_take_turns_share_one_cache(rig: &Rig) {
        raw::expect_unrecorded_uses(&rig.alloc);
        let streams = [(); 8].map(|()| rig.new_stream());
        for stream in streams.iter().cycle().take(24) {
            use_and_wait(rig, stream);
        }
        assert_eq!(rig.reserved(), LARGE);
    }

    fn a_block_that_has_changed_streams_waits_for_unseen_ones(rig: &Rig) {
        raw::expect_unrecorded_uses(&rig.alloc);
        let (unseen, second) = (rig.with_new_stream(), rig.new_stream());
        let (result, source) = (rig.buffer(KIB), rig.filled(KIB, 7));
        use_and_wait(rig, &rig.stream);
        use_and_wait(rig, &second);
        unseen.stall(&unseen.stream);
        unseen.copy_unrecorded(&result, &source);
        drop(source);
        // More than a page of these, so that one would get those bytes if they were free.
        let _later: Vec<_> = (0..2100).map(|_| rig.filled_on(&second, KIB, 0xEE)).collect();
        second.synchronize().unwrap();
        assert_holds(&result, &unseen.stream, 7);
    }

    fn a_kernel_may_be_launched_just_after_its_block_is_freed(rig: &Rig) {
        raw::expect_unrecorded_uses(&rig.alloc);
        let result = rig.buffer(KIB);
        let freed = rig.filled(LARGE, 7).address();
        rig.stream.synchronize().unwrap();
        on_another_thread(|| use_and_wait(rig, &rig.new_stream()));
        rig.copy_bytes(result.address(), freed, KIB);
        assert_holds(&result, &rig.stream, 7);
    }

    fn pins_keep_what_the_graph_reads_and_nothing_else(rig: &Rig) {
        let pool = rig.alloc.private_pool();
        let (early, late) = (rig.filled(LARGE, 7), rig.filled(LARGE, 8));
        let (unused, results) = (rig.buffer(LARGE), [rig.buffer(KIB), rig.buffer(KIB)]);
        let scope = Scope::open(&pool, |stream| stream.is_capturing().unwrap()).unwrap();
        rig.stream.begin_capture(CaptureMode::ThreadLocal).unwrap();
        let pins = Pins::begin(&pool, &rig.stream, "step").unwrap();
        rig.copy_bytes(results[0].address(), early.address(), KIB);
        rig.copy_bytes(results[1].address(), late.address(), KIB);
        drop((early, unused));
        pins.audit(&rig.stream).unwrap();
        let graph = rig.stream.end_capture().unwrap();
        drop((scope, late));

        assert_eq!(rig.trimmed(), 2 * LARGE + 2 * MIB);
        rig.filled(2 * LARGE, 0xEE);
        // SAFETY: the pins keep all that the graph uses.
        unsafe { graph.launch(&rig.stream) }.unwrap();
        assert_holds(&results[0], &rig.stream, 7);
        assert_holds(&results[1], &rig.stream, 8);
        drop((graph, pins));
        assert_eq!(rig.trimmed(), 2 * MIB);
    }

    fn a_capture_with_pins_grows_in_few_steps_and_leaves_little_over(rig: &Rig) {
        let grow = |has_pins: bool| {
            let pool = rig.alloc.private_pool();
            let _scope = Scope::open(&pool, |_| true).unwrap();
            rig.stream.begin_capture(CaptureMode::ThreadLocal).unwrap();
            let _pins = has_pins.then(|| Pins::begin(&pool, &rig.stream, "step").unwrap());
            let (mut blocks, mut sizes) = (Vec::new(), Vec::new());
            for live in (4..=400).step_by(4) {
                blocks.push(rig.buffer(4 * MIB));
                let reserved = pool.stats().reserved_bytes >> 20;
                assert!(reserved - live < (live / 4).min(20), "{reserved} MiB for {live}");
                sizes.push(reserved);
            }
            rig.stream.end_capture().unwrap();
            sizes.dedup();
            sizes.len()
        };
        assert_eq!(grow(false), 100);
        // A smaller device has smaller chunks.
        assert!(grow(true) < 40 || rig.alloc.device().capacity() < 20 << 30);
    }

    fn what_another_thread_frees_during_a_capture_is_reused_before_a_failure(rig: &Rig) {
        raw::expect_unrecorded_uses(&rig.alloc);
        let (pool, capturing) = (rig.alloc.private_pool(), rig.new_stream());
        let (theirs, ours) = (rig.buffer(LARGE), rig.buffer(LARGE));
        rig.alloc.set_limit(Some(rig.reserved() as u64));
        let _scope = Scope::open(&pool, |stream| stream.is_capturing().unwrap()).unwrap();
        capturing.begin_capture(CaptureMode::ThreadLocal).unwrap();
        let _pins = Pins::begin(&pool, &capturing, "step").unwrap();
        drop(ours);
        on_another_thread(|| {
            drop(theirs);
            let _replacement = rig.buffer(LARGE);
            assert!(rig.alloc.allocate(LARGE, &rig.stream).is_err());
        });
        capturing.end_capture().unwrap();
    }

    fn neither_growth_nor_a_trim_harms_a_capture_in_a_scope(rig: &Rig) {
        raw::expect_unrecorded_uses(&rig.alloc);
        let (pool, capturing) = (rig.alloc.private_pool(), rig.new_stream());
        use_and_wait(rig, &rig.stream);
        let _scope = Scope::open(&pool, |stream| stream.is_capturing().unwrap()).unwrap();
        capturing.begin_capture(CaptureMode::Global).unwrap();
        rig.alloc.allocate(LARGE, &rig.new_stream()).unwrap();
        assert_eq!(rig.trimmed(), 0);
        capturing.end_capture().unwrap();
    }
}
