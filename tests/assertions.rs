//! The assertion macros, and the level that an allocator starts at.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;

use graphpool::*;

/// `assertion` must fail with `expected` in a debug build, and pass in a release build.
#[track_caller]
fn assert_fails(expected: &str, assertion: impl FnOnce()) {
    match catch_unwind(AssertUnwindSafe(assertion)) {
        Ok(()) if cfg!(debug_assertions) => panic!("the assertion passed"),
        Ok(()) => {}
        Err(panic) => {
            let message = panic
                .downcast_ref::<String>()
                .map_or_else(|| *panic.downcast_ref().unwrap(), |text| &**text);
            assert!(cfg!(debug_assertions) && message.contains(expected), "{message}");
        }
    }
}

fn set_up() -> (Allocator, Stream, Pool) {
    let alloc = Allocator::new(&Device::host(HostOptions::default()));
    alloc.set_checks(Checks::Full);
    let (stream, pool) = (alloc.device().new_stream().unwrap(), alloc.private_pool());
    (alloc, stream, pool)
}

#[test]
fn about_a_capture() -> Result<()> {
    let (alloc, stream, pool) = set_up();
    let [used, unused] = [alloc.allocate(8, &stream)?, alloc.allocate(8, &stream)?];
    debug_assert_not_capturing!(stream);
    assert_fails("`stream` is not capturing", || debug_assert_capturing!(stream));
    let (graph, _) = pool.capture(&stream, |capture| {
        debug_assert_capturing!(stream);
        assert_fails("`stream` is capturing", || debug_assert_not_capturing!(stream));
        debug_assert_accounted!(capture);
        let output = alloc.allocate(8, &stream)?;
        assert_fails("is not an output", || debug_assert_accounted!(capture));
        debug_assert_in_pool!(output, capture.pool());
        assert_fails("is not in Pool", || debug_assert_in_pool!(used, pool));
        output.copy_from(&stream, &used).map(|()| output)
    })?;
    debug_assert_pins!(graph, used);
    assert_fails("does not pin", || debug_assert_pins!(graph, unused));
    debug_assert_clean!(graph);

    alloc.set_checks(Checks::Off);
    let (graph, ()) = pool.capture(&stream, |_| used.fill(&stream, 0))?;
    assert_fails("has not been audited", || debug_assert_clean!(graph));
    Ok(())
}

#[test]
#[allow(unsafe_code)]
fn about_memory() -> Result<()> {
    let (alloc, stream, _) = set_up();
    let (block, mut stash) = (alloc.allocate(8, &stream)?, None);
    debug_assert_intact!(alloc);
    // SAFETY: the bytes are static.
    unsafe { stream.copy_from_host(block.address(), b"nine byte") }?;
    assert_fails("a write just past the end of 8 B", || debug_assert_intact!(alloc));

    assert_eq!(
        debug_assert_no_leaks!(alloc, || alloc.allocate(8, &stream).map(|block| block.len()))?,
        8
    );
    assert_fails("owned by 1 handle", || {
        debug_assert_no_leaks!(alloc, || stash = alloc.allocate(8, &stream).ok())
    });
    assert!(stash.is_some(), "the closure runs in any build");
    Ok(())
}

#[test]
fn the_environment_sets_the_level() {
    const CHILD: &str = "GRAPHPOOL_TEST_CHILD";
    if std::env::var_os(CHILD).is_some() {
        return println!("level: {:?}", Allocator::for_device(0).map(|alloc| alloc.checks()));
    }
    let built_in = if cfg!(debug_assertions) { "Ok(Full)" } else { "Ok(Audit)" };
    let refusal = r#"Err(GRAPHPOOL_CHECKS is "on", but must be off, audit or full)"#;
    for (value, expected) in [
        ("", built_in),
        (" ", built_in),
        ("off", "Ok(Off)"),
        ("0", "Ok(Off)"),
        ("False", "Ok(Off)"),
        (" Audit\n", "Ok(Audit)"),
        ("FULL", "Ok(Full)"),
        ("on", refusal),
    ] {
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args(["the_environment_sets_the_level", "--nocapture"]).env(CHILD, "1");
        let output =
            String::from_utf8(child.env("GRAPHPOOL_CHECKS", value).output().unwrap().stdout)
                .unwrap();
        assert!(output.contains(&format!("level: {expected}")), "{value:?}: {output}");
    }
}
