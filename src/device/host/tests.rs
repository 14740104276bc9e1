//! The host device is only useful if it refuses what the driver refuses.

use super::*;
use crate::device::PAGE;

fn host(seed: u64) -> (Host, RawStream, Range<u64>) {
    let (host, _) = Host::new(HostOptions::default().seed(seed));
    let (stream, start) = (host.create_stream().unwrap(), host.reserve(4 * PAGE).unwrap());
    host.map(start..start + 2 * PAGE, &[]).unwrap();
    (host, stream, start..start + 1)
}

fn kind<T: std::fmt::Debug>(result: DeviceResult<T>) -> Kind {
    result.unwrap_err().kind()
}

#[test]
fn unsafe_calls_invalidate_the_captures_that_forbid_them() {
    use CaptureMode::*;
    for (capture, same_thread, caller, survives) in [
        (Global, true, Global, false),
        (Global, false, Global, false),
        (Global, false, ThreadLocal, true),
        (Global, true, Relaxed, true),
        (ThreadLocal, true, Global, false),
        (ThreadLocal, false, Global, true),
        (Relaxed, true, Global, true),
    ] {
        let (host, stream, _) = host(0);
        let call = || {
            let before = host.exchange_capture_mode(caller).unwrap();
            let allowed = host.allocate_segment(PAGE, &[]).is_ok();
            host.exchange_capture_mode(before).unwrap();
            allowed
        };
        host.begin_capture(stream, capture).unwrap();
        let allowed = if same_thread {
            call()
        } else {
            std::thread::scope(|scope| scope.spawn(call).join().unwrap())
        };
        assert_eq!((allowed, host.end_capture(stream).is_ok()), (survives, survives));
    }
}

#[test]
fn events_cannot_cross_into_or_out_of_a_capture() {
    for query in [false, true] {
        let (host, stream, _) = host(0);
        let event = host.create_event().unwrap();
        host.record_event(event, stream).unwrap();
        host.begin_capture(stream, CaptureMode::Relaxed).unwrap();
        let refused = match query {
            true => kind(host.record_event(event, stream).and_then(|()| host.query_event(event))),
            false => kind(host.wait_event(stream, event)),
        };
        assert_eq!(refused, Kind::CaptureViolation);
        assert_eq!(kind(host.end_capture(stream)), Kind::CaptureInvalidated);
    }
}

#[test]
fn the_legacy_stream_breaks_a_capture_of_a_blocking_stream() {
    let (host, _, byte) = host(0);
    host.begin_capture(RawStream::PER_THREAD, CaptureMode::Relaxed).unwrap();
    assert_eq!(host.capture_status(RawStream::LEGACY), Ok(CaptureStatus::Implicit));
    assert_eq!(kind(host.fill(RawStream::LEGACY, byte, 0)), Kind::CaptureViolation);
    assert_eq!(kind(host.end_capture(RawStream::PER_THREAD)), Kind::CaptureInvalidated);
}

#[test]
fn a_mapping_is_unmapped_whole_and_unmapped_memory_is_refused() {
    let (host, stream, Range { start, .. }) = host(0);
    assert_eq!(kind(host.unmap(start..start + PAGE)), Kind::InvalidValue);
    assert_eq!(kind(host.map(start + PAGE..start + 3 * PAGE, &[])), Kind::InvalidValue);
    assert_eq!(kind(host.unreserve(start..start + 4 * PAGE)), Kind::InvalidValue);
    assert_eq!(kind(host.fill(stream, start..start + 2 * PAGE + 1, 0)), Kind::InvalidValue);
}

#[test]
fn unmapping_under_queued_work_faults_the_device_for_good() {
    let (host, stream, byte) = host(0);
    host.fill(stream, byte.clone(), 1).unwrap();
    host.unmap(byte.start..byte.start + 2 * PAGE).unwrap();
    assert_eq!(kind(host.synchronize_stream(stream)), Kind::IllegalAddress);
    assert_eq!(kind(host.create_stream()), Kind::IllegalAddress);
}

#[test]
fn the_seed_decides_a_race_and_a_wait_removes_it() {
    let winner = |seed, wait| {
        let (host, first, byte) = host(seed);
        let (second, event) = (host.create_stream().unwrap(), host.create_event().unwrap());
        host.fill(first, byte.clone(), 1).unwrap();
        host.record_event(event, first).unwrap();
        if wait {
            host.wait_event(second, event).unwrap();
        }
        host.fill(second, byte.clone(), 2).unwrap();
        host.synchronize_stream(second).unwrap();
        let mut found = [0];
        host.download(first, &mut found, byte.start).unwrap();
        found[0]
    };
    let winners = |wait| (0..64).map(|seed| winner(seed, wait)).collect::<Vec<_>>();
    assert!(winners(false).contains(&1) && winners(false).contains(&2));
    assert_eq!(winners(false), winners(false));
    assert_eq!(winners(true), [2; 64]);
}
