//! Reading the files of a checkpoint's folder. Each error names its file.

use std::path::Path;

use candle_core::{Error, Result};
use serde::de::DeserializeOwned;

pub(super) fn read_text(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).map_err(|error| Error::from(error).with_path(path))?;
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into_owned()),
        _ => Err(Error::msg("the file is not UTF-8 text").with_path(path)),
    }
}

/// An error names the key whose value is wrong.
pub(super) fn parse_json<T: DeserializeOwned>(text: &str) -> Result<T> {
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(text))
        .map_err(Error::msg)
}

/// `None` if there is no such file.
pub(super) fn read_optional_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let read = || parse_json(&read_text(path)?).map_err(|error| error.with_path(path));
    path.exists().then(read).transpose()
}
