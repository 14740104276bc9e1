//! What a bad environment variable does to an allocator.
//!
//! The environment belongs to the whole process, so each test runs itself again in a child.

use std::process::Command;

use graphpool::{Allocator, Backing, Device, Error, HostOptions, Result};

/// Runs `body` in a child process in which `GRAPHPOOL_CHECKS` is `value`. `test` is the caller's name.
fn with_checks(test: &str, value: &str, body: impl FnOnce()) {
    const CHILD: &str = "GRAPHPOOL_TEST_CHILD";
    if std::env::var_os(CHILD).is_some() {
        return body();
    }
    let output = Command::new(std::env::current_exe().unwrap())
        .args([test, "--exact"])
        .env(CHILD, "1")
        .env("GRAPHPOOL_CHECKS", value)
        .output()
        .unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && printed.contains("1 passed"), "{printed}");
}

#[track_caller]
fn assert_names_the_variable<T: std::fmt::Debug>(result: Result<T>) {
    let error = result.unwrap_err();
    assert!(matches!(error, Error::BadVariable { .. }), "{error}");
    assert_eq!(error.to_string(), r#"GRAPHPOOL_CHECKS is "ful", but must be off, audit or full"#);
}

#[test]
fn the_shared_allocator_is_refused() {
    with_checks("the_shared_allocator_is_refused", "ful", || {
        assert_names_the_variable(Allocator::for_device(0));
    });
}

#[test]
fn a_new_allocator_fails_each_allocation_and_capture() {
    with_checks("a_new_allocator_fails_each_allocation_and_capture", "ful", || {
        let device = Device::host(HostOptions::default());
        let stream = device.new_stream().unwrap();
        for alloc in [Allocator::new(&device), Allocator::with_backing(&device, Backing::Segments)]
        {
            assert_names_the_variable(alloc.allocate(512, &stream));
            assert_names_the_variable(alloc.allocate(512, &stream));
            assert_names_the_variable(alloc.private_pool().capture(&stream, |_| Ok(())));
            assert_eq!(alloc.stats().reserved_bytes, 0);
        }
    });
}
