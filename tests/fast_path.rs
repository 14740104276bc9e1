//! What the warm fast path does not do.

mod counting;

use counting::ALLOCATIONS;
use graphpool::{Allocator, Checks, Device, HostOptions, raw};

#[test]
fn it_makes_no_host_allocation_and_no_device_call() {
    let device = Device::host(HostOptions::default());
    let (alloc, stream) = (Allocator::new(&device), device.new_stream().unwrap());
    alloc.set_checks(Checks::Audit);
    let costs = || (ALLOCATIONS.get(), device.host_control().unwrap().calls());
    let work = || {
        for bytes in [1, 4096, 1 << 20, 50 << 20] {
            let buffer = alloc.allocate(bytes, &stream).unwrap();
            let address = raw::allocate(&alloc, bytes, &stream).unwrap();
            buffer.clone().downgrade().upgrade().unwrap().address_on(&stream).unwrap();
            raw::free_on(address, &stream).unwrap();
        }
    };
    let cold = costs();
    work();
    let warm = costs();
    assert!(warm.0 > cold.0 && warm.1 > cold.1);
    (0..1000).for_each(|_| work());
    assert_eq!(costs(), warm);
}

#[test]
fn dropping_makes_no_device_call() {
    let device = Device::host(HostOptions::default());
    let alloc = Allocator::new(&device);
    let (pool, stream, other) =
        (alloc.private_pool(), device.new_stream().unwrap(), device.new_stream().unwrap());
    let (graph, output) = pool.capture(&stream, |_| alloc.allocate(4096, &stream)).unwrap();
    let shared = alloc.allocate(4096, &stream).unwrap();
    graph.replay(&stream).unwrap();
    shared.copy_from(&other, &output).unwrap();

    let calls = device.host_control().unwrap().calls();
    drop((pool, graph, output, shared, stream, other));
    assert_eq!(device.host_control().unwrap().calls(), calls);
}
