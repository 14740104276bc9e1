//! Every mistake is a typed error that changes nothing.

use graphpool::{AddressProblem, Allocator, Device, Error, HostOptions, Result, raw};

use crate::rig::*;

/// The error of `mistake`, which must leave the statistics as they were.
#[track_caller]
fn refused<T: std::fmt::Debug>(rig: &Rig, mistake: impl FnOnce() -> Result<T>) -> Error {
    let before = rig.alloc.stats();
    let error = mistake().unwrap_err();
    assert_eq!(rig.alloc.stats(), before);
    error
}

suite! {
    fn a_bad_address_is_told_apart_by_what_is_there(rig: &Rig) {
        let buffer = rig.buffer(KIB);
        let [live, freed] = [(); 2].map(|()| raw::allocate(&rig.alloc, KIB, &rig.stream).unwrap());
        raw::free(freed).unwrap();
        for (address, expected) in [
            (freed, AddressProblem::NotLive),
            (live + 512, AddressProblem::Interior),
            (buffer.address(), AddressProblem::OwnedByBuffer),
            (4096, AddressProblem::Unknown),
            (u64::MAX, AddressProblem::Unknown),
        ] {
            for error in [refused(rig, || raw::free(address)), refused(rig, || raw::record_stream(address, &rig.stream))] {
                assert!(matches!(error, Error::BadAddress { problem, .. } if problem == expected), "{error}");
            }
        }
        raw::free(live).unwrap();
    }

    fn a_pending_block_cannot_be_freed_again(rig: &Rig) {
        let address = raw::allocate(&rig.alloc, KIB, &rig.stream).unwrap();
        raw::free_on(address, &rig.new_stream()).unwrap();
        let error = refused(rig, || raw::free(address));
        assert!(matches!(error, Error::BadAddress { problem: AddressProblem::NotLive, .. }));
    }

    fn absurd_sizes_are_refused(rig: &Rig) {
        drop(rig.buffer(4 * MIB));
        for bytes in [usize::MAX, usize::MAX - 511, 1 << 60, (1 << 48) + 1] {
            assert!(matches!(refused(rig, || rig.alloc.allocate(bytes, &rig.stream)), Error::AbsurdSize { .. }));
        }
        // More than the device has is hopeless, so the cache is not given up for it.
        out_of_memory(rig.alloc.allocate(1 << 48, &rig.stream));
        assert_eq!(rig.reserved(), 4 * MIB);
    }

    fn a_stream_of_another_device_is_refused_everywhere(rig: &Rig) {
        let foreign = Device::host(HostOptions::default()).new_stream().unwrap();
        let (graph, output) = rig.pool.capture(&rig.stream, |_| Ok(rig.filled(KIB, 1))).unwrap();
        let address = raw::allocate(&rig.alloc, KIB, &rig.stream).unwrap();
        for error in [
            refused(rig, || rig.alloc.allocate(KIB, &foreign)),
            refused(rig, || raw::free_on(address, &foreign)),
            refused(rig, || output.fill(&foreign, 0)),
            refused(rig, || rig.pool.capture(&foreign, |_| Ok(()))),
            refused(rig, || rig.pool.attach(&foreign)),
            refused(rig, || graph.replay(&foreign)),
            refused(rig, || rig.stream.wait_for(&foreign)),
        ] {
            assert!(matches!(error, Error::ForeignDevice), "{error}");
        }
        raw::free(address).unwrap();
    }

    fn another_allocator_cannot_allocate_in_a_capture(rig: &Rig) {
        let other = Allocator::new(&rig.device);
        rig.pool.capture(&rig.stream, |_| {
            assert!(matches!(other.allocate(KIB, &rig.stream), Err(Error::ForeignPool { .. })));
            Ok(())
        }).unwrap();
        assert_eq!(other.stats(), Default::default());
    }

    fn the_legacy_stream_cannot_be_captured(rig: &Rig) {
        let legacy = rig.device.legacy_stream();
        assert!(matches!(refused(rig, || rig.pool.capture(&legacy, |_| Ok(()))), Error::LegacyStreamCapture));
        assert_holds(&rig.filled_on(&legacy, KIB, 1), &legacy, 1);
    }

    fn mistakes_inside_a_capture_leave_it_intact(rig: &Rig) {
        let (other_pool, other_stream) = (rig.alloc.private_pool(), rig.new_stream());
        let (earlier, ()) = other_pool.capture(&rig.stream, |_| Ok(())).unwrap();
        let (graph, output) = rig.pool.capture(&rig.stream, |_| {
            let output = rig.filled(4, 1);
            assert!(matches!(refused(rig, || rig.pool.capture(&other_stream, |_| Ok(()))), Error::PoolBusy { .. }));
            assert!(matches!(refused(rig, || other_pool.attach(&rig.stream)), Error::PoolBusy { .. }));
            for error in [
                refused(rig, || other_pool.capture(&rig.stream, |_| Ok(()))),
                refused(rig, || earlier.replay(&rig.stream)),
                refused(rig, || rig.stream.synchronize()),
                refused(rig, || rig.stream.end_capture()),
                refused(rig, || output.read::<u8>(&rig.stream)),
                refused(rig, || output.write(&rig.stream, &[0u32])),
            ] {
                assert!(matches!(error, Error::Capturing { .. }), "{error}");
            }
            Ok(output)
        }).unwrap();
        graph.replay(&rig.stream).unwrap();
        assert_holds(&output, &rig.stream, 1);
    }

    fn attaching_needs_a_capture(rig: &Rig) {
        assert!(matches!(refused(rig, || rig.pool.attach(&rig.stream)), Error::NotCapturing));
        assert!(matches!(refused(rig, || rig.stream.end_capture()), Error::NotCapturing));
    }

    fn copies_must_fit(rig: &Rig) {
        let (six, eight) = (rig.filled(6, 1), rig.buffer(8));
        assert!(matches!(six.copy_from(&rig.stream, &eight), Err(Error::SizeMismatch { .. })));
        assert!(matches!(six.write(&rig.stream, &[0u64]), Err(Error::SizeMismatch { .. })));
        assert!(matches!(six.read::<u32>(&rig.stream), Err(Error::SizeMismatch { .. })));
        assert!(matches!(six.view(4..7), Err(Error::OutOfBounds { .. })));
        assert_holds(&six, &rig.stream, 1);
    }
}
