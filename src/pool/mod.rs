//! The allocator, its pools, and the handles to their blocks.
//!
//! Memory is divided into *lanes*, each with its own lock, heaps and addresses. The default pool has
//! a lane for each stream, so streams never meet on the fast path, and a freed block is reusable at
//! once because its next user is on the same stream. A private pool is a single lane.
//!
//! Locks are taken in this order: a pool's replay order, [`Core::slow`](core::Core::slow), one
//! lane, and then any one of the rest. No lane is locked while a thread waits for the device.

mod addresses;
mod allocate;
mod allocator;
mod ancestry;
mod arena;
mod audit;
mod block;
mod branches;
mod buffer;
mod checkpoint;
mod checks;
mod core;
mod directory;
mod discard;
mod export;
mod fast_path;
mod filters;
mod free;
mod growth;
mod guards;
mod history;
mod lane;
mod leak_check;
mod ledger;
mod loans;
mod observers;
mod order;
mod out_of_memory;
mod outputs;
mod overwrites;
mod planning;
mod private;
pub mod raw;
mod reclaim;
mod recorder;
mod recording;
mod records;
mod rewind;
mod routes;
mod script;
mod seen;
mod sleep;
mod snapshot;
mod survivors;
mod territories;
mod uploads;
mod uses;
mod waitlist;

pub use allocator::Allocator;
pub use arena::Backing;
pub(crate) use block::BlockId;
pub(crate) use buffer::Claim;
pub use buffer::{Buffer, WeakBuffer};
pub use checkpoint::Checkpoint;
pub use checks::Checks;
pub use discard::OnSleep;
pub use export::IpcHandle;
pub use ledger::Stats;
pub use observers::{FailedRequest, Observer};
pub(crate) use order::Replayer;
pub(crate) use outputs::{Inspector, Place};
pub use private::{Pool, PoolOptions};
pub(crate) use recorder::{Kind, Recorder};
pub(crate) use script::Script;
pub(crate) use survivors::Balance;
pub(crate) use uploads::Constant;
