//! Our own files.

use std::fs;
use std::io::ErrorKind;
use std::num::NonZeroU32;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::sync::Arc;

use graphpool::snapshot::{
    Action, BlockState, Event, Format, PoolIndex, PoolInfo, Shortage, Snapshot, StackId,
};
use proptest::prelude::*;

use crate::made_up::{history, with};
use crate::{FORMATS, encode, sample, seeded};

/// Has something other than the default in every field.
fn full(number: u64, text: &str) -> Snapshot {
    let mut snapshot = history(40, 3);
    let stacks = Arc::make_mut(&mut snapshot.stacks);
    let frames = [stacks.add_frame(text, None, None), stacks.add_frame("f", Some(text), Some(!0))];
    let (stack, pool) = (stacks.add_stack(&frames), Some(PoolIndex::new(1)));
    (snapshot.rank, snapshot.step) = (Some(3), Some(number));
    let device = &mut snapshot.device;
    (device.index, device.name) = (2, Some(text.into()));
    (device.capacity, device.limit) = (Some(80 << 30), Some(number));
    snapshot.pools.push(with(|p: &mut PoolInfo| (p.id, p.name) = ((number, 1), Some(text.into()))));
    snapshot.notes = vec!["unused".into(), format!("step {text}")];
    let missing = &mut snapshot.missing;
    (missing.overwritten, missing.trimmed, missing.gaps, missing.skipped) = (number, 2, 3, 4);
    (missing.bridged, missing.stacks_dropped, missing.unknown) = (5, 6, 7);
    snapshot.out_of_memory = Some(with(|shortage: &mut Shortage| {
        (shortage.request, shortage.pool, shortage.stack) = (number, pool, stack);
        (shortage.device_free, shortage.hidden_by_capture) = (Some(9), true);
    }));
    let segment = &mut snapshot.segments[0];
    (segment.stream, segment.expandable, segment.small) = (number, true, true);
    let mut free = segment.blocks.iter_mut().filter(|block| block.state == BlockState::Free);
    free.next().unwrap().state = BlockState::Pending;
    free.next().unwrap().state = BlockState::GraphHeld;
    use Action::*;
    for action in [SegmentAlloc, SegmentFree, SegmentMap, SegmentUnmap, OutOfMemory, Snapshot] {
        snapshot.events.push(with(|event: &mut Event| {
            (event.action, event.address, event.stream) = (action, number, number);
            (event.stack, event.note) = (stack, NonZeroU32::new(2));
        }));
    }
    snapshot
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn a_snapshot_comes_back_whole(number: u64, shift in 0..64, text in "(?s).{0,300}") {
        let snapshot = full(number >> shift, &text);
        for format in FORMATS {
            prop_assert_eq!(&Snapshot::read(&encode(&snapshot, format)[..]).unwrap(), &snapshot);
        }
    }

    #[test]
    fn a_capped_file_fits_and_accounts_for_what_it_lost(cap in 25_000..90_000u64, format in 0..2usize) {
        let (whole, format) = (history(600, 40), FORMATS[format]);
        let mut capped = whole.clone();
        let size = capped.shrink_to(format, cap).unwrap();
        let file = encode(&capped, format);
        prop_assert!(size == file.len() as u64 && size <= cap);

        let read = Snapshot::read(&file[..]).unwrap();
        let kept = &whole.events[read.missing.trimmed as usize..];
        prop_assert_eq!(read.events.len(), kept.len());
        for (new, old) in read.events.iter().zip(kept) {
            prop_assert_eq!((new.action, new.address), (old.action, old.address));
            prop_assert!(read.stacks.frames(new.stack).eq(whole.stacks.frames(old.stack)));
        }
        let blocks = read.blocks().zip(whole.blocks());
        let bare = blocks.filter(|((_, new), (_, old))| {
            !read.stacks.frames(new.stack).eq(whole.stacks.frames(old.stack))
        });
        prop_assert_eq!(bare.count() as u64, read.missing.stacks_dropped);
        prop_assert!(read.missing.stacks_dropped == 0 || kept.is_empty());
    }
}

#[test]
fn empty_long_and_foreign_snapshots_come_back_whole() {
    let foreign =
        ["out-of-memory", "two-streams-expandable", "workspace-in-graph-pool"].map(sample);
    for snapshot in [Snapshot::default(), history(2500, 300)].into_iter().chain(foreign) {
        for format in FORMATS {
            assert_eq!(Snapshot::read(&encode(&snapshot, format)[..]).unwrap(), snapshot);
        }
    }
}

#[test]
fn an_event_costs_the_same_however_deep_its_stack() {
    let size = |events| encode(&history(events, 200), Format::Pickle).len();
    assert!(size(20_000) - size(10_000) < 10_000 * 70);
    let file = encode(&history(1000, 200), Format::Pickle);
    assert_eq!(file.windows(10).filter(|text| text == b"level_7.rs").count(), 1);
}

#[test]
fn a_cap_drops_no_more_than_it_must() {
    let whole = history(5000, 20);
    let size = encode(&whole, Format::Pickle).len() as u64;
    let mut snapshot = whole.clone();
    assert_eq!((snapshot.shrink_to(Format::Pickle, size).unwrap(), &snapshot), (size, &whole));
    assert!(snapshot.shrink_to(Format::Pickle, size / 2).unwrap() > size / 2 * 99 / 100);
}

#[test]
fn a_cap_that_cannot_be_met_changes_nothing() {
    let mut snapshot = full(1, "a");
    let error = snapshot.shrink_to(Format::Pickle, 100).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::FileTooLarge);
    assert!(error.to_string().ends_with("the cap is 100 B"), "{error}");
    assert_eq!(snapshot, full(1, "a"));
}

#[test]
fn a_failed_save_leaves_the_old_file_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let (path, good) = (folder.path().join("memory.JSON"), history(10, 2));
    good.save(&path).unwrap();
    assert!(fs::read(&path).unwrap().starts_with(br#"{"graphpool":{"version":1,"#));

    let (mut no_pool, mut no_stack) = (good.clone(), good.clone());
    no_pool.pools.clear();
    no_stack.stacks = Arc::default();
    assert_ne!(no_stack.events[0].stack, StackId::NONE);
    for bad in [no_pool, no_stack] {
        assert_eq!(bad.save(&path).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    assert_eq!(Snapshot::open(&path).unwrap(), good);
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}

#[test]
fn a_save_replaces_only_a_file_and_keeps_it_private() {
    let folder = tempfile::tempdir().unwrap();
    let [path, link] = ["private", "link"].map(|name| folder.path().join(name));
    fs::write(&path, "old").unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
    symlink(&path, &link).unwrap();

    assert_eq!(history(10, 2).save(&link).unwrap_err().kind(), ErrorKind::AlreadyExists);
    assert!(link.is_symlink() && fs::read(&path).unwrap() == b"old");
    history(10, 2).save(&path).unwrap();
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
}
