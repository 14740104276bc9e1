//! The leak check.

use std::cell::Cell;
use std::collections::HashMap;

use graphpool::{Buffer, CaptureOptions, Claims, Outputs, PoolOptions, raw};

use crate::rig::*;

#[inline(never)]
fn make_workspace(rig: &Rig) -> (Buffer, u32) {
    std::hint::black_box((rig.buffer(3 * MIB), line!()))
}

/// An output that drops its buffer as soon as it has claimed it.
struct Fleeting(Cell<Option<Buffer>>);

impl Outputs for Fleeting {
    fn claim(&self, claims: &mut Claims) {
        self.0.take().claim(claims);
    }
}

suite! {
    fn a_clean_capture_takes_no_snapshot(rig: &Rig) {
        let (_graph, outputs) = rig.pool.capture(&rig.stream, |capture| {
            drop(rig.filled(KIB, 1));
            capture.check()?;
            let twice = rig.buffer(KIB);
            Ok((vec![twice.clone(), twice], Some(rig.buffer(0)), HashMap::from([("logits", rig.buffer(MIB))])))
        }).unwrap();
        rig.pool.check_live([outputs.0[0].address(), outputs.0[1].address(), 0, outputs.2["logits"].address()]).unwrap();
        assert_eq!(rig.alloc.stats().snapshots, 0);

        leak(rig.pool.check_live([]));
        assert_eq!((rig.alloc.stats().snapshots, rig.pool.stats().snapshots), (1, 1));
    }

    fn a_workspace_is_reported_with_its_size_site_and_stack(rig: &Rig) {
        let pool = rig.alloc.private_pool_with(PoolOptions::default().name("decode"));
        let (mut stash, _unrelated) = (None, rig.buffer(KIB));
        let report = leak(pool.capture_with(&rig.stream, CaptureOptions::default().name("batch 8"), |_| {
            stash = Some(make_workspace(rig));
            Ok(rig.filled(KIB, 1))
        }));
        let (workspace, line) = stash.unwrap();
        let [block] = &report.unaccounted[..] else { panic!("{report}") };
        assert_eq!((block.address, block.bytes), (workspace.address(), 3 * MIB as u64));
        assert_eq!((block.site.file(), block.site.line()), (file!(), line));
        assert!(block.stack.iter().any(|frame| frame.function.contains("make_workspace")), "{report}");
        assert!(!block.stack.iter().any(|frame| frame.function.starts_with("graphpool::")), "{report}");
        assert!(report.strays.is_empty());
        assert!(report.to_string().starts_with(
            "1 block (3.0 MiB) is live in pool \"decode\" but is not an output of graph \"batch 8\"\n"
        ));
        // The outputs are gone, and the workspace is still its owner's.
        pool.check_live([workspace.address()]).unwrap();
    }

    fn without_stacks_the_site_is_still_given(rig: &Rig) {
        let (mut stash, options) = (None, CaptureOptions::default().stacks(false));
        let report = leak(rig.pool.capture_with(&rig.stream, options, |_| {
            stash = Some(make_workspace(rig));
            Ok(())
        }));
        assert_eq!((report.unaccounted[0].site.line(), report.unaccounted[0].stack.len()), (stash.unwrap().1, 0));
    }

    fn equal_counts_and_bytes_of_different_blocks_do_not_pass(rig: &Rig) {
        let (_earlier, held) = rig.pool.capture(&rig.stream, |_| Ok(rig.buffer(KIB))).unwrap();
        let outside = rig.buffer(KIB);
        for (twin, strays) in [(&held, 0), (&outside, 1)] {
            let mut stash = None;
            let report = leak(rig.pool.capture(&rig.stream, |_| {
                stash = Some(rig.buffer(KIB));
                Ok(twin.clone())
            }));
            assert_eq!(report.unaccounted[0].address, stash.unwrap().address());
            assert_eq!((report.unaccounted.len(), report.strays.len()), (1, strays));
        }
    }

    fn claiming_one_block_twice_does_not_cover_another(rig: &Rig) {
        let mut stash = None;
        let report = leak(rig.pool.capture(&rig.stream, |_| {
            let output = rig.buffer(KIB);
            stash = Some(rig.buffer(KIB));
            Ok([output.clone(), output])
        }));
        assert_eq!(report.unaccounted[0].address, stash.unwrap().address());
    }

    fn freeing_an_earlier_output_or_a_claimed_block_does_not_cover_a_leak(rig: &Rig) {
        let (_earlier, held) = rig.pool.capture(&rig.stream, |_| Ok(rig.buffer(KIB))).unwrap();
        let mut stash = None;
        let report = leak(rig.pool.capture(&rig.stream, |capture| {
            capture.claim(&rig.buffer(KIB));
            // This takes the address that was claimed.
            stash = Some(rig.buffer(KIB));
            drop(held);
            Ok(())
        }));
        assert_eq!(report.unaccounted.len(), 1);
    }

    fn a_workspace_from_a_failed_capture_fails_the_retry(rig: &Rig) {
        let mut workspace = None;
        let mut attempt = |succeed| rig.pool.capture(&rig.stream, |_| {
            workspace.get_or_insert_with(|| rig.buffer(KIB));
            if succeed { Ok(()) } else { Err(graphpool::Error::other("no")) }
        });
        attempt(false).unwrap_err();
        assert_eq!(leak(attempt(true)).unaccounted[0].address, workspace.take().unwrap().address());
        rig.pool.capture(&rig.stream, |_| Ok(())).unwrap();
    }

    fn a_failed_check_names_the_raw_outputs_that_it_strands(rig: &Rig) {
        let mut stash = None;
        let report = leak(rig.pool.capture(&rig.stream, |_| {
            stash = Some(rig.buffer(KIB));
            Ok(Claims::from_iter([raw::allocate(&rig.alloc, KIB, &rig.stream)?]))
        }));
        drop(stash);
        assert_eq!(leak(rig.pool.capture(&rig.stream, |_| Ok(()))).unaccounted[0].address, report.outputs[0]);
        raw::free(report.outputs[0]).unwrap();
    }

    fn a_warm_up_is_checked_like_a_capture(rig: &Rig) {
        let mut stash = None;
        let report = leak(rig.pool.warm_up(&rig.stream, |run| {
            assert!(run.is_warm_up());
            stash = Some(make_workspace(rig));
            Ok(rig.filled(KIB, 1))
        }));
        assert!(report.unaccounted[0].stack.iter().any(|frame| frame.function.contains("make_workspace")));
    }

    fn a_claimed_block_need_not_be_returned(rig: &Rig) {
        let mut state = None;
        rig.pool.capture(&rig.stream, |capture| {
            state = Some(rig.buffer(KIB));
            leak(capture.check());
            capture.claim(&state);
            capture.check()
        }).unwrap();
    }

    fn strays_are_reported_with_what_is_there_instead(rig: &Rig) {
        let (outside, line) = (rig.buffer(KIB), line!());
        let (mut live, mut freed) = (0, 0);
        let report = leak(rig.pool.capture(&rig.stream, |_| {
            live = raw::allocate(&rig.alloc, KIB, &rig.stream)?;
            freed = raw::allocate(&rig.alloc, KIB, &rig.stream)?;
            raw::free(freed)?;
            Ok(Claims::from_iter([outside.address(), live, live + 8, freed]))
        }));
        let found = |address| report.strays.iter().find(|stray| stray.address == address).unwrap().found.clone();
        assert_eq!((report.unaccounted.len(), report.strays.len()), (0, 3));
        let (block, pool) = found(outside.address()).unwrap();
        assert_eq!((block.bytes, block.site.line(), &pool[..]), (KIB as u64, line, "default"));
        let (block, pool) = found(live + 8).unwrap();
        assert_eq!((block.address, &pool[..], block.stack.is_empty()), (live, rig.pool.name(), false));
        assert_eq!(found(freed), None);
        raw::free(live).unwrap();
    }

    fn a_set_of_addresses_must_be_exactly_the_live_blocks(rig: &Rig) {
        let other_pool = rig.alloc.private_pool();
        let (_other, foreign) = other_pool.capture(&rig.stream, |_| Ok(rig.buffer(KIB))).unwrap();
        let (_graph, [a, b]) = rig.pool.capture(&rig.stream, |_| Ok([rig.buffer(KIB), rig.buffer(KIB)])).unwrap();
        rig.pool.check_live([b.address(), a.address()]).unwrap();

        let report = leak(rig.pool.check_live([a.address(), foreign.address()]));
        assert_eq!((report.unaccounted.len(), report.unaccounted[0].address), (1, b.address()));
        assert_eq!(report.strays[0].found.as_ref().unwrap().1, other_pool.name());
        leak(rig.pool.check_live([a.address(), a.address()]));
        leak(rig.pool.check_live([a.address(), b.address(), foreign.address()]));
        drop((a, b));
        rig.pool.check_live([]).unwrap();
    }

    fn a_claim_for_a_buffer_that_has_gone_is_a_stray(rig: &Rig) {
        let mut address = 0;
        let report = leak(rig.pool.capture(&rig.stream, |_| {
            let buffer = rig.buffer(KIB);
            address = buffer.address();
            Ok(Fleeting(Cell::new(Some(buffer))))
        }).map(drop));
        assert_eq!(report.strays.iter().map(|stray| stray.address).collect::<Vec<_>>(), [address]);
    }

    fn a_report_lists_as_pending_only_the_freed_blocks_that_keep_their_bytes(rig: &Rig) {
        let empty = rig.pool.checkpoint().unwrap();
        let (_graph, [pinned, _owned]) = rig.pool.capture(&rig.stream, |_| Ok([rig.buffer(KIB), rig.buffer(KIB)])).unwrap();
        let (other, address) = (rig.alloc.private_pool(), pinned.address());
        let _reader = other.capture(&rig.stream, |_| Ok(rig.copy_on(&rig.stream, &pinned))).unwrap();
        drop(pinned);
        let pending = || -> Vec<_> {
            leak(rig.pool.check_live([address])).pending.iter().map(|block| block.address).collect()
        };
        assert_eq!(pending(), [address]);
        rig.pool.restore(&empty).unwrap();
        assert_eq!(pending(), [0; 0]);
    }
}
