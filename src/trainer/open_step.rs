//! Whether the trainer is inside a step, and whether that step is being recorded.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::agent::{self, Phase, Session};
use crate::recorder::{Fault, Outcome, Recorder};

pub(super) static IN_STEP: AtomicBool = AtomicBool::new(false);
/// The open step is being recorded: it is in a window, and the device was ready when it began.
pub(super) static RECORDING: AtomicBool = AtomicBool::new(false);

const NO_STEP: Fault = Fault::Misuse("no step is open: call pa_step_begin first");

/// The recorder, if the open step is being recorded.
#[inline]
pub(super) fn recorder(session: &mut Session) -> Outcome<Option<&mut Recorder>> {
    if !IN_STEP.load(Relaxed) {
        return Err(NO_STEP);
    }
    Ok(session.recorder().filter(|_| RECORDING.load(Relaxed)))
}

/// Whether scopes need the session now. Outside module steps they cost this one load.
#[inline]
pub(super) fn scopes_matter() -> bool {
    matches!(agent::phase(), Phase::Module | Phase::Due)
}
