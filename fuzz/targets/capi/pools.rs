//! Pools, the live check and checkpoints.

use std::collections::BTreeSet;
use std::ffi::c_void;
use std::ptr::{null, null_mut};

use crate::caller::{Caller, PoolId, judge, make, succeeds, take};
use crate::header::*;

pub fn create(caller: &mut Caller) {
    let (device, name) = (caller.device(), caller.text());
    let id = caller.choose(&[None, None, Some((0, 1)), Some((1, 0)), Some((!0, !0)), Some((0, 0))]);
    let made = make(caller, |out| {
        // SAFETY: each pointer is null or alive, and `name` is a string.
        let status = unsafe {
            match id {
                Some((first, second)) => graphpool_pool_create_with_id(device, first, second, out),
                None => graphpool_pool_create(device, name, out),
            }
        };
        judge(status, device != 0 || out.is_null() || id == Some((0, 0)), &[GRAPHPOOL_STATUS_OK])
    });
    caller.pools_made += 1;
    caller.pools.extend(made.map(|pool| (pool, caller.pools_made)));
}

pub fn release(caller: &mut Caller) {
    let index = caller.index(caller.pools.len());
    let (pool, id) = take(&mut caller.pools, index);
    // SAFETY: the handle is null, or alive and now forgotten.
    succeeds(unsafe { graphpool_pool_release(pool) });
    if caller.filtered.contains(&id) {
        let graphs = caller.graphs.iter_mut().map(|(_, blocks)| blocks);
        for blocks in graphs.chain(&mut caller.capture) {
            blocks.retain(|block| block.pool != Some(id));
        }
    }
}

/// What the caller says is live in a pool.
pub struct Declared {
    addresses: Vec<u64>,
    is_null: bool,
    pub is_exact: bool,
}

impl Declared {
    pub fn new(caller: &mut Caller, pool: PoolId) -> Self {
        let live = caller.addresses_of(pool);
        let mut addresses = live.clone();
        if caller.errs() {
            addresses.pop();
        }
        while caller.errs() {
            addresses.push(caller.address());
        }
        let distinct = BTreeSet::from_iter(addresses.iter().filter(|&&address| address != 0));
        Self { is_exact: distinct.into_iter().eq(&live), is_null: caller.errs(), addresses }
    }

    pub fn first(&self) -> *const u64 {
        if self.is_null { null() } else { self.addresses.as_ptr() }
    }

    pub fn count(&self) -> usize {
        self.addresses.len()
    }

    pub fn is_bad(&self) -> bool {
        self.is_null && self.count() > 0
    }
}

pub fn check_live(caller: &mut Caller) {
    let (pool, id) = caller.pool();
    let declared = Declared::new(caller, id);
    // SAFETY: each pointer is null or alive, and the count is the array's.
    let status = unsafe { graphpool_pool_check_live(pool, declared.first(), declared.count()) };
    let expected = if declared.is_exact { GRAPHPOOL_STATUS_OK } else { GRAPHPOOL_STATUS_LEAK };
    judge(status, pool.is_null() || declared.is_bad(), &[expected]);
}

pub fn take_checkpoint(caller: &mut Caller) {
    let (pool, id) = caller.pool();
    let expected =
        if caller.has_scope(id) { GRAPHPOOL_STATUS_CAPTURE } else { GRAPHPOOL_STATUS_OK };
    let made = make(caller, |out| {
        // SAFETY: each pointer is null or alive.
        let status = unsafe { graphpool_checkpoint_take(pool, out) };
        judge(status, pool.is_null() || out.is_null(), &[expected])
    });
    let blocks = caller.blocks_of(id).into_iter().collect();
    caller.checkpoints.extend(made.map(|checkpoint| (checkpoint, (id, blocks))));
}

pub fn restore(caller: &mut Caller) {
    unsafe extern "C" fn note(data: *mut c_void, address: u64, is_live: bool) {
        // SAFETY: `data` is `visits` below.
        unsafe { &mut *data.cast::<Vec<_>>() }.push((is_live, address));
    }

    let (index, (pool, id)) = (caller.index(caller.checkpoints.len()), caller.pool());
    let (checkpoint, (source, saved)) =
        index.map_or((null_mut(), Default::default()), |index| caller.checkpoints[index].clone());
    let (visit, mut visits) = ((!caller.errs()).then_some(note as _), Vec::<(bool, u64)>::new());
    // SAFETY: each handle is null or alive, and `note` accepts `visits`.
    let status =
        unsafe { graphpool_checkpoint_restore(checkpoint, pool, visit, (&raw mut visits).cast()) };
    let before = caller.blocks_of(id);
    let allowed: &[_] = if caller.has_scope(id) {
        &[GRAPHPOOL_STATUS_CAPTURE]
    } else {
        &[GRAPHPOOL_STATUS_OK, GRAPHPOOL_STATUS_CONFLICT]
    };
    if !judge(status, checkpoint.is_null() || pool.is_null() || source != id, allowed) {
        return assert_eq!(visits, []);
    }

    caller.live.retain(|block| block.pool != Some(id));
    saved.iter().for_each(|&block| caller.add(block));
    caller.freed.extend(before.iter().map(|block| block.address));
    if visit.is_some() {
        let (freed, live) = visits.split_at(visits.len() - saved.len());
        assert!(live.iter().copied().eq(saved.iter().map(|block| (true, block.address))));
        let was_freed = |address| freed.contains(&(false, address));
        assert!(before.iter().all(|block| saved.contains(block) || was_freed(block.address)));
        assert_eq!(before.iter().filter(|block| was_freed(block.address)).count(), freed.len());
    }
}

pub fn release_checkpoint(caller: &mut Caller) {
    let index = caller.index(caller.checkpoints.len());
    // SAFETY: the handle is null, or alive and now forgotten.
    succeeds(unsafe { graphpool_checkpoint_release(take(&mut caller.checkpoints, index).0) });
}
