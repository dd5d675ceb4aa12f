//! The flags that change time or memory, and that no formula here follows.

use profile_agent_core::job::Arguments;

/// The job's flags that affect its cost and that the `full` model leaves out, each with its value.
pub fn unmodelled_flags(arguments: &Arguments) -> Vec<String> {
    arguments.unpriced()
}
