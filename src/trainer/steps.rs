//! Steps, and the scopes inside them.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use profile_agent_core::capture::Pass;

use super::open_step::{IN_STEP, RECORDING, recorder, scopes_matter};
use super::{CALLBACKS, Error, Reply, collectives, in_session, module_id, require_started};
use crate::agent::Phase;
use crate::device::select;
use crate::recorder::{Entry, Fault, Outcome};

/// A begin was skipped in this step, so an end without one is not the trainer's mistake.
static MISSED_A_BEGIN: AtomicBool = AtomicBool::new(false);
static SKIPPED: AtomicBool = AtomicBool::new(false);
static WAITED_FOR_DEVICE: AtomicBool = AtomicBool::new(false);
/// Too large for a `u32` until the trainer says.
static MICRO_BATCH: AtomicU64 = AtomicU64::new(u64::MAX);

pub(super) fn forget_step() {
    for flag in [&IN_STEP, &RECORDING, &MISSED_A_BEGIN, &SKIPPED, &WAITED_FOR_DEVICE] {
        flag.store(false, Relaxed);
    }
    MICRO_BATCH.store(u64::MAX, Relaxed);
    collectives::forget_open();
}

pub(super) fn explain_missing_window() {
    if WAITED_FOR_DEVICE.load(Relaxed) {
        tracing::warn!("nothing was captured: the thread that calls pa_step_begin never had a device set");
    }
}

#[inline]
fn noting_a_miss(begun: Outcome) -> Outcome<Reply> {
    if let Err(Fault::NotReady) = begun {
        MISSED_A_BEGIN.store(true, Relaxed);
    }
    begun.map(Ok)
}

#[cold]
fn not_open(what: String) -> Reply {
    if MISSED_A_BEGIN.load(Relaxed) { Ok(()) } else { Err(Error::Order(format!("{what} is not open"))) }
}

pub fn step_begin() -> Reply {
    in_session(|session| {
        if IN_STEP.load(Relaxed) {
            return Err(Fault::Misuse("a step is already open"));
        }
        forget_step();
        IN_STEP.store(true, Relaxed);
        if session.phase() == Phase::Due {
            let device = select::for_trainer(session.settings().backend, CALLBACKS.lock().clone());
            WAITED_FOR_DEVICE.store(device.is_err(), Relaxed);
            session.open_window(device?)?;
        }
        if let Some(recorder) = session.recorder() {
            recorder.step_begin()?;
            RECORDING.store(true, Relaxed);
        }
        Ok(Ok(()))
    })
}

pub fn step_end() -> Reply {
    in_session(|session| {
        let left_open = recorder(session)?.and_then(|recorder| Some(recorder.scopes().last()?.entry.module));
        IN_STEP.store(false, Relaxed);
        // A step of the window that could not be recorded leaves its place to the next.
        if session.recorder().is_none() || RECORDING.load(Relaxed) {
            session.step_end(SKIPPED.load(Relaxed))?;
        }
        let Some(id) = left_open else { return Ok(Ok(())) };
        Ok(Err(Error::Order(format!("the step has ended with {:?} still open", session.module(id)?.path))))
    })
}

pub fn step_skipped() -> Reply {
    in_session(|session| recorder(session).map(|_| SKIPPED.store(true, Relaxed)).map(Ok))
}

pub fn micro_batch(index: u32) -> Reply {
    require_started().map(|()| MICRO_BATCH.store(index.into(), Relaxed))
}

#[inline]
pub fn begin(handle: u32, pass: Pass) -> Reply {
    if scopes_matter() { begin_scope(handle, pass) } else { require_started() }
}

#[inline]
pub fn end(handle: u32, pass: Pass) -> Reply {
    if scopes_matter() { end_scope(handle, pass) } else { require_started() }
}

#[inline(never)]
fn begin_scope(handle: u32, pass: Pass) -> Reply {
    in_session(|session| {
        let module = match module_id(session, handle) {
            Ok(id) => id,
            Err(error) => return Ok(Err(error)),
        };
        let Some(recorder) = recorder(session)? else { return Ok(Ok(())) };
        let micro_batch = MICRO_BATCH.load(Relaxed).try_into().ok();
        noting_a_miss(recorder.begin(Entry { module, pass, micro_batch, ..Entry::default() }))
    })
}

#[inline(never)]
fn end_scope(handle: u32, pass: Pass) -> Reply {
    in_session(|session| {
        let module = match module_id(session, handle) {
            Ok(id) => id,
            Err(error) => return Ok(Err(error)),
        };
        let Some(recorder) = recorder(session)? else { return Ok(Ok(())) };
        let place = recorder.find(module, pass == Pass::Backward);
        match place.filter(|&place| recorder.scopes()[place].entry.pass == pass) {
            Some(place) => session.end_at(place).map(Ok),
            None => Ok(not_open(format!("the {pass:?} scope of {:?}", session.module(module)?.path))),
        }
    })
}

pub fn optimizer_begin() -> Reply {
    in_session(|session| match recorder(session)? {
        Some(recorder) if recorder.in_optimizer() => Err(Fault::Misuse("the optimizer is already open")),
        Some(recorder) => noting_a_miss(recorder.optimizer_begin()),
        None => Ok(Ok(())),
    })
}

pub fn optimizer_end() -> Reply {
    in_session(|session| match recorder(session)? {
        Some(recorder) if recorder.in_optimizer() => recorder.optimizer_end().map(Ok),
        Some(_) => Ok(not_open("the optimizer".into())),
        None => Ok(Ok(())),
    })
}
