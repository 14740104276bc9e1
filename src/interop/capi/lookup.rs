//! Finding the functions by name, for a plug-in that must use its host's copy of graphpool.

use std::ffi::{c_char, c_void};

use super::arguments::string;

/// Gives the function of this header that is called `name`, or null. A library that is given this needs
/// no link to graphpool, and so works with the copy in any program, even one that exports nothing.
///
/// # Safety
/// `name` must be null or a string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn graphpool_lookup(name: *const c_char) -> *const c_void {
    // SAFETY: the caller's duty.
    let name = unsafe { string(name) }.unwrap_or_default().to_bytes();
    macro_rules! find {
        ($($module:ident: $($function:ident)*;)*) => {
            $($(if name == stringify!($function).as_bytes() {
                return super::$module::$function as *const c_void;
            })*)*
        };
    }
    find! {
        blocks: graphpool_allocate graphpool_allocate_persistent graphpool_free
            graphpool_record_stream graphpool_describe;
        checkpoints: graphpool_checkpoint_take graphpool_checkpoint_restore
            graphpool_checkpoint_release;
        devices: graphpool_trim graphpool_trim_released_pools graphpool_expect_unrecorded_uses
            graphpool_verify graphpool_set_limit;
        history: graphpool_set_history graphpool_set_history_note graphpool_set_context_source;
        lookup: graphpool_lookup;
        pools: graphpool_pool_create graphpool_pool_create_with_id graphpool_pool_check_live
            graphpool_pool_release;
        scopes: graphpool_scope_attach graphpool_scope_warm_up graphpool_scope_filter
            graphpool_scope_finish graphpool_scope_abandon;
        snapshots: graphpool_visit_snapshot graphpool_save_snapshot;
        stats: graphpool_get_stats graphpool_pool_get_stats graphpool_reset_peaks;
        status: graphpool_last_error;
        streams: graphpool_stream_create graphpool_stream_wrap graphpool_stream_get_cuda
            graphpool_stream_release;
    }
    std::ptr::null()
}
