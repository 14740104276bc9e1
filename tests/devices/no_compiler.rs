//! A driver whose PTX compiler has been switched off. This needs a GPU.

use std::process::Command;

use graphpool::{Allocator, Checks, Device, Result};

use crate::rig::Rig;

/// The argument of the suite's own program, when it is to be the process with no compiler.
pub const CHILD: &str = "--without-ptx-compiler";

pub fn child() -> Result<()> {
    let alloc = Allocator::new(&Device::cuda(0)?);
    alloc.set_checks(Checks::Full);
    let stream = alloc.device().new_stream()?;
    let (graph, output) = alloc.private_pool().capture(&stream, |capture| {
        let output = alloc.allocate(4, &stream)?;
        capture.upload(&output, &[7u32]).map(|()| output)
    })?;
    graph.replay(&stream)?;
    assert_eq!(alloc.copy_out(&output, &stream)?.read::<u32>(&stream)?, [7]);
    alloc.verify()
}

suite! {
    fn full_checks_and_uploads_do_without_their_kernels(_rig: &Rig) {
        let output = Command::new(std::env::current_exe().unwrap())
            .arg(CHILD)
            .envs([("CUDA_DISABLE_PTX_JIT", "1"), ("CUDA_CACHE_DISABLE", "1")])
            .output()
            .unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}
