//! The last drop against an upgrade.

use graphpool::history::Level;

use crate::rig::*;

/// The dropping thread goes on to allocate the same bytes, or to give the whole lane back first.
fn drop_and_upgrade(rig: Rig, number: u64) -> &'static str {
    let buffer = rig.filled(&rig.main, 1);
    let weak = buffer.downgrade();
    let dropper = rig.spawn(move |rig| {
        drop(buffer);
        if number.is_multiple_of(2) {
            rig.alloc.trim().unwrap();
        }
        rig.filled(&rig.main, 2)
    });
    let upgrader = rig.spawn(move |_| weak.upgrade());
    let (twin, upgraded) = (dropper.join().unwrap(), upgrader.join().unwrap());

    assert_eq!(rig.alloc.stats().live_blocks, 1 + u64::from(upgraded.is_some()));
    assert_holds(&twin, &rig.main, 2);
    upgraded.inspect(|buffer| assert_holds(buffer, &rig.main, 1)).map_or("dead", |_| "upgraded")
}

#[test]
fn the_last_drop_against_an_upgrade() {
    race(&["dead", "upgraded"], drop_and_upgrade);
}

/// This drop unlocks its lane half way, to take its stack.
#[test]
fn the_last_drop_against_an_upgrade_with_stacks() {
    race(&["dead", "upgraded"], |rig, number| {
        rig.alloc.set_history(Level::Stacks);
        drop_and_upgrade(rig, number)
    });
}
