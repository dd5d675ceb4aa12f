//! Rust functions as Python callables that cannot fail the job.

use std::ffi::CStr;
use std::ptr;

use crate::agent::{self, Session};
use crate::interpreter::{Object, PyObject, PyResult, Python, Raised, Ref, owed};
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
            let is_hook = const { $crate::python::callable::is_hook($name) };
            // SAFETY: only the interpreter calls a method definition's function.
            unsafe { $crate::python::callable::invoke(bound, first, count, body, is_hook) }
        }
        static DEFINITION: MethodDef = MethodDef::new($name, entry);
        &DEFINITION
    }};
}
pub(super) use callable;

/// Hooks, which the job calls, are named `profile_agent_...`. The rest are called by `_runtime`.
pub const fn is_hook(name: &CStr) -> bool {
    matches!(name.to_bytes().first_chunk(), Some(b"profile_agent_"))
}

/// Runs `body`. An error or a panic in it switches the agent off and gives `None`; an interrupt or an
/// exit belongs to the job, and goes on its way.
///
/// # Safety
/// The interpreter must be the caller, with these as a `METH_FASTCALL` function's parameters.
#[inline]
pub unsafe fn invoke(
    bound: *mut PyObject,
    first: *const *mut PyObject,
    count: isize,
    body: Body,
    is_hook: bool,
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
    let result = agent::contain(|| match body(&call) {
        Ok(_) if is_hook && owed::raise(call.py) => ptr::null_mut(),
        Ok(result) => result.into_ptr(),
        Err(Raised) if !call.py.raised_an_error() => ptr::null_mut(),
        Err(Raised) => {
            agent::switch_off(&format!("internal error: {}", call.py.take_error()));
            call.py.none().into_ptr()
        }
    });
    result.unwrap_or_else(|| {
        call.py.take_error();
        call.py.none().into_ptr()
    })
}

/// [`agent::with_session`] for hooks, which have nobody to report a fault to.
#[inline]
pub fn in_session<T>(work: impl FnOnce(&mut Session) -> Outcome<T>) -> Option<T> {
    agent::with_session(work)?.inspect_err(|fault| tracing::debug!("skipped: {fault}")).ok()
}
