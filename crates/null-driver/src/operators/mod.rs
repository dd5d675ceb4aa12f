//! Every `aclnn` operator, through two functions that know no signature.

mod catalog;
mod entry;
mod execute;
mod handles;
mod legacy;
mod memo;
mod view;
mod workspace;

pub use handles::{Handles, Operand};
pub use memo::Memo;
pub use view::{Values, View};
