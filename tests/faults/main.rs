//! Fails the first device call, then the second, and so on, until a run meets no fault; likewise each step
//! of a user's closure. [`sweep`] drives the scenarios, and [`lost_context`] has the fault that never heals.
#![allow(unsafe_code)]

mod allocation;
mod capture;
mod dump;
mod elastic;
mod invariants;
mod lost_context;
mod model;
#[path = "../devices/registry.rs"]
mod registry;
mod restore;
mod sleep;
#[allow(dead_code)]
#[path = "../devices/story.rs"]
mod story;
mod sweep;
mod tree;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
