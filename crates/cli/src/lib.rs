//! Everything behind the `profile-agent` command that the training process has no use for.

pub mod commands;
pub mod output;
pub mod script;
