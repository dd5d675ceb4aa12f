//! What becomes of an exception that a device's runtime throws at the agent.

use super::DeviceError;
use crate::interpreter::{Python, owed};

/// Names the call that threw. Runtimes' messages run to many lines; the log has room for one.
pub fn threw(call: &str) -> impl FnOnce(cxx::Exception) -> DeviceError {
    move |exception| {
        return_queue_error(exception.what());
        DeviceError::Failed(format!("{call} threw: {}", one_line(exception.what())))
    }
}

pub fn one_line(text: &str) -> String {
    const MOST_CHARACTERS: usize = 600;
    text.split_whitespace().collect::<Vec<_>>().join(" ").chars().take(MOST_CHARACTERS).collect()
}

/// torch_npu reports a failed operator once, to whoever next touches its task queue, and from then on
/// drops all operators in silence. If the agent was told, the job must be too, or it would train on
/// garbage.
pub fn return_queue_error(message: &str) {
    if let Some(py) = Python::if_held().filter(|_| message.contains("The Inner error is reported as above")) {
        owed::keep_runtime_error(py, message);
    }
}
