//! The agent as a C or C++ trainer drives it: which call is allowed when, and what each one does.

mod collectives;
mod job;
mod open_step;
mod steps;

use std::sync::atomic::{AtomicU8, Ordering};

use parking_lot::Mutex;
use profile_agent_core::capture::Module;
use profile_agent_core::settings::Settings;
use serde_json::{Map, Value};

pub use self::collectives::{collective_begin, collective_end};
pub use self::job::describe_job;
pub use self::steps::*;
use crate::agent::{self, Phase, Session};
use crate::device::callbacks::Callbacks;
use crate::device::{acl, cpu};
use crate::recorder::{Fault, Outcome};

/// One for each `pa_status` but `PA_OK`.
#[derive(Debug)]
pub enum Error {
    Argument(String),
    Order(String),
    Config(String),
    Buffer(String),
    NoProposal(String),
    Failed(String),
}

pub type Reply<T = ()> = Result<T, Error>;

const STOPPED: u8 = 0;
/// Inside `init` or `shutdown`.
const CHANGING: u8 = 1;
const STARTED: u8 = 2;
static LIFE: AtomicU8 = AtomicU8::new(STOPPED);

/// Like every lock here, taken only inside the session's, which a forked child never takes.
static CALLBACKS: Mutex<Option<Callbacks>> = Mutex::new(None);

#[cold]
fn out_of_order(what: &str) -> Error {
    Error::Order(what.into())
}

#[inline]
fn require_started() -> Reply {
    match LIFE.load(Ordering::Relaxed) {
        STARTED => Ok(()),
        _ => Err(out_of_order("the agent is not running: call pa_init first")),
    }
}

/// Runs `work` on the session. With the agent inert or switched off, or the device not ready, there
/// is nothing to do, and the result is `T`'s default.
#[inline]
fn in_session<T: Default>(work: impl FnOnce(&mut Session) -> Outcome<Reply<T>>) -> Reply<T> {
    require_started()?;
    match agent::with_session(work) {
        Some(Ok(reply)) => reply,
        Some(Err(Fault::NotReady)) => Ok(T::default()),
        Some(Err(Fault::Misuse(what))) => Err(out_of_order(what)),
        Some(Err(Fault::Fatal(cause))) => Err(Error::Failed(cause)),
        None if agent::phase() == Phase::Off => Ok(T::default()),
        None => Err(out_of_order("a callback cannot call the agent")),
    }
}

fn parse_object(name: &str, json: &str) -> Reply<Map<String, Value>> {
    match serde_json::from_str(json.trim_start_matches('\u{feff}')) {
        Ok(Value::Object(object)) => Ok(object),
        Ok(_) => Err(Error::Config(format!("{name} is not a JSON object"))),
        Err(error) => Err(Error::Config(format!("{name} is not JSON: {error}"))),
    }
}

pub fn init(config: Option<&str>) -> Reply {
    if LIFE.compare_exchange(STOPPED, CHANGING, Ordering::AcqRel, Ordering::Acquire).is_err() {
        return Err(out_of_order("pa_init has already been called"));
    }
    agent::log::forget_failure();
    let started = start(config.filter(|json| !json.trim().is_empty()).unwrap_or("{}"));
    LIFE.store(if started.is_ok() { STARTED } else { STOPPED }, Ordering::Release);
    // Many trainers ignore statuses, and their users should still learn why there is no capture.
    if let Err(Error::Config(cause)) = &started {
        agent::log::failure(cause);
    }
    started
}

fn start(config: &str) -> Reply {
    let settings = Settings::load(&parse_object("the configuration", config)?).map_err(Error::Config)?;
    agent::start(settings).map_err(Error::Config)?;
    agent::with_session(|session| {
        *CALLBACKS.lock() = None;
        acl::set_stream(0);
        steps::forget_step();
        // For a trainer on libtorch. Without that there is nothing to count.
        cpu::start_counting();
        session.describe_job(|job| job.step_source = Some("explicit".into()))
    });
    Ok(())
}

pub fn shutdown() -> Reply {
    let had_session = in_session(|_| {
        steps::explain_missing_window();
        Ok(Ok(true))
    })?;
    if LIFE.compare_exchange(STARTED, CHANGING, Ordering::AcqRel, Ordering::Acquire).is_err() {
        return Err(out_of_order("pa_shutdown has already been called"));
    }
    agent::shutdown();
    if had_session {
        cpu::stop_counting();
    }
    LIFE.store(STOPPED, Ordering::Release);
    Ok(())
}

pub fn set_callbacks(callbacks: Option<Callbacks>) -> Reply {
    in_session(|session| {
        if session.recorder().is_some() {
            return Err(Fault::Misuse("callbacks cannot change while a window is open"));
        }
        *CALLBACKS.lock() = callbacks;
        Ok(Ok(()))
    })
}

pub fn set_stream(stream: usize) -> Reply {
    require_started().map(|()| acl::set_stream(stream))
}

/// A handle is a module's id plus one, so that a zeroed handle is never taken for a module.
pub fn register(path: &str) -> Reply<u32> {
    in_session(|session| session.register(path).map(Ok)).map(|id| id + 1)
}

#[inline]
fn module_id(session: &Session, handle: u32) -> Reply<u32> {
    #[cold]
    fn unknown(handle: u32) -> Error {
        Error::Argument(format!("module {handle} is not from pa_module_register"))
    }
    session.module(handle.wrapping_sub(1)).map(|module| module.id).map_err(|_| unknown(handle))
}

pub fn describe_module(handle: u32, change: impl FnOnce(&mut Module)) -> Reply {
    in_session(|session| match module_id(session, handle) {
        Ok(id) => session.describe_module(id, change).map(Ok),
        Err(error) => Ok(Err(error)),
    })
}

pub fn out_of_memory(message: &str) -> Reply {
    in_session(|session| session.out_of_memory(message, None).map(Ok))
}

pub fn should_stop() -> bool {
    in_session(|session| Ok(Ok(session.should_stop()))).unwrap_or(false)
}

pub fn next_config() -> Reply<String> {
    let answer = in_session(|session| {
        Ok(Ok(Some(session.next_config().unwrap_or_else(|| Err("no window has closed on this rank".into())))))
    })?;
    answer.unwrap_or_else(|| Err("the agent is off".into())).map_err(Error::NoProposal)
}
