//! Other programs' files.

pub mod csv;
pub mod json;
pub mod runs;
pub mod tinker;
