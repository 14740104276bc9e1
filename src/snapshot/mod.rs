//! An allocator's memory at one instant and the events that led there, as plain data and as files.
//!
//! The pickles open in PyTorch's memory tools, and PyTorch's own snapshots can be read here.
//! `docs/snapshots.md` describes the format and the reader's limits.

mod events;
mod model;
mod opcode;
mod read;
mod stacks;
mod write;

pub use events::{Action, Event, Missing};
pub use model::{Block, BlockState, DeviceInfo, PoolIndex, PoolInfo, Segment, Shortage, Snapshot};
pub use read::ReadError;
pub use stacks::{FrameId, StackId, Stacks};
pub use write::Format;

/// Of our own keys in a file. It goes up only if an older reader would misread a newer file.
const VERSION: u64 = 1;
