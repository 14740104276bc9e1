//! A capture that is cut short at any step, or has frees going on around it.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc;

use graphpool::{Buffer, CaptureMode, CaptureOptions, Checks, Error, Result, Stream};

use crate::rig::*;

/// Copies `input` by way of a fork, and calls `between` at each step.
fn forked_copy(
    rig: &Rig,
    fork: &Stream,
    input: &Buffer,
    between: impl Fn() -> Result<()>,
) -> Result<Buffer> {
    between()?;
    let scratch = rig.alloc.allocate(3 * MIB, &rig.stream)?.view(0..input.len())?;
    between()?;
    scratch.copy_from(&rig.stream, input)?;
    between()?;
    fork.wait_for(&rig.stream)?;
    between()?;
    let output = rig.alloc.allocate(input.len(), &rig.stream)?;
    rig.alloc.persistent(|| rig.scratch(KIB))?;
    between()?;
    fork.wait_for(&rig.stream)?;
    output.copy_from(fork, &scratch)?;
    between()?;
    drop(scratch);
    between()?;
    rig.stream.wait_for(fork)?;
    between().map(|()| output)
}

suite! {
    /// The driver can crash if the end of a capture meets another thread's use of its streams or events.
    fn forked_captures_end_safely_while_another_thread_fences_their_streams(rig: &Rig) {
        let (side, done) = (rig.new_stream(), std::sync::atomic::AtomicBool::new(false));
        let (other, rounds) = (rig.new_stream(), if rig.device.is_host() { 30 } else { 3000 });
        let use_other = || {
            rig.filled_on(&other, KIB, 1);
            rig.alloc.trim().unwrap();
        };
        std::thread::scope(|scope| {
            let trimmer = scope.spawn(|| while !done.load(std::sync::atomic::Ordering::Relaxed) {
                use_other();
            });
            let captured = (0..rounds).try_for_each(|round| {
                drop([&side, &rig.stream].map(|stream| rig.filled_on(stream, KIB, 2)));
                let options = graphpool::CaptureOptions::default().stacks(false);
                rig.pool.capture_with(&rig.stream, options, |_| {
                    side.wait_for(&rig.stream)?;
                    rig.filled_on(&side, KIB, 3);
                    rig.stream.wait_for(&side)?;
                    if round == 0 {
                        on_another_thread(use_other);
                    }
                    Ok(())
                }).map(drop)
            });
            done.store(true, std::sync::atomic::Ordering::Relaxed);
            captured.unwrap();
            trimmer.join().unwrap();
        });
    }

    fn a_capture_that_fails_at_any_step_leaves_nothing_and_the_next_works(rig: &Rig) {
        let (fork, outside) = (rig.new_stream(), rig.new_stream());
        let failures: [&dyn Fn() -> Result<()>; 4] = [
            &|| Err(Error::other("the model gave up")),
            &|| resume_unwind(Box::new(())),
            &|| Err(Error::OutOfMemory(out_of_memory(rig.alloc.allocate(64 * MIB, &rig.stream)).into())),
            // This invalidates the capture, and the closure carries on.
            &|| rig.stream.wait_for(&outside).or(Ok(())),
        ];
        rig.alloc.set_limit(Some(32 * MIB as u64));
        for (checks, fail) in [Checks::Audit, Checks::Full].into_iter().flat_map(|checks| failures.map(|fail| (checks, fail))) {
            rig.alloc.set_checks(checks);
            let attempt = |failing: u8| {
                let (input, steps) = (rig.filled(KIB, failing), Cell::new(0));
                let between = || if steps.replace(steps.get() + 1) == failing { fail() } else { Ok(()) };
                let capture = || rig.pool.capture(&rig.stream, |_| forked_copy(rig, &fork, &input, between));
                let (graph, output) = catch_unwind(AssertUnwindSafe(capture)).ok()?.ok()?;
                graph.replay(&rig.stream).unwrap();
                assert_holds(&output, &rig.stream, failing);
                Some(steps.get())
            };
            let steps = attempt(u8::MAX).unwrap();
            for step in 0..steps {
                assert_eq!(attempt(step), None, "step {step}");
                assert!(!rig.stream.is_capturing().unwrap() && !fork.is_capturing().unwrap());
                assert_eq!(rig.trimmed(), 0, "step {step}");
                assert_eq!(attempt(u8::MAX), Some(steps), "after step {step}");
            }
        }
    }

    /// In global mode, the driver invalidates the capture if any thread makes an unsafe call.
    fn another_thread_can_free_anything_at_any_step_of_a_global_capture(rig: &Rig) {
        let (fork, input) = (rig.new_stream(), rig.filled(KIB, 7));
        let litter = || {
            let (pool, passing) = (rig.alloc.private_pool(), rig.new_stream());
            let (graph, output) = pool.capture(&passing, |_| Ok(rig.filled_on(&passing, KIB, 1))).unwrap();
            graph.replay(&passing).unwrap();
            let blocks = [&rig.stream, &fork, &passing].map(|stream| rig.filled_on(stream, 2 * MIB, 1));
            blocks[0].address_on(&passing).unwrap();
            (pool, graph, output, blocks, passing)
        };
        for checks in [Checks::Off, Checks::Audit, Checks::Full] {
            rig.alloc.set_checks(checks);
            let (litter, (to_freer, requests), (done, freed)) = ([(); 8].map(|()| litter()), mpsc::channel(), mpsc::channel());
            let (graph, output) = std::thread::scope(|scope| {
                scope.spawn(move || for (litter, ()) in litter.into_iter().zip(requests) {
                    drop(litter);
                    done.send(()).unwrap();
                });
                let between = move || to_freer.send(()).map_err(Error::other).and_then(|()| freed.recv().map_err(Error::other));
                let options = CaptureOptions::default().mode(CaptureMode::Global);
                rig.pool.capture_with(&rig.stream, options, |_| forked_copy(rig, &fork, &input, between)).unwrap()
            });
            assert_eq!(rig.alloc.stats().live_blocks, 2);
            graph.replay(&rig.stream).unwrap();
            assert_holds(&output, &rig.stream, 7);
        }
    }
}
