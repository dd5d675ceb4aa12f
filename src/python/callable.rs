//! Rust functions as Python callables that cannot fail the job.

use std::ffi::CStr;
use std::ptr;

use crate::agent::{self, Session};
use crate::interpreter::{Object, PyObject, PyResult, Python, Raised, Ref, owed, signals};
use crate::recorder::Outcome;

/// A call from Python.
pub struct Invocation<'a> {
    pub py: Python,
    /// What the callable was made with.
    pub bound: Ref,
    pub arguments: &'a [Ref],
}

impl Invocation<'_> {
    /// An argument, or `None` where there are fewer.
    #[inline]
    pub fn argument(&self, place: usize) -> Object {
        self.arguments.get(place).map_or_else(|| self.py.none(), |argument| argument.retain(self.py))
    }
}

pub type Body = fn(&Invocation<'_>) -> PyResult<Object>;

/// The static definition of a callable with a [`Body`].
macro_rules! callable {
    ($name:literal, $body:expr) => {{
        use $crate::interpreter::{MethodDef, PyObject};
        unsafe extern "C" fn entry(
            bound: *mut PyObject,
            first: *const *mut PyObject,
            count: isize,
        ) -> *mut PyObject {
            let body: $crate::python::callable::Body = |call| {
                #[cfg(debug_assertions)]
                $crate::agent::injection::pass($name.to_str().unwrap_or_default());
                const BODY: $crate::python::callable::Body = $body;
                BODY(call)
            };
            let caller = const { $crate::python::callable::Caller::of($name) };
            // SAFETY: only the interpreter calls a method definition's function.
            unsafe { $crate::python::callable::invoke(bound, first, count, body, caller) }
        }
        static DEFINITION: MethodDef = MethodDef::new($name, entry);
        &DEFINITION
    }};
}
pub(super) use callable;

/// Who calls a function, which its name says.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Caller {
    Runtime,
    /// `profile_agent_...`: a hook.
    Job,
    /// `profile_agent_after_...`: a hook that gets a forward's output last, or `None` if it raised.
    JobAfterForward,
}

impl Caller {
    pub const fn of(name: &CStr) -> Self {
        match (name.to_bytes().first_chunk(), name.to_bytes().first_chunk()) {
            (Some(b"profile_agent_after_"), _) => Self::JobAfterForward,
            (_, Some(b"profile_agent_")) => Self::Job,
            _ => Self::Runtime,
        }
    }
}

/// Runs `body`. An error or a panic in it switches the agent off and gives `None`. An interrupt, an
/// exit, and whatever a signal's handler raises belong to the job, and go on their way.
///
/// # Safety
/// The interpreter must be the caller, with these as a `METH_FASTCALL` function's parameters.
#[inline]
pub unsafe fn invoke(
    bound: *mut PyObject,
    first: *const *mut PyObject,
    count: isize,
    body: Body,
    caller: Caller,
) -> *mut PyObject {
    // SAFETY: the interpreter holds the GIL, and keeps these objects alive for the call. `Ref` has the
    // layout of a pointer that is not null.
    let call = unsafe {
        let (Some(py), Some(bound)) = (Python::assume_held(), Ref::from_ptr(bound)) else {
            return ptr::null_mut();
        };
        let arguments =
            if count > 0 { std::slice::from_raw_parts(first.cast(), count as usize) } else { &[] };
        Invocation { py, bound, arguments }
    };
    let py = call.py;
    // While a forward's exception is on its way, torch discards one from a hook.
    let cannot_raise =
        caller == Caller::JobAfterForward && call.arguments.last().is_some_and(|last| last.is_none(py));
    let result = agent::contain(|| {
        let result = body(&call).or_else(|Raised| switch_off_unless_jobs(py));
        if cannot_raise {
            return postpone_exceptions(py, result);
        }
        match result {
            Ok(_) if caller != Caller::Runtime && owed::raise(py) => ptr::null_mut(),
            Ok(result) => result.into_ptr(),
            Err(Raised) => ptr::null_mut(),
        }
    });
    result.unwrap_or_else(|| {
        py.take_error();
        py.none().into_ptr()
    })
}

#[cold]
fn switch_off_unless_jobs(py: Python) -> PyResult<Object> {
    if signals::belongs_to_job(py) {
        return Err(Raised);
    }
    agent::switch_off(&format!("internal error: {}", py.take_error()));
    Ok(py.none())
}

/// Leaves the job's exception to the next hook. That includes one from a signal which arrived during
/// this hook, whose handler would otherwise run as soon as it returns.
#[cold]
fn postpone_exceptions(py: Python, result: PyResult<Object>) -> *mut PyObject {
    if result.is_err() {
        owed::keep_raised(py);
    }
    if signals::run_pending_handlers(py).is_err() {
        owed::keep_raised(py);
    }
    py.none().into_ptr()
}

/// [`agent::with_session`] for hooks, which have nobody to report a fault to.
#[inline]
pub fn in_session<T>(work: impl FnOnce(&mut Session) -> Outcome<T>) -> Option<T> {
    agent::with_session(work)?.inspect_err(|fault| tracing::debug!("skipped: {fault}")).ok()
}
