//! What the loaded library and the command share.
//!
//! Dependencies run one way: `units`, `io`, `strategy`, `capture`, `settings`, `profile`, `cost`, `search`.
//! Each uses only those before it, and only `io` and `capture` touch files.

#![forbid(unsafe_code)]

pub mod capture;
pub mod cost;
pub mod io;
pub mod profile;
pub mod search;
pub mod settings;
pub mod strategy;
pub mod units;
