//! The calls to the operating system that the standard library lacks, or makes too slowly.

use std::mem::MaybeUninit;
use std::ptr;

use libc::{SIG_BLOCK, SIG_SETMASK, SIGPIPE, SIGXFSZ, sigset_t};

/// `Instant` would add a third to the cost of the clock, which is read twice for each call.
#[inline]
pub fn monotonic_ns() -> u64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `now` is a valid place for the result.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut now) };
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

#[inline]
pub fn this_thread() -> usize {
    // SAFETY: `pthread_self` has no preconditions.
    unsafe { libc::pthread_self() as usize }
}

/// `ulimit -f`. Writing past it would end the job with SIGXFSZ.
pub fn largest_file() -> u64 {
    let mut limit = libc::rlimit { rlim_cur: u64::MAX, rlim_max: u64::MAX };
    // SAFETY: `limit` is a valid place for the result, and stays as it is on failure.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
    limit.rlim_cur
}

/// Has the child of every later fork call `handler`, which must take no lock and allocate nothing.
pub fn after_fork(handler: extern "C" fn()) {
    // SAFETY: the handler is a safe function, in a library that is never unloaded.
    unsafe { libc::pthread_atfork(None, None, Some(handler)) };
}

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
