//! The process's one session, and the promise that no failure of it reaches the job.

pub mod injection;
mod launch;
pub mod log;
mod proposal;
mod session;

use std::cell::RefCell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};

use once_cell::sync::OnceCell;
use parking_lot::{ReentrantMutex, ReentrantMutexGuard};
use profile_agent_core::settings::Settings;

use crate::recorder::{Fault, Outcome};
use crate::{interpreter, system};
pub use session::Session;

/// Where the agent stands. `_runtime/phase.py` has the same numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Phase {
    /// Not started, shut down, or failed.
    Off = 0,
    /// Counting steps, outside a window.
    Idle = 1,
    /// A window should open now, and waits for a device.
    Due = 2,
    Module = 3,
    Timed = 4,
}

static PHASE: AtomicU8 = AtomicU8::new(Phase::Off as u8);
/// In the child of a fork, the lock may be held by a thread that no longer exists.
static FORKED: AtomicBool = AtomicBool::new(false);
/// Reentrant, because a back end that calls Python can run a finalizer that calls a hook.
static SESSION: ReentrantMutex<RefCell<Option<Session>>> = ReentrantMutex::new(RefCell::new(None));

/// One atomic load, so that hot paths can leave early.
#[inline]
pub fn phase() -> Phase {
    match PHASE.load(Ordering::Relaxed) {
        1 => Phase::Idle,
        2 => Phase::Due,
        3 => Phase::Module,
        4 => Phase::Timed,
        _ => Phase::Off,
    }
}

/// Starts a session in place of any earlier one. Without an output folder the agent stays off.
pub fn start(settings: Settings) -> Result<(), String> {
    shutdown();
    if FORKED.load(Ordering::Relaxed) || settings.output.is_none() {
        return Ok(());
    }
    log::configure(&settings.log)?;
    watch_for_fork();
    let session = Session::new(settings)?;
    let lock = lock();
    let mut slot = lock.try_borrow_mut().map_err(|_| "the agent cannot be started from its own callback")?;
    PHASE.store(session.phase() as u8, Ordering::Relaxed);
    *slot = Some(session);
    Ok(())
}

/// Runs `work` on the session; `None` when there is none. A fatal fault switches the agent off.
#[inline]
pub fn with_session<T>(work: impl FnOnce(&mut Session) -> Outcome<T>) -> Option<Outcome<T>> {
    if phase() == Phase::Off {
        return None;
    }
    let lock = lock();
    let mut slot = lock.try_borrow_mut().ok()?;
    let session = slot.as_mut()?;
    injection::pass("session");
    let outcome = work(session);
    match &outcome {
        Err(Fault::Fatal(cause)) => {
            drop(slot);
            switch_off(cause);
        }
        _ => PHASE.store(session.phase() as u8, Ordering::Relaxed),
    }
    Some(outcome)
}

/// Gives up, with one line. What was captured stays readable.
#[cold]
pub fn switch_off(cause: &str) {
    log::failure(cause);
    if let Some(session) = take_session() {
        session.abandon();
    }
}

/// Ends the session in good order: the capture is written out, and the proposal with it. It makes no
/// device call, since the runtime may be gone by now.
pub fn shutdown() {
    if let Some(Err(fault)) = take_session().map(Session::finish) {
        log::failure(&fault.to_string());
    }
}

/// The panic boundary. After a panic the agent is off, and the result is `None`.
#[inline]
pub fn contain<T>(work: impl FnOnce() -> T) -> Option<T> {
    match panic::catch_unwind(AssertUnwindSafe(work)) {
        Ok(result) => Some(result),
        Err(payload) => {
            let text = payload.downcast_ref::<String>().map(String::as_str);
            let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("a panic");
            let _ = panic::catch_unwind(|| switch_off(&format!("internal error: {text}")));
            None
        }
    }
}

fn take_session() -> Option<Session> {
    if FORKED.load(Ordering::Relaxed) {
        return None;
    }
    let lock = lock();
    PHASE.store(Phase::Off as u8, Ordering::Relaxed);
    lock.try_borrow_mut().ok()?.take()
}

#[inline]
fn lock() -> ReentrantMutexGuard<'static, RefCell<Option<Session>>> {
    // The holder may be waiting for the GIL, so nobody waits for the lock while holding that.
    SESSION.try_lock().unwrap_or_else(|| interpreter::without_gil(|| SESSION.lock()))
}

/// A forked child, such as a data loader, must not write to its parent's capture.
fn watch_for_fork() {
    extern "C" fn in_child() {
        FORKED.store(true, Ordering::Relaxed);
        PHASE.store(Phase::Off as u8, Ordering::Relaxed);
    }
    static REGISTERED: OnceCell<()> = OnceCell::new();
    REGISTERED.get_or_init(|| system::after_fork(in_child));
}
