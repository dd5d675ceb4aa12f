//! An exception that the agent has met, but that belongs to the job. The hook in progress raises it.

use std::cell::Cell;
use std::ffi::CString;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{PyObject, Python};

/// Spares the hooks a look at the thread's own slot.
static EVER: AtomicBool = AtomicBool::new(false);

thread_local!(static OWED: Cell<Option<[*mut PyObject; 3]>> = const { Cell::new(None) });

/// Takes the exception that is set, to be raised later.
pub fn keep_raised(py: Python) {
    let [mut kind, mut value, mut traceback] = [ptr::null_mut(); 3];
    // SAFETY: the call fills the three places with references, which `raise` hands back.
    unsafe { (py.api.PyErr_Fetch)(&mut kind, &mut value, &mut traceback) };
    OWED.set(Some([kind, value, traceback]));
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
    // SAFETY: these are the references that `keep_raised` took.
    owed.inspect(|&[kind, value, traceback]| unsafe { (py.api.PyErr_Restore)(kind, value, traceback) })
        .is_some()
}
