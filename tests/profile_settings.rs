//! Reading a `[profiling]` table.

use graphpool::history::{Level, Schedule};
use graphpool::profile::Settings;

fn parse(text: &str) -> Result<Settings, String> {
    #[derive(serde::Deserialize)]
    struct Config {
        #[serde(default)]
        profiling: Settings,
    }
    let config = toml::from_str::<Config>(text).map_err(|error| error.message().to_owned())?;
    Ok(config.profiling)
}

#[test]
fn what_is_left_out_has_its_default() {
    for text in ["", "[profiling]"] {
        let settings = parse(text).unwrap();
        assert_eq!(settings, Settings::default());
        assert_eq!((settings.enable_memory_snapshot, settings.profile_freq), (false, 10));
        assert_eq!(settings.save_memory_snapshot_folder.as_os_str(), "memory_snapshot");
    }
}

#[test]
fn every_key_reaches_its_setting() {
    let settings = parse(
        "[profiling]
        enable_memory_snapshot = true
        save_memory_snapshot_folder = 'My Dumps'
        profile_freq = 2
        resumed_step = 3
        rank = 4
        usage_threshold = 0.5
        max_disk_bytes = 6_000_000_000
        history = 'call_site'
        history_events = 7
        history_max_bytes = 8_000_000
        wait = 9
        warm_up = 10
        active = 11
        repeat = 12
        record_tree_warm_ups = true",
    );
    let mut all = Settings::default();
    (all.enable_memory_snapshot, all.save_memory_snapshot_folder) = (true, "My Dumps".into());
    (all.profile_freq, all.resumed_step, all.rank) = (2, 3, Some(4));
    (all.usage_threshold, all.max_disk_bytes) = (0.5, Some(6_000_000_000));
    (all.history, all.history_events) = (Some(Level::CallSite), 7);
    (all.history_max_bytes, all.record_tree_warm_ups) = (8_000_000, true);
    all.schedule = Some(Schedule::active(11).wait(9).warm_up(10).repeat(12));
    assert_eq!(settings.unwrap(), all);
}

#[test]
fn the_interval_between_dumps_on_out_of_memory_can_be_set() {
    assert_eq!(Settings::default().exit_dump_interval_secs, 60);
    let settings = parse("[profiling]\nexit_dump_interval_secs = 5").unwrap();
    assert_eq!(settings.exit_dump_interval_secs, 5);
}

#[test]
fn a_mistake_is_an_error_that_says_what_is_right() {
    for (line, expected) in [
        ("profile_frequency = 5", "did you mean `profile_freq`?"),
        ("enable-memory-snapshots = true", "did you mean `enable_memory_snapshot`?"),
        ("memory_snapshot_folder = 'x'", "did you mean `save_memory_snapshot_folder`?"),
        ("WarmUp = 1", "did you mean `warm_up`?"),
        ("colour = 1", "the settings are enable_memory_snapshot, save_"),
        ("profile_freq = 0", "`profile_freq` must be at least 1, but it is 0"),
        ("profile_freq = -5", "`profile_freq` must be a whole number, 0 or more, but it is \"-5\""),
        ("max_disk_bytes = '5 GB'", "`max_disk_bytes` must be a whole number"),
        ("usage_threshold = 90", "must be a fraction from 0 to 1, but it is 90.0"),
        ("enable_memory_snapshot = 'perhaps'", "must be true or false"),
        ("history_max_bytes = 64", "must be at least 1048576"),
        ("active = 0", "`active` must be at least 1"),
        ("rank = [0, 1]", "`rank` must be a number, a string, true or false, but it is [0,1]"),
        ("schedule = { wait = 1 }", "`schedule` is not a profiling setting"),
    ] {
        let error = parse(&format!("[profiling]\n{line}")).unwrap_err();
        assert!(error.contains(expected), "{line}: {error}");
    }
}

#[test]
fn a_folder_in_a_table_keeps_the_space_around_it() {
    let settings = parse("[profiling]\nsave_memory_snapshot_folder = ' dumps '").unwrap();
    assert_eq!(settings.save_memory_snapshot_folder.as_os_str(), " dumps ");
}
