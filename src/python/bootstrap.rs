//! Gets the embedded Python into an interpreter that knows nothing of it.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{control, embedded};
use crate::agent;
use crate::interpreter::{PyObject, PyResult, Python, Raised, Ref, api, audit, signals};

/// `python/profile_agent/_runtime` runs under this name, always from the library that it drives.
const RUNTIME: &CStr = c"_profile_agent";

static INSTALLED: AtomicBool = AtomicBool::new(false);

/// Arranges for [`install`] to run, if this process is a Python. It runs no Python itself, since the
/// loader's lock is held.
pub fn on_load() {
    agent::injection::pass("load");
    let Some(api) = api() else { return };
    // SAFETY: the first two may be called before the interpreter starts, and the third without the
    // GIL. The callbacks live as long as the library, which is never unloaded.
    unsafe {
        if (api.Py_IsInitialized)() == 0 {
            audit::add_hook(api, on_audit_event);
        } else {
            (api.Py_AddPendingCall)(when_idle, ptr::null_mut());
        }
    }
}

unsafe extern "C" fn when_idle(_: *mut c_void) -> c_int {
    install_for_status()
}

unsafe extern "C" fn on_audit_event(event: *const c_char, arguments: *mut PyObject, _: *mut c_void) -> c_int {
    // SAFETY: the interpreter passes the event's name.
    let event = unsafe { CStr::from_ptr(event) };
    audit::on_event(event);
    // This sees every audited call for the rest of the process.
    if INSTALLED.load(Ordering::Relaxed) {
        return 0;
    }
    // SAFETY: the interpreter passes a live tuple, and holds the GIL.
    let (arguments, py) = unsafe { (Ref::from_ptr(arguments), Python::if_held()) };
    let (Some(arguments), Some(py)) = (arguments, py) else { return 0 };
    // An embedded interpreter, or a `sitecustomize`, reaches torch without any `cpython.run_` event.
    if event.to_bytes().starts_with(b"cpython.run_") || (event == c"import" && imports_torch(py, arguments)) {
        return install_for_status();
    }
    0
}

fn imports_torch(py: Python, arguments: Ref) -> bool {
    let mut name = String::new();
    if arguments.for_each(py, 1, |first| first.to_text(py).map(|text| name = text)).is_err() {
        py.take_error();
    }
    name.split('.').next() == Some("torch")
}

/// Puts the runtime into `sys.modules`, once. Returns whether it is there, or the exception of a
/// signal that cut it short. The caller holds the GIL.
pub fn install() -> PyResult<bool> {
    let Some(py) = Python::if_held() else { return Ok(false) };
    INSTALLED.store(true, Ordering::Relaxed);
    let loaded = agent::contain(|| match load_runtime(py) {
        Ok(()) => Ok(true),
        Err(Raised) if signals::belongs_to_job(py) => Err(Raised),
        Err(Raised) => {
            agent::switch_off(&format!("cannot get into this Python: {}", py.take_error()));
            Ok(false)
        }
    });
    loaded.unwrap_or(Ok(false))
}

/// [`install`] for a callback of the interpreter's, where -1 says that an exception is set.
fn install_for_status() -> c_int {
    install().map_or(-1, |_| 0)
}

fn load_runtime(py: Python) -> PyResult<()> {
    agent::injection::pass("install");
    // Another copy of the library may have been first; two agents would measure each other.
    if py.loaded_module(RUNTIME).is_some() {
        return Ok(());
    }
    let runtime = py.run_module(RUNTIME, embedded::source("_profile_agent").unwrap_or_default())?;
    // SAFETY: the name is a C string, and the call returns a new reference.
    let native = unsafe { py.own((py.api.PyModule_New)(c"_profile_agent._native".as_ptr()))? };
    for function in control::functions() {
        native.set(py, *py.name(function.name())?, *py.function(function, *native)?)?;
    }
    let asked = std::env::var_os("PROFILE_AGENT_OUTPUT").is_some_and(|folder| !folder.is_empty());
    runtime.attribute(py, c"boot")?.call(py, &[*native, *py.int(asked.into())?]).map(drop)
}
