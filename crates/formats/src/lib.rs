//! Other programs' files.

#![forbid(unsafe_code)]

pub mod bandwidth;
pub mod csv;
pub mod folder;
pub mod json;
pub mod mindspeed;
pub mod runs;
pub mod tinker;
