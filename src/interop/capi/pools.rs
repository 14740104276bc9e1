//! Private pools, and the live check.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use super::arguments::{self, allocator, output, required, string};
use super::status::{Failure, Status, guard, release};
use crate::{Pool, PoolOptions};

/// Memory that only the scopes opened on it can use.
pub struct PoolHandle(pub(super) Pool);

/// Makes a pool, which takes no device memory yet. Reports call it `name`, or by a number if that is null.
///
/// # Safety
/// `name` must be null or a string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn graphpool_pool_create(
    device: i32,
    name: *const c_char,
    out: Option<&mut MaybeUninit<Option<Box<PoolHandle>>>>,
) -> Status {
    // SAFETY: the caller's duty.
    let name = unsafe { string(name) };
    let options = PoolOptions::default();
    create(
        device,
        name.into_iter().fold(options, |all, name| all.name(name.to_string_lossy())),
        out,
    )
}

/// Like `graphpool_pool_create`, for a framework that numbers its own pools. Snapshots and reports call
/// it `(first, second)`, and one of those must not be 0.
#[unsafe(no_mangle)]
pub extern "C" fn graphpool_pool_create_with_id(
    device: i32,
    first: u64,
    second: u64,
    out: Option<&mut MaybeUninit<Option<Box<PoolHandle>>>>,
) -> Status {
    let id = (first, second);
    if id == (0, 0) {
        let default = Failure::argument("the id (0, 0) is the default pool's".into());
        return guard(|| output(out, None).and(Err(default)));
    }
    create(device, PoolOptions::default().id(id).name(format!("{id:?}")), out)
}

fn create(
    device: i32,
    options: PoolOptions,
    out: Option<&mut MaybeUninit<Option<Box<PoolHandle>>>>,
) -> Status {
    guard(|| {
        let out = output(out, None)?;
        *out = Some(Box::new(PoolHandle(allocator(device)?.private_pool_with(options))));
        Ok(())
    })
}

/// Checks that the pool's live blocks are exactly those at `addresses`. Repeats and zeros are ignored.
/// A mismatch is `GRAPHPOOL_STATUS_LEAK`, whose message has the stack of each block left over.
///
/// # Safety
/// `addresses` must hold `count` values.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn graphpool_pool_check_live(
    pool: Option<&PoolHandle>,
    addresses: *const u64,
    count: usize,
) -> Status {
    guard(|| {
        // SAFETY: the caller's duty.
        let addresses = unsafe { arguments::addresses("addresses", addresses, count) }?;
        Ok(required("pool", pool)?.0.check_live(addresses.iter().copied())?)
    })
}

/// Ends a handle. The pool's memory stays for as long as a scope, an attached graph or a block needs it.
#[unsafe(no_mangle)]
pub extern "C" fn graphpool_pool_release(pool: Option<Box<PoolHandle>>) -> Status {
    release(pool)
}
