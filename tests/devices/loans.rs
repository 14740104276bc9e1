//! What a framework with bare pointers needs: shared and lent addresses, uploads, and a first run.

use graphpool::{Buffer, CaptureOptions, Checks, Error, GraphTree, TreeOptions, raw};

use crate::rig::*;

/// Captures a transient output that began as a raw address.
fn capture_raw(rig: &Rig, len: usize, byte: u8) -> (graphpool::Graph, Buffer) {
    let captured =
        rig.pool.capture_with(&rig.stream, CaptureOptions::default().transient(true), |_| {
            let address = raw::allocate(&rig.alloc, len, &rig.stream)?;
            let output = raw::share(address)?;
            raw::free(address)?;
            output.fill(&rig.stream, byte).map(|()| output)
        });
    captured.unwrap()
}

suite! {
    fn a_shared_address_becomes_a_checked_output(rig: &Rig) {
        let [(first, a), (second, b)] = [1, 2].map(|byte| capture_raw(rig, KIB, byte));
        assert_eq!((a.address(), a.len()), (b.address(), KIB));
        assert!(matches!(raw::lend(&a, &rig.stream), Err(Error::Unwritten { .. })));
        first.replay(&rig.stream).unwrap();
        assert_holds(&a, &rig.stream, 1);
        second.replay(&rig.stream).unwrap();
        overwritten(raw::lend(&a, &rig.stream));
        assert!(raw::free(a.address()).is_err());
    }

    fn any_address_in_a_live_block_finds_all_of_it(rig: &Rig) {
        let buffer = rig.buffer(1000);
        let (start, end) = (buffer.address(), span(&buffer).end);
        for address in [start, start + 7, end - 1] {
            assert_eq!(span(&raw::block_at(address).unwrap()), start..end);
        }
        assert!(raw::block_at(end).is_none() && raw::block_at(0).is_none());
        drop(buffer);
        assert!(raw::block_at(start).is_none());
    }

    fn a_watched_input_that_is_dropped_stops_its_graph(rig: &Rig) {
        let [replaced, scratch, gone, total] = [1, 2, 3, 0].map(|byte| rig.filled(KIB, byte));
        let (mut graph, ()) = rig.pool.capture(&rig.stream, |_| {
            scratch.fill(&rig.stream, 0)?;
            total.copy_from(&rig.stream, &gone)?;
            total.copy_from(&rig.stream, &replaced)
        }).unwrap();
        drop(gone);
        graph.watch_inputs(|first_use| first_use.unwrap().node > 0);
        drop(scratch);
        graph.replay(&rig.stream).unwrap();

        let address = replaced.address();
        drop(replaced);
        total.fill(&rig.stream, 9).unwrap();
        for _ in 0..2 {
            let Err(Error::InputDropped(report)) = graph.replay(&rig.stream) else { panic!("it has run") };
            assert!(report.blocks.iter().map(|block| block.address).eq([address]), "{report}");
            assert!(report.to_string().contains("node 2 (a copy)"), "{report}");
        }
        assert_holds(&total, &rig.stream, 9);
        graph.watch_inputs(|_| false);
        graph.replay(&rig.stream).unwrap();
        assert_holds(&total, &rig.stream, 1);
    }

    fn each_loan_is_an_owner_until_it_is_freed(rig: &Rig) {
        let buffer = rig.filled(KIB, 1);
        let (weak, view) = (buffer.downgrade(), buffer.view(8..24).unwrap());
        let loans = [&buffer, &buffer, &view].map(|buffer| raw::lend(buffer, &rig.stream).unwrap());
        assert_eq!(span(&raw::share(loans[2]).unwrap()), view.address()..span(&buffer).end);
        assert_eq!(raw::lend(&buffer.view(8..8).unwrap(), &rig.stream).unwrap(), 0);
        drop((buffer, view));
        for address in loans {
            assert!(weak.upgrade().is_some());
            raw::free_on(address, &rig.stream).unwrap();
        }
        assert!(weak.upgrade().is_none() && raw::free(loans[0]).is_err());
    }

    fn loans_at_one_address_keep_the_longest_mapped(rig: &Rig) {
        let [(long, a), (short, b)] = [64 * MIB, 2 * MIB].map(|len| capture_raw(rig, len, 1));
        let loans = [(&long, &a), (&short, &b)].map(|(graph, output)| {
            graph.replay(&rig.stream).unwrap();
            raw::lend(output, &rig.stream).unwrap()
        });
        assert_eq!(loans[0], loans[1]);
        drop((long, a, short, b));
        raw::free(loans[1]).unwrap();
        assert_eq!(rig.trimmed(), 64 * MIB);
        raw::free(loans[0]).unwrap();
    }

    fn a_capture_keeps_off_what_is_lent(rig: &Rig) {
        let (first, a) = capture_raw(rig, KIB, 1);
        first.replay(&rig.stream).unwrap();
        let loan = raw::lend(&a, &rig.stream).unwrap();
        let (second, b) = capture_raw(rig, KIB, 2);
        assert!(!overlap(&span(&a), &span(&b)));
        second.replay(&rig.stream).unwrap();
        assert_holds(&a, &rig.stream, 1);
        raw::free(loan).unwrap();
    }

    fn a_loop_that_always_holds_a_loan_does_not_pile_them_up(rig: &Rig) {
        let (mut tree, mut held) = (GraphTree::new(&rig.alloc), 0);
        for _ in 0..50 {
            tree.step();
            let outputs = tree.run("f", &rig.stream, [] as [Buffer; 0], |_| Ok(vec![rig.filled(KIB, 1)])).unwrap();
            raw::free(std::mem::replace(&mut held, raw::lend(&outputs[0], &rig.stream).unwrap())).unwrap();
        }
        assert_eq!((tree.stats().replays, rig.alloc.retained().unwrap().survivors.len()), (48, 1));
        raw::free(held).unwrap();
    }

    /// A replay uploads the values that were captured, even after the host's copy has changed or been freed.
    fn an_upload_is_a_constant_that_the_graph_owns(rig: &Rig) {
        for (len, checks) in [(1, Checks::Audit), (512, Checks::Full), (513, Checks::Audit), (3 * MIB, Checks::Full)] {
            rig.alloc.set_checks(checks);
            let body = |capture: &graphpool::Capture| {
                let (mut values, staged) = (vec![7u8; len], rig.buffer(len));
                assert!(matches!(capture.upload(&staged, &values[1..]), Err(Error::SizeMismatch { .. })));
                capture.upload(&staged, &values)?;
                std::hint::black_box(&mut values).fill(9);
                Ok(rig.copy_on(&rig.stream, &staged))
            };
            assert_holds(&rig.pool.warm_up(&rig.stream, body).unwrap(), &rig.stream, 7);
            let (graph, output) = rig.pool.capture(&rig.stream, body).unwrap();
            let _over = std::hint::black_box(vec![9u8; len]);
            graph.replay(&rig.stream).unwrap();
            assert_holds(&output, &rig.stream, 7);
            let [upload] = &graph.uploads()[..] else { panic!("{:?}", graph.uploads()) };
            assert!(upload.bytes == len as u64 && !upload.stack.is_empty() && graph.audit().findings.is_empty());
        }
    }

    fn a_first_run_outside_the_pool_lets_a_lazy_cache_be(rig: &Rig) {
        let (mut tree, mut cache) = (GraphTree::with_options(&rig.alloc, TreeOptions::default().first_run_outside(true)), None);
        let (ones, calls) = (rig.filled(1, 1), rig.filled(1, 0));
        for _ in 0..5 {
            tree.step();
            tree.run("f", &rig.stream, [] as [Buffer; 0], |_| {
                cache.get_or_insert_with(|| rig.buffer(KIB));
                rig.mix(&calls, 1, &ones).map(|()| vec![])
            }).unwrap();
        }
        let stats = tree.stats();
        assert_eq!((stats.uncaptured_for_first_run, stats.warm_ups, stats.recordings, stats.replays), (1, 1, 1, 2));
        assert_holds(&calls, &rig.stream, 5);
    }
}
