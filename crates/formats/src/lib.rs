//! Other programs' files.

#![forbid(unsafe_code)]

pub mod bandwidth;
pub mod csv;
pub mod folder;
pub mod hugging_face;
pub mod json;
mod link_tables;
pub mod mindspeed;
mod run_units;
pub mod runs;
pub mod tinker;
