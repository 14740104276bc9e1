//! The CUDA backend on `driver.c`, for drivers that are newer or poorer than any at hand. It needs no GPU.

use std::process::Command;

use graphpool::report::{Audit, Coverage, Severity};
use graphpool::{Allocator, Checks, Device, Result};

/// Runs the calling test again in a process that has the mock as its driver, where it runs `body`.
/// In the first process, this gives what the second has printed.
fn on_mock_driver(body: fn() -> Result<()>) -> Option<String> {
    if std::env::var_os("MOCK_CASE").is_some() {
        body().unwrap();
        return None;
    }
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("driver.c"), include_str!("driver.c")).unwrap();
    let arguments = ["-shared", "-fPIC", "driver.c", "-o", "libcuda.so.1"];
    assert!(Command::new("cc").args(arguments).current_dir(&folder).status().unwrap().success());

    let thread = std::thread::current();
    let test = thread.name().unwrap();
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", test, "--nocapture"])
        .env("MOCK_CASE", test)
        .env("LD_LIBRARY_PATH", folder.path())
        .output()
        .unwrap();
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && printed.contains("1 passed"), "{printed}");
    Some(printed)
}

#[test]
fn an_unknown_code_from_opening_is_named() {
    on_mock_driver(|| {
        let error = Device::open(0).unwrap_err();
        assert_eq!(error.to_string(), "cuInit failed: a newer error (code 950)");
        Ok(())
    });
}

#[test]
fn an_unknown_code_from_a_later_call_is_named() {
    on_mock_driver(|| {
        let error = Device::cuda(0)?.new_stream()?.synchronize().unwrap_err();
        assert_eq!(error.to_string(), "cuStreamSynchronize failed: a newer error (code 950)");
        Ok(())
    });
}

#[test]
fn an_unknown_capture_status_is_named() {
    on_mock_driver(|| {
        let error = Device::cuda(0)?.new_stream()?.is_capturing().unwrap_err();
        assert!(error.to_string().contains("capture status 77"), "{error}");
        Ok(())
    });
}

#[test]
fn a_function_that_the_driver_lacks_is_an_error() {
    on_mock_driver(|| {
        let error = Device::cuda(0)?.free_bytes().unwrap_err();
        assert!(
            error.to_string().contains("cuMemGetInfo_v2 failed: the driver is too old"),
            "{error}"
        );
        Ok(())
    });
}

/// The mock cannot launch a kernel, so this passes only if none is tried.
fn allocate_and_upload_with_full_checks() -> Result<()> {
    let alloc = Allocator::new(&Device::cuda(0)?);
    alloc.set_checks(Checks::Full);
    let stream = alloc.device().new_stream()?;
    let buffer = alloc.allocate(4, &stream)?;
    let (graph, ()) =
        alloc.private_pool().capture(&stream, |capture| capture.upload(&buffer, &[7u32]))?;
    assert_eq!(graph.uploads().len(), 1);
    Ok(())
}

#[test]
fn no_kernel_is_needed_if_the_compiler_is_absent() {
    on_mock_driver(allocate_and_upload_with_full_checks);
}

#[test]
fn no_kernel_is_needed_if_the_compiler_is_switched_off() {
    on_mock_driver(allocate_and_upload_with_full_checks);
}

#[test]
fn a_graph_keeps_the_priorities_of_its_nodes() {
    if let Some(printed) = on_mock_driver(allocate_and_upload_with_full_checks) {
        assert!(printed.contains("instantiated with flags 8\n"), "{printed}");
    }
}

/// The audit of the graph that the mock makes up for this test, and whether that pins the only block.
fn audit_made_up_graph() -> Result<(Audit, bool)> {
    let alloc = Allocator::new(&Device::cuda(0)?);
    alloc.set_checks(Checks::Audit);
    let stream = alloc.device().new_stream()?;
    let block = alloc.allocate(4096, &stream)?;
    let (graph, ()) = alloc.private_pool().capture(&stream, |_| Ok(()))?;
    Ok((graph.audit().clone(), graph.is_pinning(&block)))
}

fn expect_the_block_to_be_kept() -> Result<()> {
    let (audit, is_pinning) = audit_made_up_graph()?;
    assert!(is_pinning && audit.is_clean() && audit.coverage == Coverage::Complete, "{audit}");
    Ok(())
}

#[test]
fn a_pointer_in_a_packed_struct_keeps_its_block() {
    on_mock_driver(expect_the_block_to_be_kept);
}

#[test]
fn a_texture_keeps_its_block() {
    on_mock_driver(expect_the_block_to_be_kept);
}

#[test]
fn a_memory_operation_keeps_its_block() {
    on_mock_driver(expect_the_block_to_be_kept);
}

#[test]
fn a_kernel_and_a_memset_on_pinned_host_memory_are_warned_of() {
    on_mock_driver(|| {
        let (audit, _) = audit_made_up_graph()?;
        let severities: Vec<_> = audit.findings.iter().map(|finding| finding.severity).collect();
        assert_eq!(severities, [Severity::Warning; 2]);
        assert_eq!(
            audit.findings[0].to_string(),
            "node 0 (kernel made_up, parameter 0) uses pinned host memory at 0x7000000, which the graph does not own"
        );
        Ok(())
    });
}

#[test]
fn unread_nodes_are_listed() {
    on_mock_driver(|| {
        let (audit, _) = audit_made_up_graph()?;
        assert!(matches!(audit.coverage, Coverage::Partial { unread: 2, .. }));
        let lines = "node 0 (a conditional node) may use memory that the audit cannot see\n  node 1 (an unknown kind";
        assert!(audit.to_string().contains(lines), "{audit}");
        Ok(())
    });
}
