//! A file's values, in flat arrays: sharing one costs nothing, and nothing recurses, not even a drop.

use std::rc::Rc;

use ahash::AHashMap;

use super::{ReadError, Result, limits};

/// One word. All but the smallest values are indices into a [`Tree`].
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Value {
    None,
    Bool(bool),
    Small(u32),
    Large(u32),
    /// Equal texts have equal indices.
    Text(u32),
    /// A list, tuple or set.
    List(u32),
    /// Its items are keys and values in turn.
    Dict(u32),
    /// Something that no key of a snapshot holds: a negative number, a fraction, bytes.
    Other,
}

#[derive(Default)]
pub(super) struct Tree {
    containers: Vec<Vec<Value>>,
    large: Vec<u64>,
    texts: Vec<Rc<str>>,
    text_indices: AHashMap<Rc<str>, u32>,
    objects: u64,
    /// How many values the file has named so far.
    pub(super) values: u64,
}

impl Tree {
    /// Call for each value, before it is kept anywhere.
    pub(super) fn count_value(&mut self) -> Result<()> {
        limits::VALUES.charge(&mut self.values, 1)
    }

    pub(super) fn add_int(&mut self, int: u64) -> Value {
        u32::try_from(int).map(Value::Small).unwrap_or_else(|_| {
            self.large.push(int);
            Value::Large(self.large.len() as u32 - 1)
        })
    }

    /// A file that has been through JavaScript or a data frame may have floats for integers.
    pub(super) fn add_float(&mut self, float: f64) -> Value {
        let is_exact = float.fract() == 0.0 && (0.0..=(1u64 << 53) as f64).contains(&float);
        if is_exact { self.add_int(float as u64) } else { Value::Other }
    }

    pub(super) fn add_text(&mut self, text: &str) -> Result<Value> {
        if let Some(&index) = self.text_indices.get(text) {
            return Ok(Value::Text(index));
        }
        limits::STRING_BYTES.check(text.len() as u64)?;
        limits::OBJECTS.charge(&mut self.objects, 1)?;
        let (text, index) = (Rc::<str>::from(text), self.texts.len() as u32);
        self.texts.push(text.clone());
        self.text_indices.insert(text, index);
        Ok(Value::Text(index))
    }

    /// `kind` is [`Value::List`] or [`Value::Dict`].
    pub(super) fn add_container(&mut self, kind: Kind, items: Vec<Value>) -> Result<Value> {
        limits::OBJECTS.charge(&mut self.objects, 1)?;
        self.containers.push(items);
        Ok(kind(self.containers.len() as u32 - 1))
    }

    pub(super) fn extend(&mut self, container: u32, items: &[Value]) {
        self.containers[container as usize].extend_from_slice(items);
    }

    pub(super) fn items(&self, container: u32) -> &[Value] {
        &self.containers[container as usize]
    }

    pub(super) fn int(&self, value: Value) -> Option<u64> {
        match value {
            Value::Small(int) => Some(int.into()),
            Value::Large(index) => Some(self.large[index as usize]),
            _ => None,
        }
    }

    pub(super) fn text(&self, value: Value) -> Option<&str> {
        let Value::Text(index) = value else { return None };
        Some(&self.texts[index as usize])
    }

    pub(super) fn list(&self, value: Value) -> Option<&[Value]> {
        let Value::List(index) = value else { return None };
        Some(self.items(index))
    }

    /// Refuses cycles and deep nesting. Each container is entered once, however often it is shared.
    pub(super) fn check_shape(&self, root: Value) -> Result<()> {
        const UNSEEN: u8 = 0;
        const OPEN: u8 = u8::MAX;
        let (Value::List(root) | Value::Dict(root)) = root else { return Ok(()) };
        // For a finished container, the levels in it, counting its own.
        let mut heights = vec![UNSEEN; self.containers.len()];
        // Each open container, the items that it has left, and the greatest height in the others.
        let mut path = vec![(root, self.items(root), 0)];
        heights[root as usize] = OPEN;
        while let Some((container, rest, tallest)) = path.last_mut() {
            match **rest {
                [] => {
                    limits::DEPTH.check(u64::from(*tallest) + 1)?;
                    heights[*container as usize] = *tallest + 1;
                    path.pop();
                }
                [Value::List(item) | Value::Dict(item), ..] => match heights[item as usize] {
                    OPEN => return Err(ReadError::Cyclic),
                    UNSEEN => {
                        heights[item as usize] = OPEN;
                        path.push((item, self.items(item), 0));
                        limits::DEPTH.check(path.len() as u64)?;
                    }
                    height => (*rest, *tallest) = (&rest[1..], height.max(*tallest)),
                },
                _ => *rest = &rest[1..],
            }
        }
        Ok(())
    }
}

/// Makes a container's value from its index.
pub(super) type Kind = fn(u32) -> Value;
