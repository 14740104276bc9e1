//! Snapshots as files: writing them, reading them back, and reading what others wrote.

mod bad_files;
mod foreign;
mod made_up;
mod writing;

use graphpool::snapshot::{Format, Snapshot};

const FORMATS: [Format; 2] = [Format::Pickle, Format::Json];

fn encode(snapshot: &Snapshot, format: Format) -> Vec<u8> {
    let mut bytes = Vec::new();
    snapshot.write(format, &mut bytes).unwrap();
    bytes
}

/// A file that PyTorch 2.11 wrote.
fn sample(name: &str) -> Snapshot {
    Snapshot::open(format!("tests/samples/{name}.pickle")).unwrap()
}

fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(6);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
