//! Prices layouts, searches them, and chooses the next run. It reads no file and prints nothing, since
//! the loaded library calls it as well as the command.

#![forbid(unsafe_code)]

pub mod cost;
pub mod device;
pub mod search;
