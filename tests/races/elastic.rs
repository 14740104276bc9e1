//! Resizes and shares, against work that has not seen them begin.

use std::os::unix::net::UnixStream;

use graphpool::{Buffer, Checks, Error, GrowableBuffer, Result};

use crate::rig::*;

const PAGE: usize = 2 << 20;

/// A buffer, and a view of its second page that holds ones.
fn two_pages(rig: &Rig) -> (GrowableBuffer, Buffer) {
    let cache = rig.alloc.allocate_growable(PAGE + BYTES, 4 * PAGE, &rig.main).unwrap();
    let tail = cache.view(PAGE..PAGE + BYTES).unwrap();
    tail.fill(&rig.main, 1).and_then(|()| rig.main.synchronize()).unwrap();
    (cache, tail)
}

#[track_caller]
fn outcome<T: std::fmt::Debug>(result: &Result<T>) -> &'static str {
    match result {
        Ok(_) => "done",
        Err(Error::Shrunk { .. } | Error::Asleep { .. } | Error::CannotShrink { .. }) => "refused",
        Err(error) => panic!("{error}"),
    }
}

#[test]
fn a_shrink_against_a_replay_or_a_copy() {
    race(&["refused", "done"], |rig, number| {
        let ((mut cache, tail), result) = (two_pages(&rig), rig.filled(&rig.side, 0));
        let copy = |stream| result.copy_from(stream, &tail);
        let (graph, ()) = rig
            .alloc
            .private_pool()
            .capture_with(&rig.main, options(), |_| copy(&rig.main))
            .unwrap();
        let shrinker = rig.spawn(move |rig| cache.resize(1, &rig.main).unwrap());
        let used = if number.is_multiple_of(2) { graph.replay(&rig.side) } else { copy(&rig.side) };
        shrinker.join().unwrap();
        assert_holds(&result, &rig.side, used.is_ok().into());
        outcome(&used)
    });
}

/// At the full level a resize also queues kernels, and `verify` queues others on the same guard.
#[test]
fn a_resize_against_a_sleep() {
    race(&["refused", "done"], |rig, number| {
        rig.alloc.set_checks(if number % 4 < 2 { Checks::Full } else { Checks::Audit });
        let (mut cache, _) = two_pages(&rig);
        let head = cache.view(0..BYTES).unwrap();
        head.fill(&rig.main, 1).unwrap();
        let sleeper = rig.spawn(|rig| rig.alloc.verify().and_then(|()| rig.alloc.sleep()).unwrap());
        let resized =
            cache.resize(if number.is_multiple_of(2) { BYTES } else { 2 * PAGE + 1 }, &rig.side);
        sleeper.join().unwrap();
        assert_eq!(rig.alloc.stats().reserved_bytes, 0);
        rig.alloc.wake().and_then(|()| rig.alloc.verify()).unwrap();
        rig.alloc.validate().unwrap();
        assert_holds(&head, &rig.main, 1);
        outcome(&resized)
    });
}

#[test]
fn a_send_against_a_sleep_or_a_shrink() {
    race(&["refused", "done"], |rig, number| {
        let ((mut cache, tail), (here, there)) = (two_pages(&rig), UnixStream::pair().unwrap());
        let rival = rig.spawn(move |rig| match number % 2 {
            0 => outcome(&rig.alloc.sleep()),
            _ => outcome(&cache.resize(1, &rig.main)),
        });
        let sent = tail.send(&rig.side, &here);
        let rival = rival.join().unwrap();
        if sent.is_ok() {
            assert_eq!(rival == "done", number % 2 == 0);
            let theirs = Buffer::receive(&rig.side, &there).unwrap();
            theirs.fill(&rig.side, 2).unwrap();
            drop(theirs);
            rig.alloc.wake().unwrap();
            assert_holds(&tail, &rig.side, 2);
        }
        outcome(&sent)
    });
}

#[test]
fn a_new_peer_against_a_growth() {
    race(&["done"], |rig, _| {
        let peer = graphpool::Device::host(graphpool::HostOptions::default());
        let grower = rig.spawn(|rig| rig.filled(&rig.main, 1));
        rig.alloc.enable_peer_access(&peer).unwrap();
        let block = grower.join().unwrap();
        rig.main.synchronize().unwrap();
        assert_holds(&block, &peer.legacy_stream(), 1);
        "done"
    });
}
