//! Private pools, and the live check.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use super::arguments::{self, allocator, output, required, string};
use super::status::{Status, guard, release};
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
    guard(|| {
        let (out, mut options) = (output(out, None)?, PoolOptions::default());
        if let Some(name) = name {
            options = options.name(name.to_string_lossy());
        }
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

/// Ends a handle. The pool's memory stays for as long as a scope, a graph or a block needs it.
#[unsafe(no_mangle)]
pub extern "C" fn graphpool_pool_release(pool: Option<Box<PoolHandle>>) -> Status {
    release(pool)
}
