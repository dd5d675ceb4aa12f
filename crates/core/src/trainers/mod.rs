//! What is known of the trainers: the table of their flags, and the job that a set of flags describes.

mod arguments;
mod model;
mod parallelism;
mod stages;
mod table;

pub use arguments::FlagName;
pub use stages::Stages;
pub use table::{Flag, Kind, Need, Role, flag};

pub use crate::job::{Arguments, Trainer, Trainers};
