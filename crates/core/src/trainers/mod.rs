//! What is known of the trainers: the table of their flags, the job that a set of flags describes, and
//! the book of rules for its layouts.

mod arguments;
mod layer_pattern;
mod layer_plan;
mod model;
mod parallelism;
mod relation;
mod rules;
mod running;
mod stages;
mod table;
mod traits;

pub use arguments::FlagName;
pub use layer_plan::{LayerPlan, MixerKind};
pub use relation::{FlagDifference, Relation};
pub use rules::{
    CONTEXT_TUNING_FLAGS, Change, CheckpointEffect, CheckpointOutcome, ContextAlgorithm, Draft, JobKey, Menu,
    Offer, Pin, Platform, Rulebook, Settled, Thrift, settle, stating_flag,
};
pub(crate) use running::minor_version;
pub use running::{BuiltModel, RunningJob, RunningTrainer};
pub use stages::Stages;
pub use table::{Flag, Kind, Need, Role, flag};
pub use traits::{
    Activation, Adapters, AttentionBackend, Objective, RecomputeMethod, SampleLengths, TokenMixer, Traits,
};

pub use crate::job::{Arguments, Trainer, Trainers};
