//! Snapshots of any length, without an allocator. The benchmark uses them too.

use graphpool::snapshot::{
    Action, Block, BlockState, Event, PoolIndex, PoolInfo, Segment, Snapshot, StackId, Stacks,
};

const BASE: u64 = 0x7F3A_4000_0000;
const SLOTS: u64 = 256;
const SLOT_BYTES: u64 = 4 << 20;

/// A default `T` with some fields set. Other crates cannot write these types as literals.
pub fn with<T: Default>(set: impl FnOnce(&mut T)) -> T {
    let mut value = T::default();
    set(&mut value);
    value
}

/// About `events` random allocations and frees, from `sites` stacks of 20 frames each.
pub fn history(events: usize, sites: u32) -> Snapshot {
    let mut stacks = Stacks::default();
    let sites: Vec<_> = (0..sites).map(|site| stack(&mut stacks, site)).collect();
    let mut snapshot = with::<Snapshot>(|snapshot| {
        snapshot.pools = vec![PoolInfo::default()];
        snapshot.stacks = stacks.into();
        snapshot.missing.began_mid_run = true;
    });
    let free =
        |slot| with::<Block>(|b| (b.address, b.size) = (BASE + slot * SLOT_BYTES, SLOT_BYTES));
    let mut blocks: Vec<_> = (0..SLOTS).map(free).collect();
    let mut random = fastrand::Rng::with_seed(1);
    while snapshot.events.len() < events {
        let slot = random.u64(..SLOTS);
        let block = &mut blocks[slot as usize];
        let actions: &[_] = if block.state == BlockState::Free {
            (block.state, block.requested) = (BlockState::Live, random.u64(1..=SLOT_BYTES));
            block.stack = sites[random.usize(..sites.len())];
            &[Action::Alloc]
        } else {
            &[Action::FreeRequested, Action::FreeCompleted]
        };
        for &action in actions {
            let time_us = 1_800_000_000_000_000 + 7 * snapshot.events.len() as u64;
            snapshot.events.push(with(|event: &mut Event| {
                (event.action, event.address, event.size) =
                    (action, block.address, block.requested);
                (event.stream, event.time_us) = (0x55D0_C0DE_1000, time_us);
                (event.pool, event.stack) = (Some(PoolIndex::new(0)), block.stack);
            }));
        }
        if actions != [Action::Alloc] {
            *block = free(slot);
        }
    }
    let size = SLOTS * SLOT_BYTES;
    snapshot.segments =
        vec![with(|s: &mut Segment| (s.address, s.size, s.blocks) = (BASE, size, blocks))];
    snapshot
}

fn stack(stacks: &mut Stacks, site: u32) -> StackId {
    let frames: Vec<_> = (0..20)
        .map(|depth| {
            // Stacks part ways near their inner ends.
            let line = 1 + site.checked_shr(2 * depth).unwrap_or(0);
            let file = format!("/home/user/engine/src/layers/level_{depth}.rs");
            stacks.add_frame(&format!("engine::level_{depth}::forward"), Some(&file), Some(line))
        })
        .collect();
    stacks.add_stack(&frames)
}
