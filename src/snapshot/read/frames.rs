//! Decoding stacks, each shared list and frame once.

use ahash::AHashMap;

use super::fields::{Fields, Source, each};
use super::tree::Value;
use super::{Result, invalid, limits};
use crate::snapshot::{FrameId, StackId, Stacks};

#[derive(Default)]
pub(super) struct Frames {
    pub(super) stacks: Stacks,
    /// The bytes of all names that have been copied out of the tree.
    pub(super) name_bytes: u64,
    /// Our files' tables, which JSON refers to by position.
    frame_table: Vec<FrameId>,
    stack_table: Vec<StackId>,
    by_list: AHashMap<Value, StackId>,
    by_dict: AHashMap<Value, FrameId>,
    /// By name, file and line, so that a long name is not hashed again for each dict that has it.
    by_parts: AHashMap<[Option<Value>; 3], FrameId>,
}

impl Frames {
    pub(super) fn read_tables(&mut self, source: &Source<'_>, header: Fields<'_>) -> Result<()> {
        each("frames", header.list("frames")?, |frame| {
            self.frame(source, frame).map(|frame| self.frame_table.push(frame))
        })?;
        each("stacks", header.list("stacks")?, |stack| {
            self.list(source, stack).map(|stack| self.stack_table.push(stack))
        })
    }

    /// The stack of a block or an event.
    pub(super) fn stack_of(&mut self, source: &Source<'_>, owner: Fields<'_>) -> Result<StackId> {
        match (owner.get("frames"), owner.get("stack")) {
            (Some(list), _) => self.list(source, list),
            (None, Some(Value::Small(position))) if !self.stack_table.is_empty() => {
                look_up("stack", &self.stack_table, position)
            }
            _ => Ok(StackId::NONE),
        }
    }

    fn list(&mut self, source: &Source<'_>, list: Value) -> Result<StackId> {
        let items = source.tree.list(list).ok_or_else(|| invalid("`frames` must be a list"))?;
        if items.is_empty() {
            return Ok(StackId::NONE);
        }
        if let Some(&stack) = self.by_list.get(&list) {
            return Ok(stack);
        }
        let mut frames = Vec::with_capacity(items.len());
        each("frames", items, |frame| self.frame(source, frame).map(|frame| frames.push(frame)))?;
        let stack = self.stacks.add_stack(&frames);
        self.by_list.insert(list, stack);
        Ok(stack)
    }

    fn frame(&mut self, source: &Source<'_>, dict: Value) -> Result<FrameId> {
        if let Value::Small(position) = dict {
            return look_up("frame", &self.frame_table, position);
        }
        if let Some(&frame) = self.by_dict.get(&dict) {
            return Ok(frame);
        }
        let fields = source.dict(dict)?;
        // Python has lines of -1 for code that has none.
        let line = match fields.get("line") {
            Some(Value::Small(line)) => line,
            _ => 0,
        };
        let parts = [fields.get("name"), fields.get("filename"), Some(Value::Small(line))];
        if let Some(&frame) = self.by_parts.get(&parts) {
            return Ok(frame);
        }
        let (name, file) = (fields.text("name")?.unwrap_or("??"), fields.text("filename")?);
        limits::NAME_BYTES.charge(&mut self.name_bytes, name.len() + file.map_or(0, str::len))?;
        let frame = self.stacks.add_frame(name, file, Some(line));
        self.by_parts.insert(parts, frame);
        self.by_dict.insert(dict, frame);
        Ok(frame)
    }
}

fn look_up<T: Copy>(what: &str, table: &[T], position: u32) -> Result<T> {
    let entry = table.get(position as usize).copied();
    entry.ok_or_else(|| invalid(format!("the file has no {what} number {position}")))
}
