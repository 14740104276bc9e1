//! What other devices and libraries see of an allocator's mappings.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use graphpool::{
    Allocator, Backing, Buffer, Checks, Device, DeviceErrorKind, Error, HostOptions, PoolOptions,
};

use crate::registry::Registry;
use crate::rig::*;

fn with_peer(body: impl FnOnce(&Rig)) {
    Rig::run(Device::host(HostOptions::default()), body);
}

/// Whether a kernel on `peer` can read `span`. If it cannot, that ends the device, as it would a GPU.
fn kernel_can_read(peer: &Rig, span: Range<u64>, byte: u8) -> bool {
    let copy = peer.buffer((span.end - span.start) as usize);
    peer.copy_bytes(copy.address(), span.start, copy.len());
    copy.read::<u8>(&peer.stream).is_ok_and(|bytes| bytes.iter().all(|&found| found == byte))
}

suite! {
    fn an_observer_hears_of_every_mapping_while_it_has_pages(rig: &Rig) {
        let earlier = rig.filled(40 * MIB, 1);
        let registry = Registry::of(&rig.alloc);
        let agrees = || registry.assert_agrees_with(&rig.alloc);
        agrees();
        let segments = rig.alloc.private_pool_with(PoolOptions::default().backing(Backing::Segments));
        let captured = [&rig.pool, &segments].map(|pool| pool.capture(&rig.stream, |_| Ok(rig.filled(3 * MIB, 2))).unwrap());
        agrees();
        rig.alloc.sleep().unwrap();
        agrees();
        rig.alloc.wake().unwrap();
        agrees();
        drop((earlier, captured));
        assert_eq!(rig.trimmed(), 0);
        agrees();

        let (sender, heard) = std::sync::mpsc::channel();
        drop(rig.alloc.on_map_event(move |_| sender.send(()).unwrap()));
        let _unheard = rig.buffer(KIB);
        assert!(heard.recv().is_err());
    }

    fn an_observer_can_look_but_cannot_deadlock(rig: &Rig) {
        let (alloc, stream, pool) = (rig.alloc.clone(), rig.new_stream(), rig.pool.clone());
        let (sender, seen) = std::sync::mpsc::channel();
        let _observer = rig.alloc.on_map_event(move |_| {
            let results = [alloc.allocate(MIB, &stream).map(drop), alloc.trim().map(drop), pool.trim().map(drop), alloc.sleep().map(drop), alloc.verify()];
            let is_refused = results.iter().all(|result| matches!(result, Err(Error::InObserver)));
            drop(Allocator::new(alloc.device()));
            sender.send((is_refused, alloc.snapshot().segments.len())).unwrap();
            std::panic::resume_unwind(Box::new(()));
        });
        drop(rig.buffer(KIB));
        assert_eq!(rig.trimmed(), 0);
        assert!(seen.try_iter().eq([(true, 1), (true, 1)]));
    }

    fn observers_of_two_allocators_can_look_at_each_other(rig: &Rig) {
        let both = [rig.alloc.clone(), Allocator::new(&rig.device)];
        let (sender, looks) = std::sync::mpsc::channel();
        let _observers = both.clone().map(|alloc| {
            let (both, sender) = (both.clone(), sender.clone());
            alloc.on_map_event(move |_| sender.send(both.each_ref().map(Allocator::snapshot).len()).unwrap())
        });
        std::thread::scope(|scope| {
            for alloc in &both {
                scope.spawn(|| (0..50).for_each(|_| _ = alloc.allocate(KIB, &rig.stream).map(drop).and_then(|()| alloc.trim()).unwrap()));
            }
        });
        assert_eq!(looks.try_iter().count(), 200);
    }

    fn no_thread_uses_new_pages_before_the_observers_have_returned(rig: &Rig) {
        let (began, has_begun) = std::sync::mpsc::channel();
        let is_registered = Arc::new(AtomicBool::new(false));
        let flag = is_registered.clone();
        let _observer = rig.alloc.on_map_event(move |event| {
            let is_mapped = matches!(event, graphpool::MapEvent::Mapped(_));
            if is_mapped {
                _ = began.send(());
                std::thread::sleep(std::time::Duration::from_millis(50));
            }
            flag.store(is_mapped, Relaxed);
        });
        let block = std::thread::scope(|scope| {
            scope.spawn(|| rig.buffer(KIB));
            has_begun.recv().unwrap();
            let block = rig.buffer(KIB);
            assert!(is_registered.load(Relaxed));
            block
        });
        rig.alloc.sleep().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| rig.alloc.wake().unwrap());
            eventually("the wake ends", || block.fill(&rig.stream, 1).is_ok());
            assert!(is_registered.load(Relaxed));
        });
    }

    fn a_device_is_its_own_peer_and_a_gpu_is_no_hosts(rig: &Rig) {
        let block = rig.filled(KIB, 7);
        rig.alloc.enable_peer_access(&rig.device).unwrap();
        let result = rig.alloc.enable_peer_access(&Device::host(HostOptions::default()));
        match result {
            Err(Error::Device(error)) => assert!(error.kind() == DeviceErrorKind::Unsupported && !rig.device.is_host()),
            result => assert!(result.is_ok() && rig.device.is_host()),
        }
        assert_holds(&rig.copy_on(&rig.stream, &block), &rig.stream, 7);
    }

    #[host_only = "it needs two devices"]
    fn work_on_a_device_that_is_no_peer_faults(rig: &Rig) {
        let block = rig.filled(KIB, 7);
        with_peer(|peer| {
            rig.alloc.enable_peer_access(&peer.device).unwrap();
            let stranger = Device::host(HostOptions::default());
            let stream = stranger.new_stream().unwrap();
            assert!(matches!(block.address_on(&stream), Err(Error::ForeignDevice)));
            let read = graphpool::Kernel::load(&stranger, "", "read", |memory, words| memory.read::<u8>(words[0], 1).map(drop)).unwrap();
            // SAFETY: the kernel takes one word.
            unsafe { read.launch(&stream, 1, &[block.address()]) }.unwrap();
            assert!(matches!(stream.synchronize(), Err(Error::Device(error)) if error.kind() == DeviceErrorKind::IllegalAddress));
            assert!(matches!(peer.buffer(KIB).address_on(&rig.stream), Err(Error::ForeignDevice)), "access is one way");
        });
    }

    #[host_only = "it needs two devices"]
    fn a_peer_reaches_present_and_future_chunks_and_those_of_a_wake(rig: &Rig) {
        let segments = rig.alloc.private_pool_with(PoolOptions::default().backing(Backing::Segments));
        let output = |pool: &graphpool::Pool| {
            let (graph, output) = pool.capture(&rig.stream, |_| Ok(rig.filled(2 * MIB, 7))).unwrap();
            graph.replay(&rig.stream).map(|()| output).unwrap()
        };
        let one_of_each = || [rig.filled(2 * MIB, 7), output(&rig.pool), output(&segments)];
        let present = one_of_each();
        with_peer(|peer| {
            rig.alloc.enable_peer_access(&peer.device).unwrap();
            let future = one_of_each();
            let is_readable = |block: &Buffer| kernel_can_read(peer, span(&block.view(MIB..MIB + KIB).unwrap()), 7);
            for _ in 0..2 {
                rig.stream.synchronize().unwrap();
                assert!(present.iter().chain(&future).all(is_readable));
                rig.alloc.sleep().and_then(|_| rig.alloc.wake()).unwrap();
            }
        });
    }

    /// The default streams of two devices have the same handles, and must not be taken for each other.
    #[host_only = "it needs two devices"]
    fn a_free_or_a_sleep_waits_for_a_peers_stream(rig: &Rig) {
        with_peer(|peer| {
            rig.alloc.enable_peer_access(&peer.device).unwrap();
            let kinds = [|device: &Device| device.new_stream().unwrap(), Device::legacy_stream, Device::per_thread_stream];
            for (checks, stream_of) in [Checks::Audit, Checks::Full].into_iter().flat_map(|checks| kinds.map(|kind| (checks, kind))) {
                rig.alloc.set_checks(checks);
                let (ours, theirs) = (stream_of(&rig.device), stream_of(&peer.device));
                let [freed, asleep] = [(); 2].map(|()| rig.alloc.allocate(KIB, &ours).unwrap());
                [&freed, &asleep].iter().for_each(|block| block.fill(&theirs, 7).unwrap());
                let copy = peer.copy_on(&theirs, &freed);
                drop(freed);
                assert_holds(&rig.filled_on(&ours, KIB, 1), &ours, 1);
                rig.alloc.sleep().unwrap();
                assert!(matches!(copy.copy_from(&theirs, &asleep), Err(Error::Asleep { .. })));
                rig.alloc.wake().unwrap();
                assert_holds(&copy, &theirs, 7);
                assert_holds(&asleep, &ours, 7);
            }
        });
    }

    #[host_only = "it needs two devices"]
    fn a_peer_can_neither_capture_a_buffer_nor_use_an_output(rig: &Rig) {
        let block = rig.filled(KIB, 7);
        let (graph, output) = rig.pool.capture(&rig.stream, |_| Ok(rig.filled(KIB, 1))).unwrap();
        graph.replay(&rig.stream).unwrap();
        with_peer(|peer| {
            rig.alloc.enable_peer_access(&peer.device).unwrap();
            assert!(matches!(output.read::<u8>(&peer.stream), Err(Error::ForeignDevice)));
            let captured = peer.pool.capture(&peer.stream, |_| block.fill(&peer.stream, 0));
            assert!(matches!(captured, Err(Error::Capturing { .. })));
        });
    }
}
