//! Races in the allocator, on the host device, with every lock and atomic a point where threads can switch.
//!
//! `scripts/check-races.sh` builds and runs this.
#![cfg(graphpool_shuttle)]

mod captures;
mod elastic;
mod exits;
mod explore;
mod handles;
mod medley;
mod replays;
mod rig;
mod sleeps;
mod streams;
