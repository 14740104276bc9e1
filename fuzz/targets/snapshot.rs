//! The reader of pickles and JSON. What it accepts is a sound snapshot, which comes back equal from both
//! formats and can be fitted under a cap. What it refuses gets a cause that is safe to print.
#![no_main]

use std::collections::HashSet;
use std::io::ErrorKind;
use std::path::Path;

use graphpool::snapshot::{Action, Format, ReadError, Snapshot};

const FORMATS: [Format; 2] = [Format::Pickle, Format::Json];

libfuzzer_sys::fuzz_target!(
    init: {
        if let Some(folder) = std::env::var_os("SNAPSHOT_SEEDS") {
            write_seeds(folder.as_ref());
        }
    },
    |file: &[u8]| match Snapshot::read_devices(file) {
        Ok(devices) => {
            assert!(!devices.is_empty());
            assert!(devices.is_sorted_by(|a, b| a.device.index < b.device.index));
            for snapshot in devices {
                assert_sound(&snapshot);
                let sizes = FORMATS.map(|format| round_trip(&snapshot, format));
                // Shrinking writes the file many times over.
                if file.len().is_multiple_of(16) {
                    let format = file.len() / 16 % 2;
                    shrink(snapshot, FORMATS[format], sizes[format] * 7 / 8);
                }
            }
        }
        Err(ReadError::Io(error)) => panic!("bytes in memory gave an I/O error: {error}"),
        Err(error) => assert!(!error.to_string().contains(char::is_control), "{error:?}"),
    }
);

/// What the types' docs promise, and the command line relies on.
fn assert_sound(snapshot: &Snapshot) {
    let ids = HashSet::<_>::from_iter(snapshot.pools.iter().map(|pool| pool.id));
    assert_eq!(ids.len(), snapshot.pools.len());
    let notes = HashSet::<_>::from_iter(snapshot.notes.iter().filter(|note| !note.is_empty()));
    assert_eq!(notes.len(), snapshot.notes.len());

    assert!(snapshot.segments.is_sorted_by_key(|segment| segment.address));
    for segment in &snapshot.segments {
        let mut end = segment.address;
        for block in &segment.blocks {
            assert!(block.address == end && block.requested <= block.size);
            end = end.strict_add(block.size);
        }
        assert_eq!(end - segment.address, segment.size);
    }

    let moves = snapshot.events.iter();
    let moves =
        moves.filter(|event| !matches!(event.action, Action::OutOfMemory | Action::Snapshot));
    let mut sizes = moves.map(|event| event.size).chain(snapshot.segments.iter().map(|s| s.size));
    assert!(sizes.try_fold(0, u64::checked_add).is_some());
}

/// Returns the file's size.
fn round_trip(snapshot: &Snapshot, format: Format) -> u64 {
    let mut file = Vec::new();
    snapshot.write(format, &mut file).unwrap();
    assert_eq!(&Snapshot::read(&file[..]).unwrap(), snapshot);
    file.len() as u64
}

fn shrink(whole: Snapshot, format: Format, cap: u64) {
    let mut shrunk = whole.clone();
    match shrunk.shrink_to(format, cap) {
        Ok(size) => {
            assert!(size <= cap && size == round_trip(&shrunk, format));
            let lost = (whole.events.len() - shrunk.events.len()) as u64;
            assert_eq!(shrunk.missing.trimmed, whole.missing.trimmed.saturating_add(lost));
        }
        Err(error) => assert_eq!((error.kind(), shrunk), (ErrorKind::FileTooLarge, whole)),
    }
}

/// The samples are all PyTorch's, and so long that a mutation seldom hits what matters. This adds short
/// versions of them in our own formats.
fn write_seeds(folder: &Path) {
    for name in ["out-of-memory", "two-streams-expandable", "workspace-in-graph-pool"] {
        let samples = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/samples");
        let mut snapshot = Snapshot::open(format!("{samples}/{name}.pickle")).unwrap();
        snapshot.segments.sort_by_key(|segment| segment.blocks.len());
        snapshot.segments.truncate(1);
        snapshot.events.drain(..snapshot.events.len() - 4);
        snapshot.out_of_memory = Some(Default::default());
        snapshot.shrink_to(Format::Pickle, 2000).unwrap();
        for extension in ["pickle", "json"] {
            snapshot.save(folder.join(format!("short-{name}.{extension}"))).unwrap();
        }
    }
}
