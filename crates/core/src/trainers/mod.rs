//! What is known of the trainers: the table of their flags, the job that a set of flags describes, and
//! the book of rules for its layouts.

mod arguments;
mod model;
mod parallelism;
mod rules;
mod stages;
mod table;

pub use arguments::FlagName;
pub use rules::{
    CONTEXT_TUNING_FLAGS, Change, ContextAlgorithm, Draft, Rulebook, Settled, settle, stating_flag,
};
pub use stages::Stages;
pub use table::{Flag, Kind, Need, Role, flag};

pub use crate::job::{Arguments, Trainer, Trainers};
