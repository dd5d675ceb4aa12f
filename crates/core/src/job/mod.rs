//! Model, cluster and layout as types.

mod arguments;
mod arithmetic;
mod dimension;
mod layout;
mod recompute;
mod size;
mod sizes;
mod switches;
mod trainer;
mod workload;
pub mod zero_or_one;

pub(crate) use arguments::Argument;
pub use arguments::Arguments;
pub(crate) use arithmetic::require;
pub use arithmetic::{Illegal, divisors, even_split};
pub use dimension::Dimension;
pub use layout::Layout;
pub use recompute::Recompute;
pub use size::{Size, SizeDifference, SizeValue};
pub use sizes::ModelSizes;
pub(crate) use sizes::usual_mlp_width;
pub use switches::Switches;
pub(crate) use switches::name_and_value;
pub use trainer::{Trainer, Trainers};
pub use workload::{Cluster, MAX_DEVICES, MAX_GLOBAL_BATCH, MAX_LAYERS, Workload};
