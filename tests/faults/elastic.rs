//! Resizing a buffer, sharing it with another process, and opening it to another device.

use std::os::unix::net::UnixStream;

use graphpool::{Buffer, Device, Error, HostOptions};

use crate::allocation::runs_out;
use crate::sweep::*;
use crate::{KIB, MIB};

#[test]
fn growing_and_shrinking_under_a_graph() {
    sweep(CALLS, &[AUDIT, FULL], |run| {
        let (pool, Run { alloc, main, side, .. }) = (run.alloc.private_pool(), run);
        alloc.set_limit(None);
        let mut cache = run.step(|| alloc.allocate_growable(2 * KIB, 64 * MIB, main))?;
        run.step(|| cache.fill(main, 1))?;
        run.step(|| cache.resize(5 * MIB, main))?;
        let tail = cache.view(5 * MIB - KIB..5 * MIB)?;
        let (graph, copy) = run.unharmed(|| {
            tail.fill(main, 2)?;
            let (graph, copy) = pool.capture(main, |_| run.chain(&tail))?;
            side.wait_for(main)?;
            graph.replay(side).map(|()| (graph, copy))
        })?;
        run.step(|| cache.resize(KIB, main))?;
        run.assert_holds(&copy, side, 2);
        assert!(matches!(run.unharmed(|| graph.replay(main)), Err(Error::Shrunk { .. })));

        run.set_limit(16);
        run.step(|| runs_out(cache.resize(17 * MIB, side)))?;
        run.step(|| cache.resize(5 * MIB, side))?;
        run.step(|| tail.fill(side, 3))?;
        run.step(|| graph.replay(side))?;
        run.assert_holds(&copy, side, 3);
        run.assert_holds(&cache, main, 1);
        Ok(())
    });
}

#[test]
fn sending_and_receiving() {
    sweep(CALLS, &[AUDIT, FULL], |run| {
        let Run { main, side, .. } = run;
        let ours = run.unharmed(|| run.filled(main, 3 * MIB, 1))?;
        let theirs = run.step(|| {
            let (here, there) = UnixStream::pair().unwrap();
            ours.send(main, &here).and_then(|()| Buffer::receive(side, &there))
        })?;
        drop(ours);
        run.step(|| run.alloc.trim())?;
        run.step(|| run.filled(main, 3 * MIB, 2))?;
        run.assert_holds(&theirs, side, 1);
        Ok(())
    });
}

#[test]
fn opening_to_a_peer_and_keeping_the_host_copy() {
    sweep(CALLS, &[AUDIT], |run| {
        let (peer, Run { alloc, main, .. }) = (Device::host(HostOptions::default()), run);
        let present = run.unharmed(|| run.filled(main, 3 * MIB, 1))?;
        run.step(|| alloc.enable_peer_access(&peer))?;
        let future = run.step(|| run.filled(main, 3 * MIB, 2))?;
        alloc.keep_host_copies(true);
        run.step_with(|| alloc.sleep(), || {})?;
        run.step_with(|| alloc.wake(), || {})?;
        run.assert_holds(&present, &peer.legacy_stream(), 1);
        run.assert_holds(&future, &peer.legacy_stream(), 2);
        Ok(())
    });
}
