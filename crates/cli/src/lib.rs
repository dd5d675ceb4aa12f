//! The `profile-agent` command: its arguments, and running other programs.

#![deny(unsafe_code)]

pub mod commands;
pub mod device_option;
pub mod launch;
mod operator_lists;
pub mod output;
pub mod plan;
pub mod rehearse;
pub mod screen;
mod script_options;
pub mod tune;
