//! The ways in which a flag could be changed, removed or added, neatest first.
//!
//! The same characters may stand in a command, a string, an array or code for `eval`. So these are
//! proposals only: the caller reads each result back and takes the first that has the right effect.

mod additions;
mod edit;
mod removals;
mod site;
mod values;

pub use additions::{after_flag, after_word};
pub use edit::Edit;
pub use removals::{filters, removals};
pub use values::{at_flag, at_variable};
