//! Tells an exception that belongs to the job from a fault of the agent's.

use std::ffi::CStr;

use super::{PyResult, Python, Raised, Ref};

pub const SOURCE: &str = include_str!("../../python/profile_agent/_runtime/signals.py");
const MODULE: &CStr = c"_profile_agent.signals";

/// Looking at an exception runs Python, in which the next signal's handler can raise.
const ATTEMPTS: usize = 3;

/// Whether the exception that is set is an interrupt, an exit, or comes from a signal's handler. An
/// exception stays set either way.
#[cold]
pub fn belongs_to_job(py: Python) -> bool {
    for _ in 0..ATTEMPTS {
        if !py.raised_an_error() {
            return true;
        }
        let exception = py.fetch_error();
        let Some(traceback) = exception.traceback() else {
            exception.restore(py);
            return false;
        };
        if let Ok(verdict) = raised_by_handler(py, traceback) {
            exception.restore(py);
            return verdict;
        }
    }
    false
}

fn raised_by_handler(py: Python, traceback: Ref) -> PyResult<bool> {
    // It may be the runtime itself that was being loaded, so its importer is not used.
    let module = match py.loaded_module(MODULE) {
        Some(module) => module,
        None => py.run_module(MODULE, SOURCE)?,
    };
    module.attribute(py, c"raised_by_handler")?.call(py, &[traceback])?.is_true(py)
}

/// Clears a fault that costs only one measurement. The job's own exception stays raised.
#[cold]
pub fn tolerate(py: Python) -> PyResult<()> {
    if belongs_to_job(py) {
        return Err(Raised);
    }
    drop(py.fetch_error());
    Ok(())
}

/// Runs the handlers of signals that have arrived. Python would do so at its next instruction.
pub fn run_pending_handlers(py: Python) -> PyResult<()> {
    // SAFETY: the GIL is held. On any thread but the main one the call does nothing.
    if unsafe { (py.api.PyErr_CheckSignals)() } == 0 { Ok(()) } else { Err(Raised) }
}
