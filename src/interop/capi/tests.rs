//! What `tests/capi` cannot do without a GPU: panic, and capture.

use std::ffi::{CStr, CString};
use std::mem::MaybeUninit;
use std::ptr::null;

use super::blocks::{graphpool_allocate, graphpool_free};
use super::lookup::graphpool_lookup;
use super::pools::PoolHandle;
use super::scopes::{graphpool_scope_attach, graphpool_scope_finish};
use super::status::{Status, graphpool_last_error, guard};
use super::streams::StreamHandle;
use crate::{Allocator, CaptureMode, Device, HostOptions};

fn message() -> String {
    // SAFETY: the string lasts until this thread's next failure.
    unsafe { CStr::from_ptr(graphpool_last_error()) }.to_str().unwrap().to_owned()
}

#[test]
fn a_panic_becomes_a_code_and_its_whole_message() {
    assert_eq!(guard(|| panic!("before\0after")), Status::Panic);
    assert_eq!(message(), r"graphpool has panicked: before\0after");
}

#[test]
fn an_attached_scope_checks_its_outputs_and_its_graph_keeps_the_scratch() {
    for (declared, expected) in [(1, Status::Ok), (0, Status::Leak)] {
        let allocator = Allocator::new(&Device::host(HostOptions::default()));
        let pool = PoolHandle(allocator.private_pool());
        let handle = StreamHandle { stream: allocator.device().new_stream().unwrap(), allocator };
        let (mut scope, mut output) = (MaybeUninit::new(None), MaybeUninit::new(0));

        handle.stream.begin_capture(CaptureMode::ThreadLocal).unwrap();
        // SAFETY: both results were initialised, and `output` is one value.
        let output = unsafe {
            let attached =
                graphpool_scope_attach(Some(&pool), Some(&handle), null(), Some(&mut scope));
            assert_eq!(attached, Status::Ok);
            assert_eq!(graphpool_allocate(Some(&handle), 4096, Some(&mut output)), Status::Ok);
            let finished = graphpool_scope_finish(scope.assume_init(), output.as_ptr(), declared);
            assert_eq!(finished, expected);
            output.assume_init()
        };
        let graph = handle.stream.end_capture().unwrap();

        assert_eq!(graphpool_free(output), Status::Ok);
        handle.allocator.trim().unwrap();
        assert!(pool.0.stats().reserved_bytes > 0);
        drop(graph);
        handle.allocator.trim().unwrap();
        assert_eq!(pool.0.stats().reserved_bytes, 0);
    }
}

#[test]
fn every_function_of_the_header_can_be_looked_up() {
    let header =
        include_str!("../../../cuda/graphpool.h").lines().filter(|line| !line.starts_with("//"));
    let names = header.filter_map(|line| line.split_once('(')?.0.rsplit([' ', '*']).next());
    let names: Vec<_> = names.filter(|name| name.starts_with("graphpool_")).collect();
    assert!(names.len() > 30);
    // SAFETY: each is a string.
    let finds =
        |name: &str| !unsafe { graphpool_lookup(CString::new(name).unwrap().as_ptr()) }.is_null();
    assert_eq!(names.iter().find(|name| !finds(name)), None);
    assert!(!finds("graphpool_") && !finds(""));
}

#[test]
fn a_missing_adapter_is_named() {
    // SAFETY: there is no such library.
    let error = unsafe { crate::libtorch::install("/no/adapter.so") }.unwrap_err().to_string();
    assert!(error.contains("\"/no/adapter.so\"") && error.contains("No such file"), "{error}");
}
