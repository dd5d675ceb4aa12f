//! Keeps the signals that the agent's own writes can raise away from the job.

use std::mem::MaybeUninit;
use std::ptr;

use libc::{SIG_BLOCK, SIG_SETMASK, SIGPIPE, SIGXFSZ, sigset_t};

fn set_of(signals: &[i32]) -> sigset_t {
    let mut set = MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initializes the set.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        for signal in signals {
            libc::sigaddset(set.as_mut_ptr(), *signal);
        }
        set.assume_init()
    }
}

/// Runs a write that may meet a closed pipe or the limit on file size. Either then gives an error,
/// where it would have ended a job that leaves those signals at their default.
pub fn without_write_signals<T>(write: impl FnOnce() -> std::io::Result<T>) -> std::io::Result<T> {
    let (raised, mut before) = (set_of(&[SIGPIPE, SIGXFSZ]), set_of(&[]));
    // SAFETY: both sets are initialized, and only this thread's mask changes.
    unsafe { libc::pthread_sigmask(SIG_BLOCK, &raised, &mut before) };
    let result = write();
    // SAFETY: as above. The wait takes the signal that the failed write left pending, and does not block.
    unsafe {
        if result.is_err() {
            libc::sigtimedwait(&raised, ptr::null_mut(), &libc::timespec { tv_sec: 0, tv_nsec: 0 });
        }
        libc::pthread_sigmask(SIG_SETMASK, &before, ptr::null_mut());
    }
    result
}
