//! Reading settings from environment variables.
//!
//! Every variable follows the same rules:
//!
//! - Space around a value is ignored, and a variable that is blank counts as not set.
//! - The case of a word makes no difference.
//! - `on`, `true` and `1` are one word, and so are `off`, `false` and `0`.
//! - A value that means nothing is an error that names the variable.
//!
//! The profiling settings are also read from tables, so their keys are listed in
//! [`profile`](crate::profile), which applies these rules through [`value`], [`word`] and [`switch`].

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::{Checks, Error};

/// A variable whose value means nothing. Unlike an [`Error`], it can be kept and reported many times.
#[derive(Clone, Debug)]
pub(crate) struct BadVariable {
    name: &'static str,
    value: String,
    expected: &'static str,
}

impl From<BadVariable> for Error {
    fn from(BadVariable { name, value, expected }: BadVariable) -> Self {
        Self::BadVariable { name, value, expected }
    }
}

/// The level that `GRAPHPOOL_CHECKS` names, or `None` if that variable is not set.
pub(crate) fn checks() -> Result<Option<Checks>, BadVariable> {
    read("GRAPHPOOL_CHECKS", "off, audit or full", |word| match word {
        "audit" => Some(Checks::Audit),
        "full" => Some(Checks::Full),
        _ if switch(word) == Some(false) => Some(Checks::Off),
        // A word for "on" is refused too, because it does not say which of two levels is meant.
        _ => None,
    })
}

/// Whether `GRAPHPOOL_HOOK` turns the hook on or off, or `None` if that variable is not set.
#[cfg(feature = "hook")]
pub(crate) fn hook() -> Result<Option<bool>, BadVariable> {
    read("GRAPHPOOL_HOOK", "on or off", switch)
}

/// Reads the variable `name` with `parse`, which is given its value as a [`word`]. Returns `None` if
/// the variable is not set. If `parse` refuses the value, the error says that it must be `expected`.
fn read<T>(
    name: &'static str,
    expected: &'static str,
    parse: impl FnOnce(&str) -> Option<T>,
) -> Result<Option<T>, BadVariable> {
    let text = std::env::var_os(name).unwrap_or_default();
    let Some(value) = value(&text) else { return Ok(None) };
    match parse(&word(value)) {
        Some(setting) => Ok(Some(setting)),
        None => Err(BadVariable { name, value: text.to_string_lossy().into_owned(), expected }),
    }
}

/// A variable's `text` without the space around it, or `None` if that leaves nothing.
pub(crate) fn value(text: &OsStr) -> Option<&OsStr> {
    let trimmed = match text.to_str() {
        Some(text) => OsStr::new(text.trim()),
        // A path need not be UTF-8.
        None => OsStr::from_bytes(text.as_bytes().trim_ascii()),
    };
    (!trimmed.is_empty()).then_some(trimmed)
}

/// `text` in the form in which words are compared: in lower case, with no space around it.
pub(crate) fn word(text: &OsStr) -> String {
    text.to_string_lossy().trim().to_ascii_lowercase()
}

/// Whether a [`word`] means on or off, or `None` if it means neither.
pub(crate) fn switch(word: &str) -> Option<bool> {
    match word {
        "on" | "true" | "1" => Some(true),
        "off" | "false" | "0" => Some(false),
        _ => None,
    }
}
