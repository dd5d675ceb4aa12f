//! The `profile-agent` command: its arguments, and running other programs.

#![deny(unsafe_code)]

pub mod commands;
pub mod device_option;
pub mod launch;
pub mod output;
pub mod plan;
pub mod rehearse;
mod script_options;
pub mod tune;
