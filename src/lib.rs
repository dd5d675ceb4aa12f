//! `libprofile_agent.so`: loads into a training process and measures it.
//!
//! `ffi` (through `trainer`) and `python` are the two ways in. Both drive `agent`, which owns a `recorder` while a window
//! is open, which reads a `device`.

#![deny(unsafe_code)]

mod agent;
#[allow(unsafe_code)]
mod device;
#[allow(unsafe_code)]
mod ffi;
#[allow(unsafe_code)]
mod interpreter;
#[allow(unsafe_code)]
mod python;
mod recorder;
#[allow(unsafe_code)]
mod system;
mod trainer;
