//! An exception that the agent has met, but that belongs to the job. The next hook to return raises it.

use std::cell::Cell;
use std::ffi::CString;
use std::sync::atomic::{AtomicBool, Ordering};

use super::Python;
use super::object::Exception;

/// Spares the hooks a look at the thread's own slot.
static EVER: AtomicBool = AtomicBool::new(false);

thread_local!(static OWED: Cell<Option<Exception>> = const { Cell::new(None) });

/// Takes the exception that is set, to be raised later.
pub fn keep_raised(py: Python) {
    OWED.set(Some(py.fetch_error()));
    EVER.store(true, Ordering::Relaxed);
}

pub fn keep_runtime_error(py: Python, message: &str) {
    let message = CString::new(message.replace('\0', " ")).unwrap_or_default();
    // SAFETY: the interpreter has set the variable, and `message` is a C string.
    unsafe { (py.api.PyErr_SetString)(*py.api.runtime_error, message.as_ptr()) };
    keep_raised(py);
}

/// Sets the exception that this thread owes, if there is one.
#[inline]
pub fn raise(py: Python) -> bool {
    let owed = EVER.load(Ordering::Relaxed).then(|| OWED.take()).flatten();
    owed.map(|exception| exception.restore(py)).is_some()
}
