//! What a graph pins without being told, and what it is refused for.

use std::sync::Arc;

use graphpool::report::{Coverage, Finding, Problem, Severity};
use graphpool::{Buffer, CaptureMode, CaptureOptions, Checks, Error, GraphTree, PoolOptions, raw};

use crate::rig::*;

fn only(findings: &[Finding]) -> &Finding {
    assert_eq!(findings.len(), 1, "{findings:#?}");
    &findings[0]
}

/// Captures a copy of `input` that the allocator is not told about, and then does `then`.
fn capture_copy(
    rig: &Rig,
    input: u64,
    len: usize,
    then: impl FnOnce(),
) -> graphpool::Result<(graphpool::Graph, Buffer)> {
    rig.pool.capture(&rig.stream, |_| {
        let output = rig.buffer(len);
        rig.copy_bytes(output.address(), input, len);
        then();
        Ok(output)
    })
}

suite! {
    /// The audit pins weights that a kernel reached by a bare address, so neither a trim nor a new block
    /// takes their bytes.
    fn dropped_weights_stay_until_their_graph_goes(rig: &Rig) {
        let weights = rig.filled(4 * MIB, 7);
        let (graph, output) = capture_copy(rig, weights.address(), 4 * MIB, || ()).unwrap();
        assert!(graph.is_pinning(&weights) && graph.audit().findings.is_empty());
        assert_eq!(graph.audit().coverage, Coverage::Complete);
        let was = span(&weights);
        drop(weights);
        rig.alloc.trim().unwrap();

        let bigger = rig.filled(6 * MIB, 9);
        assert!(!overlap(&was, &span(&bigger)));
        graph.replay(&rig.stream).unwrap();
        assert_holds(&output, &rig.stream, 7);
        let [pin] = &graph.pins()[..] else { panic!("{:?}", graph.pins()) };
        assert_eq!((pin.block.address, &*pin.pool, pin.dropped), (was.start, "default", true));

        drop((graph, output, bigger));
        assert_eq!(rig.trimmed(), 0);
    }

    /// A pointer into the middle of an input pins it too, so a later request of its size gets other bytes.
    fn a_dropped_input_is_not_given_to_its_twin(rig: &Rig) {
        let input = rig.filled(KIB, 7);
        let (graph, output) = capture_copy(rig, input.address() + 512, 512, || ()).unwrap();
        let was = input.address();
        drop(input);
        assert_ne!(rig.filled(KIB, 9).address(), was);
        graph.replay(&rig.stream).unwrap();
        assert_holds(&output, &rig.stream, 7);
    }

    /// A graph that reads an earlier graph's output in the same pool keeps no block pending, and replays
    /// only after that graph has written the output.
    fn an_earlier_output_is_an_input_and_not_a_pin(rig: &Rig) {
        for dropped_during in [false, true] {
            let (first, earlier) = rig.pool.capture(&rig.stream, |_| Ok(rig.filled(KIB, 7))).unwrap();
            let (address, mut earlier) = (earlier.address(), Some(earlier));
            let (second, output) = capture_copy(rig, address, KIB, || drop(earlier.take_if(|_| dropped_during))).unwrap();
            assert!(second.pins().is_empty() && second.audit().findings.is_empty());
            drop(earlier);
            assert_eq!(rig.pool.stats().pending_bytes, 0);

            assert!(matches!(second.replay(&rig.stream), Err(Error::Unwritten { .. })));
            first.replay(&rig.stream).unwrap();
            second.replay(&rig.stream).unwrap();
            assert_holds(&output, &rig.stream, 7);
        }
    }

    /// A replay writes to its freed scratch again, so no block outside the pool may be given those bytes.
    fn later_blocks_keep_clear_of_a_graphs_scratch(rig: &Rig) {
        for checks in [Checks::Audit, Checks::Full] {
            rig.alloc.set_checks(checks);
            let mut scratch = 0..0;
            let (graph, ()) = rig.pool.capture(&rig.stream, |_| {
                scratch = span(&rig.filled(4 * MIB, 1));
                Ok(())
            }).unwrap();
            rig.alloc.trim().unwrap();
            let later = rig.filled(4 * MIB, 2);
            graph.replay(&rig.stream).unwrap();
            assert!(!overlap(&scratch, &span(&later)));
            assert_holds(&later, &rig.stream, 2);
        }
    }

    fn another_pools_output_is_pinned_and_checked(rig: &Rig) {
        let other = rig.alloc.private_pool();
        let (first, theirs) = other.capture(&rig.stream, |_| Ok(rig.filled(KIB, 7))).unwrap();
        let (second, output) = capture_copy(rig, theirs.address(), KIB, || ()).unwrap();
        assert!(second.is_pinning(&theirs));
        assert!(matches!(second.replay(&rig.stream), Err(Error::Unwritten { .. })));
        first.replay(&rig.stream).unwrap();
        second.replay(&rig.stream).unwrap();
        assert_holds(&output, &rig.stream, 7);
    }

    /// All six orders of dropping a graph, its input and its output leave later blocks intact and leak nothing.
    fn a_graph_and_its_input_can_be_dropped_in_any_order(rig: &Rig) {
        for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
            let input = rig.filled(4 * MIB, 7);
            let (graph, output) = capture_copy(rig, input.address(), 4 * MIB, || ()).unwrap();
            graph.replay(&rig.stream).unwrap();
            let mut owners: [Option<Box<dyn Send>>; 3] = [Some(Box::new(graph)), Some(Box::new(input)), Some(Box::new(output))];
            for index in order {
                owners[index] = None;
                assert_holds(&rig.filled(4 * MIB, 9), &rig.stream, 9);
            }
            assert_eq!(rig.trimmed(), 0);
        }
    }

    fn a_block_freed_during_the_capture_waits_for_the_audit(rig: &Rig) {
        let loader = rig.new_stream();
        let [used, unused] = [(); 2].map(|()| rig.filled_on(&loader, 4 * MIB, 7));
        loader.synchronize().unwrap();
        let (used_at, unused_at) = (used.address(), unused.address());
        let mut over = None;
        let (graph, output) = capture_copy(rig, used_at, 4 * MIB, || {
            on_another_thread(|| {
                drop((used, unused));
                over = Some(rig.filled_on(&loader, 4 * MIB, 9));
            });
        })
        .unwrap();
        assert!(![used_at, unused_at].contains(&over.unwrap().address()));
        assert_eq!(graph.pins().iter().map(|pin| pin.block.address).collect::<Vec<_>>(), [used_at]);
        assert!(graph.audit().findings.is_empty());
        assert_eq!(rig.alloc.stats().pending_bytes, 4 * MIB as u64);
        loader.synchronize().unwrap();
        graph.replay(&rig.stream).unwrap();
        assert_holds(&output, &rig.stream, 7);
    }

    fn an_upload_made_beside_the_capture_waits_too(rig: &Rig) {
        let side = rig.new_stream();
        let (graph, output) = rig.pool.capture(&rig.stream, |_| {
            let (constant, output) = (rig.filled_on(&side, KIB, 7), rig.buffer(KIB));
            rig.copy_unrecorded(&output, &constant);
            on_another_thread(|| drop(constant));
            rig.filled_on(&side, KIB, 9);
            rig.filled_on(&side, KIB, 9);
            Ok(output)
        }).unwrap();
        side.synchronize().unwrap();
        graph.replay(&rig.stream).unwrap();
        assert_holds(&output, &rig.stream, 7);
    }

    fn another_thread_reuses_its_own_blocks_during_a_capture(rig: &Rig) {
        let side = rig.new_stream();
        rig.pool.capture(&rig.stream, |_| {
            on_another_thread(|| (0..100).for_each(|_| drop(rig.filled_on(&side, 4 * MIB, 1))));
            assert_eq!(rig.reserved(), 4 * MIB);
            Ok(())
        }).unwrap();
    }

    fn a_pointer_to_freed_memory_fails_the_capture_and_names_the_block(rig: &Rig) {
        let _neighbour = rig.buffer(4 * MIB);
        let (input, line) = (rig.buffer(4 * MIB), line!());
        let address = input.address();
        drop(input);

        let audit = refused(capture_copy(rig, address + 64, KIB, || ()));
        let finding = only(&audit.findings);
        assert_eq!((finding.severity, finding.node, finding.address), (Severity::Error, 0, address + 64));
        assert_eq!((&*finding.operation, finding.parameter), ("kernel mix", Some(1)));
        let Problem::Freed { block: Some(block), .. } = &finding.problem else { panic!("{audit}") };
        assert_eq!((block.address, block.site.line()), (address, line));

        // The pool is none the worse.
        rig.pool.capture(&rig.stream, |_| rig.scratch(KIB)).unwrap();
    }

    fn a_pointer_to_memory_that_has_been_released_is_found(rig: &Rig) {
        let _pools_own_addresses = rig.pool.capture(&rig.stream, |_| rig.scratch(KIB)).unwrap();
        let address = rig.buffer(4 * MIB).address();
        rig.alloc.trim().unwrap();
        let audit = refused(capture_copy(rig, address, KIB, || ()));
        assert!(matches!(only(&audit.findings).problem, Problem::Freed { .. }), "{audit}");
    }

    fn a_block_that_only_another_graph_keeps_counts_as_freed(rig: &Rig) {
        let input = rig.buffer(KIB);
        let address = input.address();
        let _first = capture_copy(rig, address, KIB, || ()).unwrap();
        drop(input);
        let audit = refused(capture_copy(rig, address, KIB, || ()));
        assert!(matches!(only(&audit.findings).problem, Problem::Freed { block: Some(_), .. }));
    }

    fn a_pointer_into_another_pools_scratch_fails_the_capture(rig: &Rig) {
        let (other, mut address) = (rig.alloc.private_pool_with(PoolOptions::default().name("prefill")), 0);
        let _theirs = other.capture(&rig.stream, |_| {
            address = rig.filled(KIB, 1).address();
            Ok(())
        }).unwrap();
        let audit = refused(capture_copy(rig, address, KIB, || ()));
        let Problem::OtherPool { pool, block: Some(block), .. } = &only(&audit.findings).problem else { panic!("{audit}") };
        assert_eq!((&**pool, block.address), ("prefill", address));
    }

    fn the_end_of_a_range_is_no_error(rig: &Rig) {
        let range = rig.filled(KIB, 7);
        let capture = || rig.pool.capture(&rig.stream, |_| {
            // With nothing to do, the kernel is only given the two addresses.
            rig.launch_idle([range.address(), span(&range).end]);
            Ok(())
        });
        assert!(capture().unwrap().0.audit().findings.is_empty());

        // Now it could as well be a block that was dropped too soon.
        assert_eq!(rig.buffer(KIB).address(), span(&range).end);
        assert_eq!(warnings(|| assert_eq!(only(&capture().unwrap().0.audit().findings).severity, Severity::Warning)), 1);
    }

    fn an_empty_view_of_a_blocks_end_is_no_finding(rig: &Rig) {
        let tail = rig.buffer(KIB).view(KIB..KIB).unwrap();
        let captured = rig.pool.capture(&rig.stream, |_| tail.address_on(&rig.stream).map(|end| rig.launch_idle([end, 0])));
        assert!(captured.unwrap().0.audit().findings.is_empty());
    }

    fn a_lenient_graph_does_not_check_an_output_that_it_only_points_at(rig: &Rig) {
        let (_first, unwritten) = rig.pool.capture(&rig.stream, |_| Ok(rig.filled(KIB, 1))).unwrap();
        for lenient in [false, true] {
            let (graph, ()) = rig.pool.capture_with(&rig.stream, CaptureOptions::default().lenient(lenient), |_| {
                rig.launch_idle([unwritten.address(), 0]);
                Ok(())
            }).unwrap();
            assert_eq!(graph.replay(&rig.stream).is_ok(), lenient);
        }
    }

    fn a_lenient_capture_only_logs(rig: &Rig) {
        let _mapped = rig.buffer(KIB);
        let address = rig.buffer(KIB).address();
        let logged = warnings(|| {
            let (graph, ()) = rig.pool.capture_with(&rig.stream, CaptureOptions::default().lenient(true), |_| {
                rig.launch_idle([address, 0]);
                Ok(())
            }).unwrap();
            assert_eq!(only(&graph.audit().findings).severity, Severity::Error);
        });
        assert_eq!(logged, 1);
    }

    fn a_copy_from_host_memory_needs_an_owner(rig: &Rig) {
        let values: Arc<[u8]> = vec![7; KIB].into();
        let capture = |owner: Option<Arc<[u8]>>| rig.pool.capture(&rig.stream, |capture| {
            let output = rig.buffer(512);
            owner.into_iter().for_each(|owner| capture.keep_host(owner));
            // SAFETY: the graph is replayed only if it owns `values`.
            unsafe { rig.stream.copy_from_host(output.address(), &values[512..]) }.map(|()| output)
        });

        let audit = refused(capture(None));
        let finding = only(&audit.findings);
        assert!(matches!(finding.problem, Problem::HostMemory { bytes: 512, pinned: false, .. }), "{audit}");
        assert_eq!((finding.address, &*finding.operation), (values[512..].as_ptr() as u64, "a copy"));
        refused(capture(Some(vec![0; KIB].into())));

        let (graph, output) = capture(Some(values.clone())).unwrap();
        assert!(graph.audit().findings.is_empty());
        drop(values);
        graph.replay(&rig.stream).unwrap();
        assert_holds(&output, &rig.stream, 7);
    }

    fn a_lenient_capture_does_not_excuse_pageable_host_memory(rig: &Rig) {
        let values = vec![7; KIB];
        let target = rig.buffer(KIB);
        let audit = refused(rig.pool.capture_with(&rig.stream, CaptureOptions::default().lenient(true), |_| {
            // SAFETY: the graph is never replayed.
            unsafe { rig.stream.copy_from_host(target.address(), &values[..]) }
        }));
        assert!(matches!(only(&audit.findings).problem, Problem::HostMemory { pinned: false, .. }), "{audit}");
    }

    fn a_pointer_into_another_devices_block_makes_the_audit_partial(rig: &Rig) {
        Rig::run(graphpool::Device::host(Default::default()), |other| {
            let elsewhere = other.buffer(KIB);
            let (graph, ()) = rig.pool.capture(&rig.stream, |_| {
                rig.launch_idle([elsewhere.address(), 0]);
                Ok(())
            }).unwrap();
            assert!(matches!(graph.audit().coverage, Coverage::Partial { unread: 1, .. }));
        });
    }

    fn an_attached_capture_is_audited_before_its_end_or_after_ours(rig: &Rig) {
        for finish_first in [true, false] {
            let input = rig.filled(KIB, 7);
            rig.stream.begin_capture(CaptureMode::ThreadLocal).unwrap();
            let attachment = rig.pool.attach(&rig.stream).unwrap();
            let output = rig.buffer(KIB);
            rig.copy_unrecorded(&output, &input);
            let graph = (!finish_first).then(|| rig.stream.end_capture().unwrap());
            assert_eq!(attachment.finish(&output).unwrap().coverage, Coverage::Complete);
            let graph = graph.unwrap_or_else(|| rig.stream.end_capture().unwrap());

            drop(input);
            let _over = rig.filled(KIB, 9);
            // SAFETY: the graph keeps its memory, and the rig its kernel.
            unsafe { graph.launch(&rig.stream) }.unwrap();
            assert_holds(&output, &rig.stream, 7);
        }
    }

    fn a_raw_block_of_another_allocator_is_pinned(rig: &Rig) {
        let other = graphpool::Allocator::new(&rig.device);
        let address = raw::allocate(&other, KIB, &rig.stream).unwrap();
        let _captured = capture_copy(rig, address, KIB, || ()).unwrap();
        raw::free(address).unwrap();
        assert_ne!(other.allocate(KIB, &rig.stream).unwrap().address(), address);
    }

    fn a_tree_drops_a_graph_whose_unrecorded_input_has_died(rig: &Rig) {
        let mut tree = GraphTree::new(&rig.alloc);
        for byte in [7, 9] {
            let weights = rig.filled(KIB, byte);
            for _ in 0..3 {
                tree.step();
                let outputs = tree.run("copy", &rig.stream, [] as [Buffer; 0], |_| {
                    let output = rig.buffer(KIB);
                    rig.copy_unrecorded(&output, &weights);
                    Ok(vec![output])
                });
                assert_holds(&outputs.unwrap()[0], &rig.stream, byte);
            }
        }
        assert_eq!(tree.stats().dropped_for_input, 1);
    }

    fn with_checks_off_nothing_is_read(rig: &Rig) {
        assert_eq!(rig.alloc.set_checks(Checks::Off), Checks::Audit);
        let input = rig.buffer(KIB);
        let logged = warnings(|| {
            let (graph, _) = capture_copy(rig, input.address(), KIB, || ()).unwrap();
            assert_eq!((graph.audit().coverage, graph.pins()), (Coverage::None, vec![]));
        });
        assert_eq!(logged, 0);
    }

    #[host_only = "only the host device can imitate an old driver"]
    fn on_an_old_driver_the_audit_says_that_it_is_partial(_rig: &Rig) {
        let old = graphpool::Device::host(graphpool::HostOptions::default().parameter_layouts(false));
        Rig::run(old, |rig| {
            let input = rig.filled(KIB, 7);
            let logged = warnings(|| {
                let (graph, _) = capture_copy(rig, input.address(), KIB, || drop(input)).unwrap();
                assert!(matches!(graph.audit().coverage, Coverage::Partial { unread: 1, .. }));
                assert!(graph.audit().to_string().contains("is partial"));
                assert_eq!(graph.audit().unread[0].to_string(), "node 0 (kernel mix) may use memory that the audit cannot see");
                assert_eq!(graph.pins().len(), 1, "what was freed meanwhile is kept, in case");
            });
            assert_eq!(logged, 1);
        });
    }
}
