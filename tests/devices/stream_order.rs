//! When freed bytes may be used again.

use graphpool::raw;

use crate::rig::*;

suite! {
    fn a_block_is_reused_at_once_on_its_own_stream(rig: &Rig) {
        let first = rig.buffer(4 * MIB);
        rig.stall(&rig.stream);
        first.fill(&rig.stream, 1).unwrap();
        let address = first.address();
        drop(first);
        assert_eq!(rig.buffer(4 * MIB).address(), address);
    }

    fn a_block_waits_for_every_stream_that_used_it(rig: &Rig) {
        let (reader, source) = (rig.new_stream(), rig.filled(4 * MIB, 1));
        let copy = rig.alloc.allocate(4 * MIB, &reader).unwrap();
        reader.wait_for(&rig.stream).unwrap();
        rig.stall(&reader);
        copy.copy_from(&reader, &source).unwrap();
        let freed = span(&source);
        drop(source);
        assert_eq!(rig.alloc.stats().pending_bytes, 4 * MIB as u64);

        let early = rig.filled(4 * MIB, 2);
        assert!(!overlap(&span(&early), &freed));
        rig.stream.synchronize().unwrap();
        assert_holds(&copy, &reader, 1);
        assert_eq!(span(&rig.buffer(4 * MIB)), freed);
        assert_eq!(rig.alloc.stats().pending_bytes, 0);
    }

    fn the_freeing_stream_and_recorded_streams_count_as_users(rig: &Rig) {
        let other = rig.new_stream();
        let [a, b] = [(); 2].map(|()| raw::allocate(&rig.alloc, 2 * MIB, &rig.stream).unwrap());
        rig.stall(&other);
        raw::free_on(a, &other).unwrap();
        raw::record_stream(b, &other).unwrap();
        raw::free(b).unwrap();
        let early = rig.buffer(2 * MIB);
        assert!(![a, b].contains(&early.address()));
        other.synchronize().unwrap();
        assert_eq!(rig.buffer(4 * MIB).address(), a);
    }

    fn memory_follows_the_work_from_an_idle_stream(rig: &Rig) {
        // A GPU can miss the brief wait for an event even when idle, and then the pool just grows.
        eventually("an idle stream yields", || {
            rig.alloc.trim().unwrap();
            drop(rig.filled(64 * MIB, 1));
            rig.stream.synchronize().unwrap();
            drop(rig.filled_on(&rig.new_stream(), 64 * MIB, 2));
            rig.reserved() == 64 * MIB
        });
    }

    fn memory_stays_with_a_busy_stream(rig: &Rig) {
        let (source, copy) = (rig.filled(8 * MIB, 1), rig.buffer(8 * MIB));
        rig.stall(&rig.stream);
        copy.copy_from(&rig.stream, &source).unwrap();
        drop(source);
        drop(rig.filled_on(&rig.new_stream(), 8 * MIB, 2));
        assert_eq!(rig.reserved(), 24 * MIB);
        assert_holds(&copy, &rig.stream, 1);
    }

    fn short_lived_streams_do_not_pile_up_memory(rig: &Rig) {
        for _ in 0..200 {
            let stream = rig.new_stream();
            drop(rig.filled_on(&stream, 2 * MIB, 1));
            stream.synchronize().unwrap();
        }
        assert!(rig.alloc.stats().peak_reserved_bytes <= 10 * MIB as u64);
    }

    fn trim_waits_for_work_on_freed_blocks(rig: &Rig) {
        let (source, copy) = (rig.filled(8 * MIB, 1), rig.buffer(8 * MIB));
        rig.stall(&rig.stream);
        copy.copy_from(&rig.stream, &source).unwrap();
        drop(source);
        assert_eq!(rig.trimmed(), 8 * MIB);
        assert_holds(&copy, &rig.stream, 1);
    }

    fn the_per_thread_stream_is_another_stream_on_each_thread(rig: &Rig) {
        let stream = rig.device.per_thread_stream();
        let (source, copy) = on_another_thread(|| {
            let (source, copy) = (rig.filled_on(&stream, 4 * MIB, 1), rig.alloc.allocate(4 * MIB, &stream).unwrap());
            rig.stall(&stream);
            copy.copy_from(&stream, &source).unwrap();
            (source, copy)
        });
        // That thread has gone, and its work may not have run.
        drop(source);
        drop(rig.filled_on(&stream, 4 * MIB, 2));
        stream.synchronize().unwrap();
        assert_eq!(rig.trimmed(), 4 * MIB);
        assert_holds(&copy, &rig.device.legacy_stream(), 1);
    }

    fn a_buffer_can_be_dropped_as_its_thread_exits(rig: &Rig) {
        thread_local!(static HELD: std::cell::Cell<Option<graphpool::Buffer>> = const { std::cell::Cell::new(None) });
        on_another_thread(|| HELD.set(Some(rig.filled_on(&rig.device.per_thread_stream(), KIB, 1))));
        eventually("the thread's buffer is freed", || rig.alloc.stats().frees == 1);
    }
}
