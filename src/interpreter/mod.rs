//! The host's Python, through the C API that it exports. Nothing here is linked: one undefined
//! symbol would stop every non-Python child of a preloaded job.

mod api;
pub mod audit;
mod object;
pub mod owed;
pub mod signals;

pub use api::{Api, MethodDef, PyObject, api};
pub use object::{Object, PyResult, Python, Raised, Ref};

/// Runs `work` with the GIL released, if this thread holds it.
pub fn without_gil<T>(work: impl FnOnce() -> T) -> T {
    struct Reacquire(&'static Api, *mut std::ffi::c_void);
    impl Drop for Reacquire {
        fn drop(&mut self) {
            // SAFETY: this is the state that `PyEval_SaveThread` gave on this thread.
            unsafe { (self.0.PyEval_RestoreThread)(self.1) }
        }
    }
    // SAFETY: this thread holds the GIL, and uses no Python object until it has it back.
    let _released = Python::if_held().map(|py| Reacquire(py.api, unsafe { (py.api.PyEval_SaveThread)() }));
    work()
}
