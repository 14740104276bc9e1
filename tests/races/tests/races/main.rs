//! Races in the allocator, on the host device, with every lock and atomic a point where threads can switch.
//!
//! Here too `std` is the scheduled one.

mod captures;
mod exits;
mod handles;
mod medley;
mod replays;
mod rig;
mod sleeps;
