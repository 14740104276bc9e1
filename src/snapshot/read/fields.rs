//! Typed access to a dict's keys, with errors that name them.

use std::cell::Cell;

use super::tree::{Tree, Value};
use super::{Result, invalid, limits};

/// A tree, and how much more of it may be looked at. Shared values count each time.
pub(super) struct Source<'a> {
    pub(super) tree: &'a Tree,
    fuel: Cell<u64>,
}

impl<'a> Source<'a> {
    pub(super) fn new(tree: &'a Tree) -> Self {
        // The constant lets a small file repeat itself as much as it likes.
        Self { tree, fuel: Cell::new(tree.values * limits::EXPANSION.most + (1 << 24)) }
    }

    pub(super) fn dict(&self, value: Value) -> Result<Fields<'a>> {
        let Value::Dict(index) = value else { return Err(invalid("expected a dict")) };
        let items = self.tree.items(index);
        // Even an empty dict becomes a record of several words.
        let fuel = self.fuel.get().checked_sub(items.len().max(16) as u64);
        self.fuel.set(fuel.ok_or_else(|| limits::EXPANSION.exceeded())?);
        Ok(Fields { tree: self.tree, pairs: items.as_chunks().0 })
    }
}

/// Calls `decode` on each item of the list `name`, and says which one an error is in.
pub(super) fn each(
    name: &str,
    items: &[Value],
    mut decode: impl FnMut(Value) -> Result<()>,
) -> Result<()> {
    items.iter().enumerate().try_for_each(|(index, &item)| {
        decode(item).map_err(|error| error.at(format_args!("{name}[{index}]")))
    })
}

/// A dict. A key that holds `None` counts as absent.
#[derive(Clone, Copy)]
pub(super) struct Fields<'a> {
    tree: &'a Tree,
    pairs: &'a [[Value; 2]],
}

impl<'a> Fields<'a> {
    pub(super) fn get(&self, key: &str) -> Option<Value> {
        // As in Python, the last of two equal keys wins.
        let [_, value] = self.pairs.iter().rfind(|[name, _]| self.tree.text(*name) == Some(key))?;
        Some(*value).filter(|&value| value != Value::None)
    }

    pub(super) fn int(&self, key: &str) -> Result<Option<u64>> {
        self.typed(key, "a whole number, 0 or more", |value| self.tree.int(value))
    }

    pub(super) fn text(&self, key: &str) -> Result<Option<&'a str>> {
        self.typed(key, "a string", |value| self.tree.text(value))
    }

    pub(super) fn list(&self, key: &str) -> Result<&'a [Value]> {
        self.typed(key, "a list", |value| self.tree.list(value)).map(Option::unwrap_or_default)
    }

    pub(super) fn pair(&self, key: &str) -> Result<Option<(u64, u64)>> {
        self.typed(key, "a pair of whole numbers", |value| match *self.tree.list(value)? {
            [first, second] => self.tree.int(first).zip(self.tree.int(second)),
            _ => None,
        })
    }

    pub(super) fn flag(&self, key: &str) -> bool {
        matches!(self.get(key), Some(Value::Bool(true) | Value::Small(1)))
    }

    /// A key that nothing can stand in for. `read` is one of the methods above.
    pub(super) fn need<T>(
        &self,
        key: &str,
        read: fn(&Self, &str) -> Result<Option<T>>,
    ) -> Result<T> {
        read(self, key)?.ok_or_else(|| invalid(format!("`{key}` is missing")))
    }

    fn typed<T>(
        &self,
        key: &str,
        kind: &str,
        convert: impl FnOnce(Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let wrong = || invalid(format!("`{key}` must be {kind}"));
        self.get(key).map(|value| convert(value).ok_or_else(wrong)).transpose()
    }
}
