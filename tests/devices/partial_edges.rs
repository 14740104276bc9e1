//! Reuse across edges that let a node begin before the one that it depends on has finished.

use cudarc::driver::{result, sys};
use graphpool::{Checks, Stream};

use crate::raw_driver::{idle_kernel, launch};
use crate::rig::*;

/// Queues a kernel that is given an address on the rig's stream, and has a fork wait only for its start.
type Overlap<'a> = Box<dyn Fn(u64, &Stream) + 'a>;

/// Each way in which the device can make such an edge.
fn overlaps(rig: &Rig) -> Vec<Overlap<'_>> {
    if let Some(control) = rig.device.host_control() {
        return vec![Box::new(move |address, fork| {
            rig.launch_idle([address, 0]);
            control.wait_for_start(fork, &rig.stream).unwrap();
        })];
    }
    let kernel = idle_kernel(c"word");
    let with_event = |id: u64, after_event: u64| -> Overlap<'_> {
        let event = result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING).unwrap();
        Box::new(move |address, fork| {
            let attribute = [id, event as u64, after_event, 0, 0, 0, 0, 0, 0];
            launch(&rig.stream, kernel, &address.to_ne_bytes(), &[attribute]);
            // SAFETY: both handles are live.
            unsafe { sys::cuStreamWaitEvent(fork.cu_stream().unwrap(), event, 0) }
                .result()
                .unwrap();
        })
    };
    // A launch-completion event, and a programmatic event that fires as the blocks start.
    vec![with_event(12, 0), with_event(7, 1 << 32)]
}

suite! {
    fn a_block_is_not_reused_until_its_last_kernel_has_finished(rig: &Rig) {
        let fork = rig.new_stream();
        for start_beside in overlaps(rig) {
            // With no node the edge is in the fork's frontier, and with one it is among that node's.
            for nodes_on_fork in 0..3 {
                rig.alloc.private_pool().capture(&rig.stream, |_| {
                    fork.wait_for(&rig.stream)?;
                    let _introduction = rig.alloc.allocate(KIB, &fork)?;
                    let scratch = rig.filled(2 * MIB, 1);
                    let freed = span(&scratch);
                    start_beside(scratch.address(), &fork);
                    drop(scratch);
                    (0..nodes_on_fork).for_each(|_| rig.spin(&fork, 1));

                    let early = rig.filled_on(&fork, 2 * MIB, 2);
                    assert!(!overlap(&span(&early), &freed), "after {nodes_on_fork} nodes");
                    fork.wait_for(&rig.stream)?;
                    assert_eq!(span(&rig.filled_on(&fork, 2 * MIB, 3)), freed);
                    rig.stream.wait_for(&fork)
                }).unwrap();
            }
        }
    }

    fn what_had_finished_before_the_overlapped_kernel_is_reused(rig: &Rig) {
        let fork = rig.new_stream();
        for start_beside in overlaps(rig) {
            rig.alloc.private_pool().capture(&rig.stream, |_| {
                fork.wait_for(&rig.stream)?;
                let _introduction = rig.alloc.allocate(KIB, &fork)?;
                let freed = span(&rig.filled(2 * MIB, 1));
                start_beside(0, &fork);
                rig.spin(&fork, 1);
                assert_eq!(span(&rig.filled_on(&fork, 2 * MIB, 2)), freed);
                rig.stream.wait_for(&fork)
            }).unwrap();
        }
    }

    #[host_only = "only the host device can overlap a copy, and try many orders"]
    fn a_replay_reads_the_right_bytes_however_many_kernels_overlap(rig: &Rig) {
        let control = rig.device.host_control().unwrap();
        let fork = rig.new_stream();
        for checks in [Checks::Audit, Checks::Full] {
            rig.alloc.set_checks(checks);
            let (graph, copies) = rig.alloc.private_pool().capture(&rig.stream, |_| {
                fork.wait_for(&rig.stream)?;
                let mut copies = Vec::new();
                for _ in 0..100 {
                    let scratch = rig.filled(KIB, 7);
                    copies.push(rig.copy_on(&rig.stream, &scratch));
                    control.wait_for_start(&fork, &rig.stream)?;
                    drop(scratch);
                    rig.filled_on(&fork, KIB, 99);
                }
                rig.stream.wait_for(&fork).map(|()| copies)
            }).unwrap();
            for _ in 0..4 {
                graph.replay(&rig.stream).unwrap();
                copies.iter().for_each(|copy| assert_holds(copy, &rig.stream, 7));
            }
        }
    }
}
