//! The process's settings and state, and the functions through which a rehearsal's hooks reach them.

use std::ffi::{CStr, c_char};
use std::sync::{LazyLock, OnceLock};

use null_cann::{Call, Routing, Settings};
use parking_lot::{Mutex, MutexGuard};

use crate::contents::Contents;
use crate::memory::Memory;
use crate::operands::Handles;
use crate::operands::memo::Memo;
use crate::recorder::Recorder;
use crate::{SUCCESS, Status};

/// One lock guards it all, which also puts the calls of all threads in one order.
#[derive(Default)]
pub struct State {
    pub memory: Memory,
    pub contents: Contents,
    pub handles: Handles,
    pub memo: Memo,
    pub recorder: Recorder,
    /// It overrides the settings.
    pub routing: Option<Routing>,
}

pub fn state() -> MutexGuard<'static, State> {
    static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);
    STATE.lock()
}

struct Session {
    settings: Settings,
    /// A forked child, such as a data loader, must not write its parent's report.
    process: u32,
}

fn session() -> &'static Session {
    static SESSION: OnceLock<Session> = OnceLock::new();
    SESSION.get_or_init(|| {
        extern "C" fn at_exit() {
            null_driver_write_report();
        }
        // SAFETY: The handler takes no arguments, and this library stays loaded with the one that needs it.
        unsafe { libc::atexit(at_exit) };
        Session { settings: current_settings(), process: std::process::id() }
    })
}

/// The settings as they were when the device or a communicator was first used.
pub fn settings() -> &'static Settings {
    &session().settings
}

/// The settings as they are now, for what torch_npu asks during its import. A process that forks after the
/// import can thus give each child settings of its own.
pub fn current_settings() -> Settings {
    Settings::from_environment().unwrap_or_else(|error| {
        eprintln!("profile-agent: {error}");
        // SAFETY: It only ends the process. `exit` would run handlers that wait for these very settings.
        unsafe { libc::_exit(2) }
    })
}

/// Starts a section of the report.
#[unsafe(no_mangle)]
unsafe extern "C" fn null_driver_mark(label: *const c_char) {
    // SAFETY: The caller passes a C string.
    let label = unsafe { CStr::from_ptr(label) };
    state().recorder.start_section(label.to_string_lossy().into_owned());
}

/// Records work that does not pass through the driver, such as a kernel that Python has stubbed.
#[unsafe(no_mangle)]
unsafe extern "C" fn null_driver_note(text: *const c_char) {
    // SAFETY: The caller passes a C string.
    let text = unsafe { CStr::from_ptr(text) };
    state().recorder.record(Call::Note { text: text.to_string_lossy().into_owned() });
}

/// From here on routers take the worst case, so that it costs one more step and not another process.
#[unsafe(no_mangle)]
extern "C" fn null_driver_route_worst() {
    state().routing = Some(Routing::Worst);
}

/// Writes the report as it stands. It returns 1 if that failed.
#[unsafe(no_mangle)]
extern "C" fn null_driver_write_report() -> Status {
    let session = session();
    let Some(path) = session.settings.report.as_ref().filter(|_| session.process == std::process::id())
    else {
        return SUCCESS;
    };
    let report = state().recorder.report();
    if let Err(error) = report.write(path) {
        eprintln!("profile-agent: the null driver's report was not written: {error}");
        return 1;
    }
    SUCCESS
}

/// Serves whatever torch_npu imports and the driver does not define.
#[unsafe(no_mangle)]
extern "C" fn null_driver_succeed() -> usize {
    0
}
