//! Other programs' files.

pub mod csv;
pub mod json;
