//! Running a test under many schedules.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use shuttle::scheduler::{PctScheduler, RandomScheduler, Scheduler};
use shuttle::{Config, Runner};

type Outcomes = BTreeMap<&'static str, u64>;

/// Runs `body` under `RACE_SCHEDULES` schedules (600 by default) from `RACE_SEED`, and gives it each one's
/// number. A third switch threads at random; the rest hold threads up at one or two random points.
///
/// Returns how often `body` gave each outcome.
pub fn explore(body: impl Fn(u64) -> &'static str + Send + Sync + 'static) -> Outcomes {
    // The locks in the allocator's statics can belong to one execution at a time.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().expect("an earlier test has failed, and may have left locks held");

    let setting = |name, default| {
        std::env::var(name).map_or(default, |value| value.parse().expect("a number"))
    };
    let (seed, each) = (setting("RACE_SEED", 1), setting("RACE_SCHEDULES", 600) as usize / 3);
    let schedulers: [Box<dyn Scheduler + Send>; 3] = [
        Box::new(RandomScheduler::new_from_seed(seed, each)),
        Box::new(PctScheduler::new_from_seed(seed, 2, each)),
        Box::new(PctScheduler::new_from_seed(seed, 3, each)),
    ];
    let (body, outcomes) = (Arc::new(body), Arc::new(Mutex::new(Outcomes::new())));
    for scheduler in schedulers {
        let (body, outcomes, mut config) = (body.clone(), outcomes.clone(), Config::new());
        config.stack_size = 1 << 20;
        Runner::new(scheduler, config).run(move || {
            graphpool::forget_thread_locals();
            let number = outcomes.lock().unwrap().values().sum();
            let outcome = body(number);
            *outcomes.lock().unwrap().entry(outcome).or_default() += 1;
        });
    }
    outcomes.lock().unwrap().clone()
}
