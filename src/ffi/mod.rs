//! What the loader and C callers reach. No logic lives here.

// These names are C's.
#![allow(non_camel_case_types)]

mod arguments;
mod calls;
mod status;
mod types;

use std::ffi::c_int;

use crate::{agent, python};

/// `LD_PRELOAD` reaches every child of a job, so this starts no thread and opens no file.
#[ctor::ctor(unsafe)]
fn on_load() {
    // This library has its own copy of the standard library, so the host's panics are not affected.
    // `contain` reports ours in one line.
    #[cfg(not(test))]
    std::panic::set_hook(Box::new(|_| {}));
    if std::env::var_os("PROFILE_AGENT_OUTPUT").is_some_and(|folder| !folder.is_empty()) {
        agent::contain(python::on_load);
    }
}

/// For the `profile_agent` package, which calls it with the GIL held. Returns 0 once the agent's
/// Python is loaded. `ctypes` raises an exception that a signal has left set.
///
/// cbindgen:ignore
#[unsafe(no_mangle)]
pub extern "C" fn pa_python_install() -> c_int {
    c_int::from(!python::install().unwrap_or(false))
}
