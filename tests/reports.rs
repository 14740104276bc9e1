//! The text of reports.

use graphpool::{
    Allocator, CaptureOptions, Checks, Claims, Device, HostOptions, PoolOptions, Stream,
};

fn set_up() -> (Allocator, Stream, impl Drop) {
    let device = Device::host(HostOptions::default());
    let mut settings = insta::Settings::clone_current();
    settings.add_filter("0x[0-9a-f]+", "0x…");
    settings.add_filter(r"\.rs:\d+", ".rs:…");
    let alloc = Allocator::new(&device);
    alloc.set_checks(Checks::Audit);
    (alloc, device.new_stream().unwrap(), settings.bind_to_scope())
}

#[test]
fn a_leak_in_both_directions() {
    let (alloc, stream, _filters) = set_up();
    let pool = alloc.private_pool_with(PoolOptions::default().name("decode"));
    let (input, mut stash) = (alloc.allocate(100, &stream).unwrap(), Vec::new());
    let options = CaptureOptions::default().name("batch 8").stacks(false);
    let error = pool.capture_with(&stream, options, |_| {
        stash.push(alloc.allocate(1536, &stream)?);
        stash.push(alloc.allocate(32 << 20, &stream)?);
        Ok(Claims::from_iter([input.address(), input.address() + 8, input.address() + 512]))
    });
    insta::assert_snapshot!(error.unwrap_err(), @r#"
    2 blocks (32.0 MiB) are live in pool "decode" but are not outputs of graph "batch 8"
      32.0 MiB at 0x…, allocated at tests/reports.rs:…
      1.5 KiB at 0x…, allocated at tests/reports.rs:…
    help: return them from the capture, drop them, or allocate them as persistent
    and 3 outputs of graph "batch 8" are not live in pool "decode"
      in pool "default": 100 B at 0x…, allocated at tests/reports.rs:…
      0x… is inside a block of pool "default": 100 B at 0x…, allocated at tests/reports.rs:…
      0x… is in no live block: it was freed, or never allocated
    help: return only blocks of this pool; pass others out through a variable
    "#);
}

#[test]
fn like_blocks_are_gathered() {
    let (alloc, stream, _filters) = set_up();
    let pool = alloc.private_pool_with(PoolOptions::default().name("decode"));
    let _held = pool.capture_with(&stream, CaptureOptions::default().stacks(false), |_| {
        let caches = (1..=25).map(|layer| alloc.allocate(layer, &stream));
        caches.chain([alloc.allocate(100, &stream)]).collect::<Result<Vec<_>, _>>()
    });
    insta::assert_snapshot!(pool.check_live([]).unwrap_err(), @r#"
    26 blocks (425 B) are live in pool "decode" but are not accounted for
      325 B in 25 blocks, allocated at tests/reports.rs:…
      100 B at 0x…, allocated at tests/reports.rs:…
    "#);
}

#[test]
fn a_long_list_is_cut_short() {
    let (alloc, _, _filters) = set_up();
    let text = alloc.private_pool().check_live(1..=25).unwrap_err().to_string();
    assert_eq!(text.matches("is in no live block").count(), 10);
    assert!(text.ends_with("\n  and 15 more"), "{text}");
}

#[test]
fn running_out_of_memory() {
    let (alloc, stream, _filters) = set_up();
    alloc.set_limit(Some(100 << 20));
    let _graph = alloc
        .private_pool()
        .capture(&stream, |_| alloc.allocate(16 << 20, &stream).map(drop))
        .unwrap();
    let _hoard = [(); 2].map(|()| alloc.allocate(40 << 20, &stream).unwrap());
    let _small = alloc.allocate(1 << 20, &stream).unwrap();
    insta::assert_snapshot!(alloc.allocate(8 << 20, &stream).unwrap_err(), @r#"
    out of memory: pool "default" was asked for 8.0 MiB
      the limit is 100.0 MiB; the device has 80.0 GiB, of which 79.9 GiB is free
      81.0 MiB live, 0 B pending, 16.0 MiB held by graphs, 1.0 MiB cached
      80.0 MiB in 2 blocks of pool "default", allocated at tests/reports.rs:…
      1.0 MiB in 1 block of pool "default", allocated at tests/reports.rs:…
    help: ask for less, or drop buffers or graphs, or raise the limit
    "#);
}

#[test]
fn an_overwritten_output() {
    let (alloc, stream, _filters) = set_up();
    let mut set =
        graphpool::GraphSet::new(alloc.private_pool_with(PoolOptions::default().name("decode")));
    for batch in [8, 4] {
        set.capture(batch, &stream, |_| alloc.allocate(batch << 20, &stream)).unwrap();
    }
    let logits = set.replay(&8, &stream).unwrap();
    set.replay(&4, &stream).unwrap();
    insta::assert_snapshot!(logits.address_on(&stream).unwrap_err(), @r#"
    the output has been overwritten
      8.0 MiB in pool "decode", allocated at tests/reports.rs:…
      written by run 1, and overwritten by run 2, a replay of graph "4"
    help: use it before that run, or keep a copy with `Allocator::copy_out`
    "#);
}
