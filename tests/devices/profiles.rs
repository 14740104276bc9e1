//! Schedules, observers and dumps.

use std::fs;
use std::path::Path;
use std::sync::mpsc;

use graphpool::history::{Level, Phase, Schedule};
use graphpool::profile::{ProfileError, Profiler, Settings};
use graphpool::snapshot::{Action, Snapshot};
use graphpool::{Allocator, Buffer, GraphTree, TreeOptions};
use tempfile::{TempDir, tempdir};

use crate::rig::*;
use crate::story::*;

fn start(rig: &Rig, change: impl FnOnce(&mut Settings)) -> Profiler {
    let mut settings = Settings::default();
    change(&mut settings);
    Profiler::start(&rig.alloc, settings).unwrap()
}

/// Dumps as rank 3, into a new folder.
fn dumping(rig: &Rig, change: impl FnOnce(&mut Settings)) -> (Profiler, TempDir) {
    let folder = tempdir().unwrap();
    let profiler = start(rig, |settings| {
        (settings.enable_memory_snapshot, settings.rank) = (true, Some(3));
        settings.save_memory_snapshot_folder = folder.path().into();
        change(settings);
    });
    (profiler, folder)
}

fn names(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names: Vec<_> =
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

const FILE: &str = "rank3_memory_snapshot.pickle";

fn load(folder: &TempDir, dump: &str) -> Snapshot {
    consistent(Snapshot::open(folder.path().join(dump).join(FILE)).unwrap())
}

fn run_out(rig: &Rig) {
    rig.alloc.set_limit(Some(8 << 20));
    assert_eq!(out_of_memory(rig.alloc.allocate(9 * MIB, &rig.stream)).request, 9 << 20);
}

/// Fails a request of `mebibytes`, which must be more than 8.
fn fail_request(rig: &Rig, mebibytes: usize) {
    rig.alloc.set_limit(Some(8 << 20));
    out_of_memory(rig.alloc.allocate(mebibytes * MIB, &rig.stream));
}

/// The size of the latest request that failed in the history of `snapshot`, in MiB.
fn latest_failure(snapshot: &Snapshot) -> usize {
    *sizes(snapshot, Action::OutOfMemory).last().unwrap() as usize / MIB
}

suite! {
    fn a_schedule_records_only_its_active_steps(rig: &Rig) {
        let mut profiler = start(rig, |to| to.schedule = Some(Schedule::active(2).wait(2).warm_up(1).repeat(2)));
        for step in 1..=20 {
            if step == 9 {
                rig.alloc.pause_history();
            }
            drop(rig.buffer(step));
            rig.alloc.resume_history();
            assert!(profiler.step().unwrap().is_none());
        }
        let snapshot = consistent(rig.alloc.snapshot());
        assert_eq!(sizes(&snapshot, Action::Alloc), [4, 5, 10]);
        assert_eq!((profiler.phase(), snapshot.missing.skipped), (Phase::Done, 3 * 17));
    }

    fn a_profiler_cannot_be_swapped_and_puts_the_settings_back(rig: &Rig) {
        rig.alloc.set_history(Level::CallSite);
        let profiler = start(rig, |to| to.schedule = Some(Schedule::active(1).wait(5)));
        let second = Profiler::start(&rig.alloc, Settings::default());
        assert!(matches!(second, Err(ProfileError::AlreadyProfiling)));
        assert_eq!(rig.alloc.history().level, Level::Stacks);
        drop((rig.buffer(1), profiler));

        let _idle = start(rig, |_| {});
        drop(rig.buffer(2));
        assert_eq!(rig.alloc.history().level, Level::CallSite);
        assert_eq!(sizes(&consistent(rig.alloc.snapshot()), Action::Alloc), [2]);
    }

    fn a_scheduled_profile_leaves_out_a_trees_warm_up_with_one_warning(rig: &Rig) {
        for (wait, asked, expected) in [(0, false, (0, 1)), (0, true, (5, 0)), (3, false, (0, 0))] {
            let mut profiler = start(rig, |to| {
                (to.schedule, to.record_tree_warm_ups) = (Some(Schedule::active(9).wait(wait)), asked);
            });
            let mut tree = GraphTree::with_options(&rig.alloc, TreeOptions::default().first_run_outside(true));
            let warned = warnings(|| for _ in 0..5 {
                let body = |_| rig.scratch(777).map(|()| vec![rig.filled(512, 1)]);
                tree.run(0, &rig.stream, [] as [&Buffer; 0], body).unwrap();
                drop(rig.buffer(5));
                profiler.step().unwrap();
            });
            let sizes = sizes(&consistent(rig.alloc.snapshot()), Action::Alloc);
            let count = |bytes| sizes.iter().filter(|&&size| size == bytes).count();
            assert_eq!(((count(777), warned), count(5) as u64), (expected, 5 - wait));
        }
    }

    fn an_observer_can_use_the_allocator_and_cannot_hide_the_error(rig: &Rig) {
        let ((sender, seen), alloc, stream) = (mpsc::channel(), rig.alloc.clone(), rig.stream.clone());
        let _faulty = rig.alloc.on_out_of_memory(|_| std::panic::resume_unwind(Box::new(())));
        let observer = rig.alloc.on_out_of_memory(move |failed| {
            alloc.trim().unwrap();
            let results = [MIB, 10 * MIB].map(|bytes| alloc.allocate(bytes, &stream).is_ok());
            sender.send((failed.report().request, results)).unwrap();
        });
        run_out(rig);
        drop(observer);
        run_out(rig);
        assert_eq!(Vec::from_iter(seen), [(9 << 20, [true, false])]);
    }

    fn dumps_are_off_by_default(rig: &Rig) {
        let (mut profiler, folder) = dumping(rig, |to| to.enable_memory_snapshot = false);
        (0..10).for_each(|_| _ = profiler.step().unwrap());
        run_out(rig);
        assert!(names(&folder).is_empty() && rig.alloc.history().level == Level::Off);
    }

    fn steps_count_from_one_or_from_the_resumed_step(rig: &Rig) {
        for (resumed, steps, step) in [(0, 10, 10), (0, 19, 10), (25, 5, 30)] {
            let (mut profiler, folder) = dumping(rig, |to| to.resumed_step = resumed);
            let paths: Vec<_> = (0..steps).filter_map(|_| rig.scratch(64).ok().and(profiler.step().unwrap())).collect();
            let dump = format!("iteration_{step}");
            assert_eq!(paths, [folder.path().join(&dump).join(FILE)]);
            assert_eq!(names(folder.path().join(&dump)), [FILE]);
            let snapshot = load(&folder, &dump);
            assert_eq!((snapshot.rank, snapshot.step), (Some(3), Some(step)));
            assert_eq!(events(&snapshot, Action::Alloc).len() as u64, step - resumed);
        }
    }

    fn running_out_dumps_what_was_live_even_in_an_idle_step(rig: &Rig) {
        let (mut profiler, folder) = dumping(rig, |to| to.schedule = Some(Schedule::active(1).wait(9)));
        (0..3).for_each(|_| _ = profiler.step().unwrap());
        let _hoard = rig.buffer(5 * MIB);
        run_out(rig);
        assert!(profiler.take_exit_dump().unwrap().unwrap().exists());

        let snapshot = load(&folder, "iteration_3_exit");
        let last: Vec<_> = snapshot.events.iter().map(|event| (event.action, event.size >> 20)).collect();
        assert_eq!(last, [(Action::SegmentMap, 6), (Action::Alloc, 5), (Action::OutOfMemory, 9)]);
        let shortage = snapshot.out_of_memory.as_ref().unwrap();
        assert!(shortage.request == 9 << 20 && mentions(&snapshot, shortage.stack, "run_out"));
    }

    fn a_failed_dump_hides_no_error_and_stops_nothing(rig: &Rig) {
        let (mut profiler, folder) = dumping(rig, |to| to.profile_freq = 1);
        for obstacle in ["iteration_0_exit", "iteration_1"] {
            fs::write(folder.path().join(obstacle), "a file").unwrap();
        }
        run_out(rig);
        assert!(matches!(profiler.take_exit_dump(), Some(Err(ProfileError::Write { .. }))));
        assert!(profiler.step().unwrap_err().to_string().contains("iteration_1/rank3"));
        assert!(profiler.step().unwrap().unwrap().ends_with(Path::new("iteration_2").join(FILE)));
    }

    fn a_threshold_skips_periodic_dumps_while_usage_is_low(rig: &Rig) {
        let (mut profiler, folder) = dumping(rig, |to| (to.profile_freq, to.usage_threshold) = (1, 0.75));
        run_out(rig);
        let _held = [(); 4].map(|()| (rig.buffer(2 * MIB), profiler.step().unwrap()));
        assert_eq!(names(&folder), ["iteration_0_exit", "iteration_3", "iteration_4"]);
    }

    fn the_disk_cap_deletes_only_our_own_oldest_dumps(rig: &Rig) {
        let set_up = |cap| move |to: &mut Settings| {
            (to.profile_freq, to.history, to.max_disk_bytes) = (1, Some(Level::Off), cap);
        };
        let _live = rig.buffer(512);
        let (mut profiler, _folder) = dumping(rig, set_up(None));
        let one = fs::metadata(profiler.step().unwrap().unwrap()).unwrap().len();
        drop(profiler);

        let (mut profiler, folder) = dumping(rig, set_up(Some(one * 5 / 2)));
        let [first, second] = [(); 2].map(|()| profiler.step().unwrap().unwrap());
        let other_rank = first.with_file_name("rank4_memory_snapshot.pickle");
        fs::copy(&first, &other_rank).unwrap();
        fs::write(&second, "no longer ours").unwrap();
        (0..4).for_each(|_| _ = profiler.step().unwrap());
        assert_eq!(names(&folder), ["iteration_1", "iteration_2", "iteration_5", "iteration_6"]);
        assert_eq!([first, other_rank, second].map(|path| path.exists()), [false, true, true]);
    }

    fn a_long_history_is_cut_to_fit_the_cap_and_says_so(rig: &Rig) {
        let (mut profiler, folder) = dumping(rig, |to| {
            (to.profile_freq, to.history_events, to.max_disk_bytes) = (1, 10_000, Some(100_000));
        });
        (1..=5000).for_each(|bytes| drop(rig.buffer(bytes)));
        let bytes = fs::metadata(profiler.step().unwrap().unwrap()).unwrap().len();
        assert!((50_000..=100_000).contains(&bytes), "{bytes}");
        let snapshot = load(&folder, "iteration_1");
        let (missing, kept) = (snapshot.missing, snapshot.events.len() as u64);
        assert_eq!((missing.overwritten, missing.trimmed + kept), (1 + 15_000 - 10_000, 10_000));
        assert_eq!(sizes(&snapshot, Action::Alloc).last(), Some(&5000));
    }

    fn a_periodic_dump_never_displaces_the_latest_failures(rig: &Rig) {
        let (mut profiler, folder) = dumping(rig, |to| {
            (to.profile_freq, to.history, to.max_disk_bytes) = (1, Some(Level::CallSite), Some(100_000));
        });
        let churn = || (1..=1000).for_each(|bytes| drop(rig.buffer(bytes)));
        run_out(rig);
        churn();
        let periodic = profiler.step().unwrap().unwrap();
        assert_eq!(names(&folder), ["iteration_0_exit", "iteration_1"]);
        let both = [periodic, profiler.take_exit_dump().unwrap().unwrap()];
        assert!(both.iter().map(|path| fs::metadata(path).unwrap().len()).sum::<u64>() <= 100_000);

        // This one fills the cap by itself.
        run_out(rig);
        assert!(profiler.step().unwrap_err().to_string().contains("iteration_1_exit"));
        assert_eq!(names(&folder), ["iteration_1_exit"]);
        fs::remove_dir_all(folder.path().join("iteration_1_exit")).unwrap();
        assert!(profiler.step().unwrap().is_some());
    }

    fn a_repeated_failure_displaces_only_its_own_dump(rig: &Rig) {
        let (mut profiler, folder) = dumping(rig, |to| {
            (to.profile_freq, to.history, to.max_disk_bytes) = (1, Some(Level::CallSite), Some(100_000));
        });
        profiler.step().unwrap();
        (1..=350).for_each(|bytes| drop(rig.buffer(bytes)));
        (0..2).for_each(|_| run_out(rig));
        assert!(fs::metadata(profiler.take_exit_dump().unwrap().unwrap()).unwrap().len() > 50_000);
        assert_eq!(names(&folder), ["iteration_1", "iteration_1_exit"]);
    }

    /// The cap has room for one dump, and a folder is in the way of the second.
    fn a_failed_dump_costs_no_earlier_one(rig: &Rig) {
        for (first_is_exit, second_is_exit) in [(false, false), (false, true), (true, true)] {
            let (mut profiler, folder) = dumping(rig, |to| {
                (to.profile_freq, to.history, to.max_disk_bytes) = (1, Some(Level::CallSite), Some(100_000));
                to.exit_dump_interval_secs = 0;
            });
            let mut dump = |is_exit| {
                (1..=1000).for_each(|bytes| drop(rig.buffer(bytes)));
                if is_exit {
                    run_out(rig);
                }
                let periodic = profiler.step();
                profiler.take_exit_dump().unwrap_or_else(|| periodic.map(Option::unwrap))
            };
            let first = dump(first_is_exit).unwrap();
            let contents = fs::read(&first).unwrap();
            for blocked in ["iteration_1_exit", "iteration_2"] {
                fs::create_dir_all(folder.path().join(blocked).join(FILE)).unwrap();
            }
            assert!(matches!(dump(second_is_exit), Err(ProfileError::Write { .. })));
            assert!(fs::read(&first).unwrap() == contents);

            let third = dump(second_is_exit).unwrap();
            assert!(third.exists() && !first.exists(), "a dump that succeeds still makes room");
        }
    }

    /// Each dump logs one warning. The sizes all differ, and the server asks for the dump each time.
    fn a_server_that_handles_failures_does_not_pay_for_a_dump_each_time(rig: &Rig) {
        let (mut profiler, folder) = dumping(rig, |to| (to.profile_freq, to.exit_dump_interval_secs) = (1000, 3600));
        let mut taken = 0;
        let dumps = warnings(|| for step in 0..50 {
            fail_request(rig, 9 + step);
            taken += profiler.take_exit_dump().into_iter().flatten().count();
            profiler.step().unwrap();
        });
        assert_eq!((dumps, taken), (3, 3));
        assert_eq!(names(&folder), ["iteration_0_exit", "iteration_1_exit", "iteration_2_exit"]);
    }

    fn the_failure_that_ends_a_program_is_dumped_after_many_that_were_handled(rig: &Rig) {
        for asks in [false, true] {
            let (mut profiler, folder) = dumping(rig, |_| {});
            (0..10).for_each(|_| fail_request(rig, 9));
            profiler.step().unwrap();
            let hoard = rig.buffer(5 * MIB);
            fail_request(rig, 77);
            drop(hoard);
            assert_eq!(names(&folder), ["iteration_0_exit"]);
            if asks {
                let path = profiler.take_exit_dump().unwrap().unwrap();
                assert_eq!(path, folder.path().join("iteration_1_exit").join(FILE));
            }
            assert_eq!(warnings(|| drop(profiler)), usize::from(!asks));
            let snapshot = load(&folder, "iteration_1_exit");
            assert_eq!((latest_failure(&snapshot), sizes(&snapshot, Action::Alloc)), (77, vec![5 << 20]));
        }
    }

    fn a_late_dump_that_cannot_show_its_failure_replaces_no_other(rig: &Rig) {
        let (mut profiler, folder) = dumping(rig, |to| to.history_events = 100);
        (9..=11).for_each(|size| fail_request(rig, size));
        (1..=1000).for_each(|bytes| drop(rig.buffer(bytes)));
        let error = profiler.take_exit_dump().unwrap().unwrap_err().to_string();
        assert!(error.contains("the history does not reach back"), "{error}");
        assert_eq!(latest_failure(&load(&folder, "iteration_0_exit")), 10);
    }

    fn with_no_interval_every_failure_is_dumped_at_once(rig: &Rig) {
        let (_profiler, folder) = dumping(rig, |to| to.exit_dump_interval_secs = 0);
        for size in 9..14 {
            fail_request(rig, size);
            assert_eq!(load(&folder, "iteration_0_exit").out_of_memory.unwrap().request, (size * MIB) as u64);
        }
    }

    fn two_allocators_cannot_write_over_each_others_dumps(rig: &Rig) {
        let ((first, folder), other) = (dumping(rig, |_| {}), Allocator::new(&rig.device));
        let start = |alloc, rank| {
            let mut settings = Settings::default();
            (settings.enable_memory_snapshot, settings.rank) = (true, Some(rank));
            settings.save_memory_snapshot_folder = folder.path().join(".");
            Profiler::start(alloc, settings).map(drop)
        };
        assert!(matches!(start(&rig.alloc, 3), Err(ProfileError::AlreadyProfiling)));
        assert!(matches!(start(&other, 3), Err(ProfileError::SameFiles { rank: 3, .. })));
        start(&other, 4).unwrap();
        drop(first);
        start(&other, 3).unwrap();
    }
}
