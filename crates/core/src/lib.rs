//! What the loaded library and the command share.
//!
//! Dependencies run one way: `units`, `device`, `io`, `job`, `trainers`, `capture`, `settings`, `profile`.
//! Each uses only those before it, and only `io` and `capture` touch files.

#![forbid(unsafe_code)]

pub mod capture;
pub mod device;
pub mod io;
pub mod job;
pub mod profile;
pub mod settings;
pub mod trainers;
pub mod units;
