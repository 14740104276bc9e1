//! Explaining where memory has gone.

mod assertions;
mod leak_scope;
pub mod profile;
