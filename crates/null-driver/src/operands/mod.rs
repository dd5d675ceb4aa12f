//! What operators take and give.

mod handles;
pub mod memo;
mod operand;
mod view;

pub use handles::Handles;
pub use operand::Operand;
pub use view::{Values, View};
