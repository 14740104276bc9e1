//! A tree that warms up, records, replays, branches and evicts.

use graphpool::{Buffer, GraphTree, Input, Result, TreeOptions, TreeStats};

use crate::sweep::*;
use crate::{KIB, MIB};

/// Runs a trunk and one of `branches` in each step, on that step's own input, and returns the tree's account.
fn train(run: &Run, options: TreeOptions, branches: &[&'static str]) -> Result<TreeStats> {
    let (mut tree, main) = (GraphTree::with_options(&run.alloc, options), &run.main);
    let body = |inputs: Vec<Buffer>| run.chain(&inputs[0]).map(|output| vec![output]);
    let weights = run.step(|| run.filled(main, KIB, 9))?;
    for (tag, &branch) in (1..).zip(branches) {
        tree.step();
        let input = run.unharmed(|| run.filled(main, KIB, tag))?;
        // A call restores the pool before it records, so a failure may change which blocks count as live.
        let features = run.step_with(
            || tree.run("trunk", main, [(&input).into(), Input::fixed(&weights)], body),
            || run.assert_holds(&input, main, tag),
        )?;
        let logits = run.step_with(
            || tree.run(branch, main, [&features[0]], body),
            || run.assert_holds(&features[0], main, tag),
        )?;
        run.assert_holds(&logits[0], main, tag);
        run.assert_holds(&features[0], main, tag);
    }
    // A call that has failed is not counted.
    let stats = tree.stats();
    let calls = stats.warm_ups + stats.recordings + stats.replays + stats.uncaptured_for_budget;
    assert_eq!(calls, 2 * branches.len() as u64);
    Ok(stats)
}

#[test]
fn a_path_is_warmed_up_recorded_and_replayed() {
    sweep(ALL, &[AUDIT, FULL], |run| {
        let stats = train(run, TreeOptions::default(), &["head"; 3])?;
        assert_eq!((stats.warm_ups, stats.recordings, stats.replays), (2, 2, 2));
        Ok(())
    });
}

#[test]
fn a_new_branch_evicts_the_old() {
    sweep(ALL, &[AUDIT], |run| {
        let stats = train(run, TreeOptions::default().max_graphs(2), &["a", "a", "b", "b", "b"])?;
        assert_eq!((stats.graphs, stats.evicted_for_graphs), (2, 1));
        Ok(())
    });
}

#[test]
fn a_graph_is_over_the_budget() {
    sweep(ALL, &[AUDIT], |run| {
        let stats = train(run, TreeOptions::default().max_bytes(MIB as u64), &["head"; 3])?;
        assert!(stats.graphs == 0 && stats.uncaptured_for_budget > 0, "{stats:?}");
        Ok(())
    });
}
