//! Explaining where memory has gone.

pub mod profile;
