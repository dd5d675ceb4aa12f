//! Statuses, each thread's last message, and the boundary that no panic crosses.

use std::cell::Cell;
use std::ffi::c_char;

use crate::agent;
use crate::trainer::Error;

/// What a call did. After any status but PA_OK, pa_last_error() says why.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum pa_status {
    PA_OK = 0,
    /// A null pointer, invalid UTF-8, text past its limit, or an unknown module.
    PA_ERROR_ARGUMENT = 1,
    /// The call is out of order.
    PA_ERROR_ORDER = 2,
    /// A setting or a description makes no sense.
    PA_ERROR_CONFIG = 3,
    /// The buffer is too short.
    PA_ERROR_BUFFER = 4,
    /// There is no proposal, or none yet.
    PA_ERROR_NO_PROPOSAL = 5,
    /// The device, a callback or the disk failed. The agent has logged one line and switched off;
    /// later calls succeed and do nothing.
    PA_ERROR_FAILED = 6,
}

const MESSAGE_BYTES: usize = 1024;

// With no destructor, it also serves calls from exit handlers and from threads that are ending.
thread_local!(static MESSAGE: Cell<[u8; MESSAGE_BYTES]> = const { Cell::new([0; MESSAGE_BYTES]) });

/// Runs the body of an entry point.
#[inline]
pub fn boundary(body: impl FnOnce() -> Result<(), Error>) -> pa_status {
    let outcome = agent::contain(|| {
        agent::injection::pass("c");
        body()
    });
    match outcome {
        Some(Ok(())) => pa_status::PA_OK,
        Some(Err(error)) => report(error),
        None => report(Error::Failed("internal error".into())),
    }
}

#[cold]
fn report(error: Error) -> pa_status {
    let (status, text) = match error {
        Error::Argument(text) => (pa_status::PA_ERROR_ARGUMENT, text),
        Error::Order(text) => (pa_status::PA_ERROR_ORDER, text),
        Error::Config(text) => (pa_status::PA_ERROR_CONFIG, text),
        Error::Buffer(text) => (pa_status::PA_ERROR_BUFFER, text),
        Error::NoProposal(text) => (pa_status::PA_ERROR_NO_PROPOSAL, text),
        Error::Failed(text) => (pa_status::PA_ERROR_FAILED, text),
    };
    let mut message = [0; MESSAGE_BYTES];
    let length = (0..MESSAGE_BYTES).rfind(|&length| text.is_char_boundary(length)).unwrap_or(0);
    message[..length].copy_from_slice(&text.as_bytes()[..length]);
    MESSAGE.set(message);
    status
}

/// Why this thread's last failed call failed, in UTF-8; empty if none has. Never NULL. The text
/// stays until this thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn pa_last_error() -> *const c_char {
    MESSAGE.with(|message| message.as_ptr().cast_const().cast())
}
