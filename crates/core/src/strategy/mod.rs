//! Model, cluster and layout as types, and the rules that make a layout legal.

mod layout;
mod sizes;

pub use layout::{Layout, zero_or_one};
pub use sizes::ModelSizes;
