//! Snapshots, as data and as files. Both must show exactly the live blocks.

use std::ffi::{CStr, CString, c_void};
use std::os::unix::ffi::OsStrExt;
use std::ptr::null;

use graphpool::snapshot::{BlockState, Snapshot};

use crate::callbacks::is_of_a_free;
use crate::caller::{Caller, judge};
use crate::devices;
use crate::header::*;

#[derive(Default)]
struct Seen {
    reserved: u64,
    /// What the blocks have yet to cover of the latest segment.
    rest: std::ops::Range<u64>,
    live: Vec<(u64, u64)>,
}

unsafe extern "C" fn on_segment(data: *mut c_void, segment: *const graphpool_segment) {
    // SAFETY: `data` is a `Seen`, and a part lasts until its visitor returns.
    let (seen, segment) = unsafe { (&mut *data.cast::<Seen>(), *segment) };
    assert!(seen.rest.is_empty() && seen.rest.end <= segment.address);
    seen.rest = segment.address..segment.address + segment.size;
    seen.reserved += segment.size;
}

unsafe extern "C" fn on_block(data: *mut c_void, block: *const graphpool_block) {
    // SAFETY: `data` is a `Seen`, and a part lasts until its visitor returns, with its context.
    let (seen, block, of_a_free) =
        unsafe { (&mut *data.cast::<Seen>(), *block, is_of_a_free((*block).context)) };
    assert!(block.address == seen.rest.start && block.size <= seen.rest.end - seen.rest.start);
    assert!(!(of_a_free || block.is_live && block.is_pending));
    seen.rest.start += block.size;
    seen.live.extend(block.is_live.then_some((block.address, block.requested)));
}

unsafe extern "C" fn on_event(_: *mut c_void, event: *const graphpool_event) {
    // SAFETY: a part lasts until its visitor returns, with its strings and its context.
    unsafe {
        let graphpool_event { action, note, context, .. } = *event;
        assert!(CStr::from_ptr(action) != c"alloc" || !is_of_a_free(context));
        assert!(note.is_null() || !CStr::from_ptr(note).to_str().unwrap().is_empty());
    }
}

fn assert_live(caller: &Caller, found: Vec<(u64, u64)>) {
    let mut live: Vec<_> = caller.live.iter().map(|block| (block.address, block.bytes)).collect();
    live.sort_unstable();
    assert_eq!(found, live);
}

pub fn visit(caller: &mut Caller) {
    let (device, mut seen) = (caller.device(), Seen::default());
    let [blocks, events] = [(); 2].map(|()| !caller.errs());
    let (segment, block) = (blocks.then_some(on_segment as _), blocks.then_some(on_block as _));
    let (event, data) = (events.then_some(on_event as _), (&raw mut seen).cast());
    // SAFETY: the visitors accept `seen`.
    let status = unsafe { graphpool_visit_snapshot(device, segment, block, event, data) };
    if judge(status, device != 0, &[GRAPHPOOL_STATUS_OK]) && blocks {
        assert!(seen.rest.is_empty() && seen.reserved == devices::stats().reserved_bytes);
        assert_live(caller, seen.live);
    }
}

pub fn save(caller: &mut Caller) {
    // Each file is flushed to the disk, which takes as long as a thousand other calls.
    if !caller.errs() {
        return;
    }
    let (device, folder) = (caller.device(), tempfile::tempdir().unwrap());
    let name = caller.choose(&["a.pickle", "a.json", "missing/a", ""]);
    let path = folder.path().join(name);
    let text = CString::new(path.as_os_str().as_bytes()).unwrap();
    let text = if caller.errs() { null() } else { text.as_ptr() };
    let expected = if name.contains('.') { GRAPHPOOL_STATUS_OK } else { GRAPHPOOL_STATUS_FILE };
    // SAFETY: `text` is null or a string.
    let status = unsafe { graphpool_save_snapshot(device, text) };
    if judge(status, device != 0 || text.is_null(), &[expected]) {
        let snapshot = Snapshot::open(path).unwrap();
        let live = snapshot.blocks().filter(|(_, block)| block.state == BlockState::Live);
        assert_live(caller, live.map(|(_, block)| (block.address, block.requested)).collect());
    }
}
