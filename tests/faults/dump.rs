//! Dumps, which are wanted most when the device is failing.

use graphpool::history::Level;
use graphpool::profile::{Profiler, Settings};
use graphpool::snapshot::{BlockState, Snapshot};

use crate::allocation::runs_out;
use crate::story::consistent;
use crate::sweep::*;
use crate::{KIB, MIB};

#[test]
fn on_a_schedule_and_on_running_out() {
    sweep(CALLS, &[AUDIT], |run| {
        let (pool, main) = (run.alloc.private_pool(), &run.main);
        let (folder, mut settings) = (tempfile::tempdir().unwrap(), Settings::default());
        (settings.enable_memory_snapshot, settings.profile_freq) = (true, 1);
        (settings.history, settings.rank) = (Some(Level::CallSite), Some(0));
        settings.save_memory_snapshot_folder = folder.path().into();
        let mut profiler = Profiler::start(&run.alloc, settings).unwrap();
        run.set_limit(8);

        let held = run.step(|| run.filled(main, 777, 1))?;
        let open = |path| {
            let dump = consistent(Snapshot::open(path).unwrap());
            let found = dump.blocks().find(|(_, block)| block.address == held.address());
            assert_eq!(found.map(|(_, b)| (b.state, b.requested)), Some((BlockState::Live, 777)));
            dump
        };
        run.step(|| {
            runs_out(pool.capture(main, |_| {
                let _scratch = run.filled(main, KIB, 2)?;
                run.alloc.allocate(5 * MIB, main)
            }))
        })?;
        let exit = open(profiler.take_exit_dump().unwrap().unwrap());
        assert_eq!(exit.out_of_memory.unwrap().request, 5 * MIB as u64);
        // In an outage, this is written with every call failing.
        assert!(open(profiler.step().unwrap().unwrap()).out_of_memory.is_none());
        Ok(())
    });
}
