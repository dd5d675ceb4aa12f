//! Model, cluster and layout as types, and the rules that make a layout legal.

mod dimension;
mod layout;
mod recompute;
mod rules;
mod sizes;
mod workload;
pub mod zero_or_one;

pub use dimension::Dimension;
pub use layout::Layout;
pub use recompute::Recompute;
pub use rules::{ContextAlgorithm, Illegal, divisors, even_split};
pub use sizes::ModelSizes;
pub use workload::{Cluster, MAX_DEVICES, MAX_GLOBAL_BATCH, MAX_LAYERS, Switches, Workload};
