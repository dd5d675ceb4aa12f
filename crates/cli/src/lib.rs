//! Everything behind the `profile-agent` command that the training process has no use for.

#![deny(unsafe_code)]

pub mod commands;
pub mod formats;
pub mod launch;
pub mod operators;
pub mod output;
pub mod plan;
pub mod report;
pub mod script;
mod tune;
