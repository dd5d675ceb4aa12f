//! `libprofile_agent.so`: loads into a training process and measures it.
//!
//! `ffi` (through `trainer`) and `python` are the two ways in. Both drive `agent`, which owns a `recorder` while a window
//! is open, which reads a `device`.

pub mod agent;
pub mod device;
mod ffi;
pub mod interpreter;
mod python;
pub mod recorder;
mod trainer;
