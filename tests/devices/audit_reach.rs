//! Each way in which a node can use memory is found by the audit. These need a GPU.

use std::ptr::null;

use cudarc::driver::{result, sys};
use graphpool::Graph;
use graphpool::report::{Coverage, Problem, Severity};

use crate::raw_driver::{idle_kernel, launch};
use crate::rig::*;

/// The graph of what `queue` does, whose audit must be complete.
fn capture(rig: &Rig, queue: impl FnOnce()) -> Graph {
    let captured = rig.pool.capture(&rig.stream, |_| {
        queue();
        Ok(())
    });
    let (graph, ()) = captured.unwrap();
    assert_eq!(graph.audit().coverage, Coverage::Complete, "{}", graph.audit());
    graph
}

/// A texture of floats on the first KiB at `address`.
fn texture_on(address: u64) -> u64 {
    let mut resource = [0u64; 18];
    // A linear resource, its address, its format with one channel, and its size.
    resource[..4].copy_from_slice(&[2, address, 0x20 | 1 << 32, KIB as u64]);
    let sampling = [0u64; 16];
    let mut texture = 0;
    // SAFETY: the arrays are as long as the structs that they stand for.
    unsafe {
        sys::cuTexObjectCreate(
            &mut texture,
            resource.as_ptr().cast(),
            sampling.as_ptr().cast(),
            null(),
        )
    }
    .result()
    .unwrap();
    texture
}

/// Page-locked host memory.
struct Pinned(u64);

impl Pinned {
    fn new() -> Self {
        // SAFETY: the memory is filled before anything can read it.
        unsafe {
            let start = result::malloc_host(KIB, 0).unwrap();
            start.write_bytes(0, KIB);
            Self(start as u64)
        }
    }
}

impl AsRef<[u8]> for Pinned {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the memory is never freed, and no graph that writes it is replayed.
        unsafe { std::slice::from_raw_parts(self.0 as *const u8, KIB) }
    }
}

suite! {
    fn a_pointer_at_any_offset_in_a_struct_is_pinned(rig: &Rig) {
        let kernel = idle_kernel(c"bytes");
        let block = rig.buffer(KIB);
        for offset in 0..=16 {
            let value = [&[0xff; 16][..offset], &block.address().to_ne_bytes()].concat();
            let graph = capture(rig, || launch(&rig.stream, kernel, &value, &[]));
            assert!(graph.is_pinning(&block), "at offset {offset}");
        }
    }

    fn the_memory_behind_a_texture_is_pinned(rig: &Rig) {
        let kernel = idle_kernel(c"word");
        let block = rig.buffer(KIB);
        let texture = texture_on(block.address());
        let graph = capture(rig, || launch(&rig.stream, kernel, &texture.to_ne_bytes(), &[]));
        // SAFETY: the graph never runs.
        unsafe { sys::cuTexObjectDestroy(texture) }.result().unwrap();
        assert!(graph.is_pinning(&block), "the texture is {texture:#x}");
    }

    fn small_integers_and_destroyed_textures_pin_nothing(rig: &Rig) {
        let kernel = idle_kernel(c"word");
        let block = rig.buffer(KIB);
        let destroyed = texture_on(block.address());
        // SAFETY: nothing uses the texture.
        unsafe { sys::cuTexObjectDestroy(destroyed) }.result().unwrap();
        let graph = capture(rig, || {
            for value in (0..=20).flat_map(|bits| [(1 << bits) - 1, 1 << bits]).chain([destroyed]) {
                launch(&rig.stream, kernel, &u64::to_ne_bytes(value), &[]);
            }
        });
        assert!(graph.pins().is_empty() && graph.audit().findings.is_empty(), "{}", graph.audit());
    }

    fn a_memory_operation_pins_its_block_and_must_not_use_a_freed_one(rig: &Rig) {
        idle_kernel(c"word");
        let write = |address| {
            // SAFETY: the handle is live, and the address is mapped.
            unsafe { sys::cuStreamWriteValue32_v2(rig.stream.cu_stream().unwrap(), address, 1, 0) }.result().unwrap();
        };
        let block = rig.buffer(KIB);
        assert!(capture(rig, || write(block.address())).is_pinning(&block));

        let freed = rig.buffer(KIB).address() + 4;
        let audit = refused(rig.pool.capture(&rig.stream, |_| {
            write(freed);
            Ok(())
        }));
        assert_eq!(audit.findings[0].operation, "a batch of memory operations");
    }

    fn pinned_host_memory_is_warned_of_unless_the_graph_owns_it(rig: &Rig) {
        let kernel = idle_kernel(c"word");
        let stream = rig.stream.cu_stream().unwrap();
        let pinned = Pinned::new();
        let address = pinned.0;
        let queue = || {
            launch(&rig.stream, kernel, &address.to_ne_bytes(), &[]);
            // SAFETY: the handle is live, and the memory is long enough.
            unsafe {
                sys::cuMemsetD8Async(address + 64, 0, 16, stream).result().unwrap();
                sys::cuStreamWriteValue32_v2(stream, address + 128, 1, 0).result().unwrap();
            }
        };
        let graph = capture(rig, queue);
        let findings = &graph.audit().findings;
        assert_eq!(findings.len(), 3, "{}", graph.audit());
        for finding in findings {
            assert!(matches!(finding.problem, Problem::HostMemory { pinned: true, .. }));
            assert_eq!(finding.severity, Severity::Warning);
        }

        let (owner, ()) = rig.pool.capture(&rig.stream, |capture| {
            capture.keep_host(pinned);
            queue();
            Ok(())
        }).unwrap();
        assert!(owner.audit().findings.is_empty(), "{}", owner.audit());
    }
}
