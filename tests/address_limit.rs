//! `ulimit -v` applies to a whole process, so this test has one to itself.
#![allow(unsafe_code)]

use graphpool::{Allocator, Device, Error};

const GIB: usize = 1 << 30;

fn leave_room_for(bytes: usize) {
    let statm = std::fs::read_to_string("/proc/self/statm").unwrap();
    let used = statm.split(' ').next().unwrap().parse::<usize>().unwrap() * 4096;
    let limit = libc::rlimit { rlim_cur: (used + bytes) as u64, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: `limit` outlives the call.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &limit) }, 0);
}

#[test]
fn many_streams_leave_addresses_for_a_large_block_and_a_failure_names_the_limit() {
    let device = Device::open(0).unwrap();
    let alloc = Allocator::new(&device);
    let streams = [(); 32].map(|()| device.new_stream().unwrap());
    leave_room_for(8 * GIB);

    let _small = streams
        .each_ref()
        .map(|stream| [512, 4 << 20].map(|bytes| alloc.allocate(bytes, stream).unwrap()));
    drop(alloc.allocate(3 * GIB, &streams[0]).unwrap());

    let Err(Error::OutOfMemory(report)) = alloc.allocate(9 * GIB, &streams[0]) else { panic!() };
    assert!(report.address_limit.is_some());
    assert!(report.to_string().contains("address space"), "{report}");
}
