//! Stacks and frames, each kept once however often it occurs.

use std::sync::Arc;

use ahash::AHashMap;

use crate::report::Frame;

/// A frame in [`Stacks`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FrameId(pub(super) u32);

/// A stack in [`Stacks`]. The default is [`StackId::NONE`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StackId(pub(super) u32);

impl StackId {
    /// The empty stack, for whatever was recorded without one.
    pub const NONE: Self = Self(0);
}

/// The distinct stacks of a snapshot, and their distinct frames.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stacks {
    pub(super) frames: Vec<Frame>,
    /// `StackId(n)` is `stacks[n - 1]`.
    pub(super) stacks: Vec<Arc<[FrameId]>>,
    frame_ids: AHashMap<(String, Option<String>, Option<u32>), FrameId>,
    stack_ids: AHashMap<Arc<[FrameId]>, StackId>,
}

impl Stacks {
    /// Finds or adds a frame. As in a file, line 0 and the files `""` and `"??"` mean unknown.
    pub fn add_frame(&mut self, function: &str, file: Option<&str>, line: Option<u32>) -> FrameId {
        let file = file.filter(|file| !matches!(*file, "" | "??")).map(str::to_owned);
        let key = (function.to_owned(), file, line.filter(|&line| line != 0));
        *self.frame_ids.entry(key).or_insert_with_key(|key| {
            let (function, file, line) = key.clone();
            self.frames.push(Frame { function, file, line });
            FrameId(self.frames.len() as u32 - 1)
        })
    }

    /// Finds or adds the stack of `frames`, innermost first.
    pub fn add_stack(&mut self, frames: &[FrameId]) -> StackId {
        if frames.is_empty() {
            return StackId::NONE;
        }
        if let Some(&id) = self.stack_ids.get(frames) {
            return id;
        }
        let frames = Arc::<[_]>::from(frames);
        self.stacks.push(frames.clone());
        let id = StackId(self.stacks.len() as u32);
        self.stack_ids.insert(frames, id);
        id
    }

    /// The frames of `stack`, innermost first. An id from elsewhere may give none.
    pub fn frames(&self, stack: StackId) -> impl DoubleEndedIterator<Item = &Frame> + Clone {
        self.frame_ids(stack).iter().filter_map(|&id| self.frame(id))
    }

    /// The ids of those frames.
    pub fn frame_ids(&self, stack: StackId) -> &[FrameId] {
        self.stacks.get((stack.0 as usize).wrapping_sub(1)).map_or(&[], |frames| frames)
    }

    /// The frame that `id` refers to.
    pub fn frame(&self, id: FrameId) -> Option<&Frame> {
        self.frames.get(id.0 as usize)
    }
}
